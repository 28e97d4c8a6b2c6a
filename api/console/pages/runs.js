import { Refusal, change, get, send, sleep } from "../api.js";
import { fill, html } from "../dom.js";
import { live } from "../live.js";
import {
  action,
  badge,
  code,
  empty,
  facts,
  heading,
  link,
  name,
  patch,
  plain,
  problem,
  table,
  time,
  took,
} from "../widgets.js";

/** Of a Run's output, the page holds so many characters from the end. */
const KEPT = 500_000;
const LISTED = 500;

/**
 * @param {string} status
 * @param {number | null} exitCode
 */
export const outcome = (status, exitCode) =>
  exitCode == null ? badge(status) : badge(status, `exit ${exitCode}`, exitCode ? "bad" : "good");

/** @type {import("../widgets.js").Columns} */
export const RUNS = {
  Command: (run) => link(["runs", run.id], code(name(run.command ?? run.prompt))),
  Status: (run) => outcome(run.status, run.exitCode),
  "Files changed": (run) => run.diff?.files.length,
  Took: took,
  Created: (run) => time(run.createdAt),
};

/**
 * Follows the output from its start, across any break in the connection.
 * @param {string} path
 */
function output(path) {
  const [view, decoder, leaving] = [
    html("pre", { class: "output", tabindex: 0 }),
    new TextDecoder(),
    new AbortController(),
  ];
  let [text, offset, isCut, isDue] = ["", 0, false, false];
  function draw() {
    const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 20;
    isDue = false;
    fill(
      view,
      isCut && html("span", { class: "faint" }, "Earlier output is left out here. `berm env output` prints all.\n"),
      plain(text),
    );
    if (isAtEnd) view.scrollTop = view.scrollHeight;
  }
  /** @param {Uint8Array} [piece] */
  function add(piece) {
    offset += piece?.length ?? 0;
    text += decoder.decode(piece, { stream: Boolean(piece) });
    isCut ||= text.length > KEPT;
    text = text.slice(-KEPT);
    if (!isDue) setTimeout(draw, 50);
    isDue = true;
  }
  async function follow() {
    while (!leaving.signal.aborted) {
      try {
        const reader = (
          await send(`${path}/output?follow=true&offset=${offset}`, { signal: leaving.signal })
        ).body?.getReader();
        for (let piece; (piece = (await reader?.read())?.value);) add(piece);
        return add();
      } catch (error) {
        if (error instanceof Refusal && error.status < 500) return;
        await sleep(1000);
      }
    }
  }
  addEventListener("hashchange", () => leaving.abort(), { once: true });
  follow();
  return view;
}

/**
 * @param {string} path
 * @param {any} run
 */
function changes(path, { diff, finishedAt }) {
  if (!diff) return [empty(finishedAt ? "The Run has no diff." : "They are known once the Run has ended.")];
  const text = html("div");
  if (diff.files.length) {
    const loading = send(`${path}/diff`).then((response) => response.text());
    loading.then(patch, (error) => problem(error.message)).then((shown) => fill(text, shown));
  }
  const columns = {
    Change: (/** @type {any} */ file) => badge(file.change),
    File: (/** @type {any} */ file) => code(name(file.path)),
  };
  const rest =
    (diff.truncated || diff.files.length > LISTED) &&
    html("p", { class: "faint" }, "More files changed than are listed.");
  return [
    html("div", { class: "changes" }, table(diff.files.slice(0, LISTED), columns, "No file in /workspace changed.")),
    rest,
    text,
  ];
}

/** @param {string} id */
export function run(id) {
  const [path, changed] = [`/v1/runs/${id}`, html("div")];
  async function load() {
    const run = await get(path);
    return { run, owner: (await get(`/v1/environments/${run.environmentId}`)).name };
  }
  const summary = live(
    load,
    ({ run, owner }) => {
      fill(changed, changes(path, run));
      const title = [
        link(["environments", run.environmentId], name(owner)),
        html("span", { class: "faint" }, "/"),
        "Run",
        outcome(run.status, run.exitCode),
      ];
      return [
        heading(title, !run.finishedAt && action("Cancel", () => change("POST", `${path}/cancel`), "danger")),
        problem(run.error?.message),
        facts({
          Id: code(run.id),
          Created: time(run.createdAt),
          Took: took(run),
          Checkpoint: run.checkpoint.snapshotId
            ? link(["environments", run.environmentId, "history"], code(run.checkpoint.snapshotId))
            : badge(run.checkpoint.status),
          Job: link(["jobs", run.jobId], code(run.jobId)),
        }),
        html("h2", {}, run.command ? "Command" : "Prompt"),
        html("pre", { class: "card" }, run.command ?? run.prompt),
      ];
    },
    1,
  );
  return [summary, html("h2", {}, "Output"), output(path), html("h2", {}, "Changes"), changed];
}
