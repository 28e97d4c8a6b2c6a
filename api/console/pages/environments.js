import { change, get } from "../api.js";
import { html } from "../dom.js";
import { live, liveTable } from "../live.js";
import { terminal } from "../terminal/view.js";
import {
  EVENTS,
  action,
  ask,
  badge,
  code,
  commandLine,
  facts,
  go,
  heading,
  link,
  name,
  problem,
  size,
  tabs,
  time,
} from "../widgets.js";
import { fork, historyOf } from "./history.js";
import { jobTable } from "./jobs.js";
import { RUNS } from "./runs.js";

const ROOT = "/v1/environments";

/** @param {any} environment */
const state = (environment) => badge(environment.status === "ready" ? environment.runtime.state : environment.status);

/** @param {any} environment */
const labels = (environment) =>
  Object.entries(environment.labels).map((pair) => html("span", { class: "label" }, name(pair.join("="))));

/** @param {any} environment */
const resources = ({ resources }) => `${resources.cpus} CPU, ${size(resources.memoryMiB)}`;

/** @type {import("../widgets.js").Columns} */
const COLUMNS = {
  Name: (environment) => link(["environments", environment.id], name(environment.name)),
  State: state,
  Labels: labels,
  Image: (environment) => name(environment.image),
  Size: resources,
  Revision: (environment) => environment.platform.workspaceRevision,
  Created: (environment) => time(environment.createdAt),
};

export function environments() {
  async function create() {
    const given = await ask({ title: "New Environment", field: "Name", verb: "Create" });
    if (given) go("environments", (await change("POST", ROOT, { name: given })).id);
  }
  return [
    heading("Environments", action("New Environment", create, "primary")),
    liveTable(ROOT, COLUMNS, "No Environment yet. Make one here, or with: berm env create NAME"),
  ];
}

/** @param {any} environment */
function summary(environment) {
  const [path, { platform, runtime }] = [`${ROOT}/${environment.id}`, environment];
  async function checkpoint() {
    const given = await ask({
      title: "Checkpoint",
      text: "One with a name never expires.",
      field: "Name",
      verb: "Save",
    });
    if (given) await change("POST", `${path}/checkpoints`, { name: given });
  }
  async function remove() {
    const text = ["This deletes ", name(environment.name), " with its Runs and checkpoints. Its forks stay."];
    if ((await ask({ title: "Delete", text, verb: "Delete", dangerous: true })) !== null)
      await change("DELETE", path).then(() => go("environments"));
  }
  const toggle = runtime.state === "stopped" ? "Start" : "Stop";
  const source = platform.forkedFrom?.environmentId;
  return [
    heading(
      [name(environment.name), state(environment)],
      action("Checkpoint", checkpoint),
      action("Fork", () => fork(environment).then((child) => child && go("environments", child.id))),
      action(toggle, () => change("POST", `${path}/${toggle.toLowerCase()}`)),
      action("Delete", remove, "danger"),
    ),
    problem(platform.initialCheckpointError ?? runtime.error?.message),
    facts({
      Id: code(environment.id),
      Image: name(environment.image),
      Size: `${resources(environment)}, ${size(environment.resources.diskMiB)} disk`,
      Isolation: environment.isolation,
      Network: environment.networkPolicy.mode,
      Revision: platform.workspaceRevision,
      "Forked from": source && link(["environments", source, "history"], code(source)),
      Repository: platform.repository && name(platform.repository.url),
      Labels: labels(environment),
    }),
  ];
}

/**
 * @param {string} id
 * @param {string} [tab]
 */
export function environment(id, tab) {
  const path = `${ROOT}/${id}`;
  const contents = {
    Runs: () => [
      commandLine(async (command) => go("runs", (await change("POST", `${path}/runs`, { command })).id)),
      liveTable(`${path}/runs`, RUNS, "No Run yet."),
    ],
    History: () => historyOf(id),
    Terminal: () => terminal(`${path}/terminal`),
    Jobs: () => jobTable({ environmentId: id }),
    Events: () => liveTable(`${path}/events`, EVENTS, "No event yet."),
  };
  return [live(() => get(path), summary), ...tabs(["environments", id], contents, tab)];
}
