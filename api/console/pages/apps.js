import { change, get, list } from "../api.js";
import { fill, html } from "../dom.js";
import { live, liveTable } from "../live.js";
import {
  EVENTS,
  action,
  ask,
  badge,
  code,
  commandLine,
  empty,
  facts,
  go,
  heading,
  link,
  name,
  patch,
  plain,
  problem,
  tabs,
  time,
} from "../widgets.js";
import { jobTable } from "./jobs.js";
import { outcome } from "./runs.js";

const ROOT = "/api/apps";

/**
 * @param {string} href
 * @param {string} label
 */
const outside = (href, label = href) => html("a", { href, target: "_blank", rel: "noopener noreferrer" }, label);

/** @param {any} app */
const production = (app) => (app.production ? outside(app.url) : html("span", { class: "faint" }, "not deployed"));

/** @type {import("../widgets.js").Columns} */
const COLUMNS = {
  Name: (app) => link(["apps", app.id], name(app.name)),
  State: (app) => badge(app.sandbox_status),
  Production: production,
  Template: (app) => name(app.template),
  Created: (app) => time(app.created_at),
};

/** @type {import("../widgets.js").Columns} */
const DEPLOYMENTS = {
  Commit: (deployment) => code(deployment.commit_sha?.slice(0, 8)),
  Status: (deployment) => badge(deployment.status),
  Created: (deployment) => time(deployment.created_at),
  Error: (deployment) => name(deployment.error?.message),
};

export function apps() {
  async function create() {
    const given = await ask({ title: "New App", field: "Name", verb: "Create" });
    if (given) go("apps", (await change("POST", ROOT, { name: given })).id);
  }
  return [
    heading("Apps", action("New App", create, "primary")),
    liveTable(ROOT, COLUMNS, "No App yet. Make one here, or with: berm app create NAME"),
  ];
}

/** @param {any} app */
function summary(app) {
  const path = `${ROOT}/${app.id}`;
  async function preview() {
    ask({
      title: "The preview is up",
      text: [outside((await change("POST", `${path}/preview`)).url, "Open it"), " within five minutes."],
    });
  }
  async function deploy() {
    if (
      (await ask({
        title: "Deploy",
        text: `All changes are committed, built, and published at ${app.url}.`,
        verb: "Deploy",
      })) !== null
    )
      await change("POST", `${path}/deployments`);
  }
  async function remove() {
    const text = ["This deletes ", name(app.name), " with its files, commits and production."];
    if ((await ask({ title: "Delete", text, verb: "Delete", dangerous: true })) !== null)
      await change("DELETE", path).then(() => go("apps"));
  }
  const toggle = ["stopped", "failed"].includes(app.sandbox_status) ? "Start" : "Stop";
  return [
    heading(
      [name(app.name), badge(app.sandbox_status)],
      action("Preview", preview),
      action("Deploy", deploy),
      action(toggle, () => change("POST", `${path}/${toggle.toLowerCase()}`)),
      action("Delete", remove, "danger"),
    ),
    problem(app.sandbox_error?.message),
    facts({
      Id: code(app.id),
      Slug: app.slug,
      Template: name(app.template),
      Production: production(app),
      Created: time(app.created_at),
    }),
  ];
}

/** @param {string} path */
function commits(path) {
  /** @param {any} commit */
  async function restore(commit) {
    const text = "Unsaved work is committed first. The files then become those of this commit.";
    if ((await ask({ title: "Restore", text, verb: "Restore" })) !== null)
      await change("POST", `${path}/restore`, { commit_id: commit.id });
  }
  /** @type {import("../widgets.js").Columns} */
  const columns = {
    Message: (commit) => name(commit.message),
    Commit: (commit) => code(commit.commit_sha.slice(0, 8)),
    Created: (commit) => time(commit.created_at),
    "": (commit) => action("Restore", () => restore(commit)),
  };
  return liveTable(`${path}/commits`, columns, "No commit has been backed up yet.");
}

/** @param {string} path */
function commands(path) {
  const result = html("div", {}, empty("A command runs in /app, and starts the App if need be."));
  const line = commandLine(async (command) => {
    const ended = await change("POST", `${path}/commands`, { command });
    fill(
      result,
      html("p", {}, outcome(ended.status, ended.exit_code), ended.truncated && " Only the first 64 KiB are kept."),
      html("pre", { class: "output" }, plain(ended.output)),
    );
  });
  return [line, result];
}

/**
 * It is read once, because each read keeps the App awake.
 * @param {string} path
 */
function changes(path) {
  const view = html("div", {}, empty("Comparing…"));
  const loading = get(`${path}/git?mode=diff`).then(({ output }) => patch(output));
  loading.catch((error) => problem(error.message)).then((shown) => fill(view, shown));
  return view;
}

/**
 * @param {string} id
 * @param {string} [tab]
 */
export function app(id, tab) {
  const path = `${ROOT}/${id}`;
  /** @param {{rows: any[]}} log */
  const lines = ({ rows }) =>
    rows.length
      ? html(
          "pre",
          { class: "output" },
          rows
            .reverse()
            .map((line) => [html("span", { class: "faint" }, line.source.padEnd(11)), `${plain(line.text)}\n`])
            .flat(),
        )
      : empty("No server has printed anything yet.");
  const contents = {
    Commits: () => commits(path),
    Changes: () => changes(path),
    Command: () => commands(path),
    Deployments: () => liveTable(`${path}/deployments`, DEPLOYMENTS, "No deployment yet."),
    Logs: () => live(() => list(`${path}/logs`, {}, 200), lines),
    Jobs: () => jobTable({ appId: id }),
    Events: () => liveTable(`${path}/events`, EVENTS, "No event yet."),
  };
  return [live(() => get(path), summary), ...tabs(["apps", id], contents, tab)];
}
