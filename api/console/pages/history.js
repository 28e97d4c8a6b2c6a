// An Environment's checkpoints, and those of its forks, as one tree.

import { change, get, list } from "../api.js";
import { html } from "../dom.js";
import { live } from "../live.js";
import { tree } from "../tree.js";
import { action, ask, badge, empty, go, link, name, time } from "../widgets.js";

/** @typedef {import("../tree.js").TreeNode} TreeNode */
/** @typedef {{environment: any, checkpoints: any[], commands: Record<string, string>, forks: Family[], more: boolean}} Family */

/** So many Environments are drawn with their checkpoints, and the other forks as a single row. */
const OPENED = 12;
const LISTED = 300;

/** @type {Record<string, string>} */
const KINDS = {
  initial: "Created",
  run: "After a Run",
  manual: "Checkpoint",
  rollback: "Before a rollback",
  fork: "Saved for a fork",
  auto: "Saved automatically",
};

/** A Run's command never changes, and its record can be large. @type {Map<string, string>} */
const commands = new Map();

/**
 * @param {any} environment
 * @returns {Family}
 */
const closed = (environment) => ({ environment, checkpoints: [], commands: {}, forks: [], more: false });

/** @param {Family} family */
async function open(family) {
  const path = `/v1/environments/${family.environment.id}`;
  const [checkpoints, forks] = await Promise.all([
    list(`${path}/checkpoints`, {}, LISTED),
    list("/v1/environments", { forkedFrom: family.environment.id }, LISTED),
  ]);
  const runs = checkpoints.rows.map((checkpoint) => checkpoint.runId).filter(Boolean);
  const unknown = runs.filter((id) => !commands.has(id));
  for (const run of await Promise.all(unknown.map((id) => get(`/v1/runs/${id}`)))) {
    commands.set(run.id, (run.command ?? run.prompt).slice(0, 300));
  }
  family.commands = Object.fromEntries(runs.map((id) => [id, commands.get(id) ?? ""]));
  family.checkpoints = checkpoints.rows.reverse();
  family.forks = forks.rows.reverse().map(closed);
  family.more = checkpoints.more || forks.more;
}

/** @param {string} id */
async function load(id) {
  const families = [closed(await get(`/v1/environments/${id}`))];
  for (let at = 0; at < Math.min(OPENED, families.length); at++) {
    await open(families[at]);
    families.push(...families[at].forks);
  }
  return families[0];
}

/**
 * @param {any} environment
 * @param {string} [snapshotId]
 */
export async function fork(environment, snapshotId) {
  const text = `A new Environment gets the files of ${snapshotId ? "this checkpoint" : "this one as they are now"}.`;
  const child = await ask({
    title: "Fork",
    text,
    field: "Name",
    value: `${[...environment.name].slice(0, 90).join("")}-fork`,
    verb: "Fork",
  });
  return child && change("POST", `/v1/environments/${environment.id}/forks`, { name: child, snapshotId });
}

/**
 * @param {any} environment
 * @param {string} snapshotId
 */
async function rollBack(environment, snapshotId) {
  const text = ["All processes of ", name(environment.name), " end. Its present files are kept as a checkpoint."];
  if ((await ask({ title: "Roll back", text, verb: "Roll back" })) === null) return;
  await change("POST", `/v1/environments/${environment.id}/rollbacks`, {
    snapshotId,
    expectedRevision: environment.platform.workspaceRevision,
  });
}

/** @param {any} environment */
const title = (environment) => html("b", {}, link(["environments", environment.id, "history"], name(environment.name)));

/**
 * @param {Family} family
 * @param {any} checkpoint
 * @param {boolean} isOwn whether it is of the page's Environment, and not of a fork
 * @returns {TreeNode}
 */
function nodeOf({ environment, commands }, checkpoint, isOwn) {
  const { id, kind, runId } = checkpoint;
  const isCurrent = id === environment.currentSnapshotId;
  const label =
    kind === "initial"
      ? title(environment)
      : runId
        ? link(["runs", runId], html("code", {}, name(commands[runId])))
        : name(checkpoint.name);
  const remark = kind === "initial" && environment.platform.forkedFrom ? "Forked" : KINDS[kind];
  const actions = [action("Fork", () => fork(environment, id)), action("Roll back", () => rollBack(environment, id))];
  const content = [
    label,
    html("span", { class: "faint", title: id }, remark),
    isCurrent && isOwn && badge("current"),
    time(checkpoint.createdAt),
    actions,
  ];
  return {
    content: content.flat(),
    style: `${kind === "initial" ? "start" : ""} ${isCurrent ? "current" : ""}`,
    branches: [],
  };
}

/**
 * @param {Family} family
 * @returns {TreeNode}
 */
function grow(family, isOwn = false) {
  const { environment, checkpoints, forks } = family;
  if (checkpoints.length === 0) {
    const content = [title(environment), html("span", { class: "faint" }, "Forked"), time(environment.createdAt)];
    return {
      content: [...content, action("Open", async () => go("environments", environment.id, "history"))],
      style: "start",
      branches: [],
    };
  }
  const nodes = checkpoints.map((checkpoint) => nodeOf(family, checkpoint, isOwn));
  /**
   * In place of a parent that has expired stands the newest that came before.
   * @param {string} id
   * @param {string} before
   */
  const parentOf = (id, before) => {
    const at = checkpoints.findIndex((checkpoint) => checkpoint.id === id);
    return nodes[
      at >= 0
        ? at
        : Math.max(
            0,
            checkpoints.findLastIndex((checkpoint) => Date.parse(checkpoint.createdAt) < Date.parse(before)),
          )
    ];
  };
  checkpoints.slice(1).forEach((checkpoint, at) => {
    const parent = parentOf(checkpoint.parentId, checkpoint.createdAt);
    // The line that a rollback left becomes a branch.
    if (parent.next) parent.branches.push(parent.next);
    parent.next = nodes[at + 1];
  });
  for (const child of forks)
    parentOf(child.environment.parentSnapshotId, child.environment.createdAt).branches.push(grow(child));
  return nodes[0];
}

/** @param {string} id */
export function historyOf(id) {
  return live(
    () => load(id),
    (family) => [
      family.checkpoints.length ? tree(grow(family, true)) : empty("It has no checkpoint yet."),
      family.more && html("p", { class: "faint" }, `Only the newest ${LISTED} checkpoints and forks are drawn.`),
    ],
    4,
  );
}
