import { change, get } from "../api.js";
import { fill, html } from "../dom.js";
import { live, liveTable } from "../live.js";
import { action, badge, code, facts, heading, link, name, problem, time, took } from "../widgets.js";

/** @param {any} job */
const owner = ({ appId, environmentId }) =>
  link(appId ? ["apps", appId] : ["environments", environmentId], code(appId ?? environmentId));

/** @type {import("../widgets.js").Columns} */
const COLUMNS = {
  Job: (job) => link(["jobs", job.id], job.kind.replaceAll("_", " ")),
  Status: (job) => badge(job.status),
  Of: owner,
  Created: (job) => time(job.createdAt),
  Took: took,
  Error: (job) => html("span", { class: "cause" }, name(job.error?.message)),
};

/** @param {Record<string, string>} query */
export function jobTable(query) {
  const statuses = ["queued", "running", "succeeded", "failed", "cancelled", "interrupted"];
  const view = html("div");
  const show = () => fill(view, liveTable("/v1/jobs", COLUMNS, "No such job.", { ...query, status: choice.value }));
  /** @type {HTMLSelectElement} */
  const choice = html(
    "select",
    { "aria-label": "Status", change: show },
    html("option", { value: "" }, "Any status"),
    statuses.map((status) => html("option", {}, status)),
  );
  return [html("p", {}, choice), show()];
}

export const jobs = () => [heading("Jobs"), ...jobTable({})];

/** @param {string} id */
export function job(id) {
  const path = `/v1/jobs/${id}`;
  /** @param {any} job */
  const draw = (job) => [
    heading(
      [`Job: ${job.kind.replaceAll("_", " ")}`, badge(job.status)],
      !job.finishedAt && action("Cancel", () => change("POST", `${path}/cancel`), "danger"),
    ),
    job.error && problem([`${job.error.message} (${job.error.code})`, job.error.detail].join("\n").trim()),
    facts({
      Id: code(job.id),
      Of: owner(job),
      Worker: job.workerId && code(job.workerId),
      Attempts: job.attempts,
      Created: time(job.createdAt),
      Started: time(job.startedAt),
      Took: took(job),
    }),
    job.result && html("h2", {}, "Result"),
    job.result && html("pre", { class: "card" }, JSON.stringify(job.result, null, 2)),
  ];
  return [live(() => get(path), draw)];
}
