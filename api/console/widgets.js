// The pieces that pages are made of.

import { fill, html } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Record<string, (row: any) => Child | Child[]>} Columns */

const TONES = {
  good: ["ready", "running", "succeeded", "completed", "live", "added", "current"],
  busy: ["updating", "starting", "stopping", "queued", "draining", "building", "modified", "pending"],
  bad: ["error", "failed", "lost", "interrupted", "timed_out", "deleted"],
};

/** @param {string} word */
export function badge(
  word,
  label = word.replaceAll("_", " "),
  tone = Object.entries(TONES).find(([, words]) => words.includes(word))?.[0],
) {
  return html("span", { class: `badge ${tone ?? ""}` }, label);
}

/**
 * Someone's text on one line. It cannot turn the text around it.
 * @param {string | null} text
 */
export const name = (text) => html("bdi", { class: "name", title: text?.slice(0, 1000) }, text?.slice(0, 300));

/** @param {Child} text */
export const code = (text) => html("code", {}, text);

/**
 * @param {string[]} place
 * @param {Child} label
 */
export const link = (place, label) => html("a", { href: `#/${place.map(encodeURIComponent).join("/")}` }, label);

/** @param {string[]} place */
export const go = (...place) => void (location.hash = link(place, "").hash);

/** @param {string | null} at */
export function time(at) {
  if (!at) return null;
  const [date, today] = [new Date(at), new Date().toDateString()];
  const shown = date.toLocaleString(
    undefined,
    date.toDateString() === today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" },
  );
  return html("time", { datetime: at, title: at }, shown);
}

/** @param {{startedAt: string | null, finishedAt: string | null}} work */
export function took({ startedAt, finishedAt }) {
  if (!startedAt || !finishedAt) return null;
  const milliseconds = Date.parse(finishedAt) - Date.parse(startedAt);
  return milliseconds < 1000 ? `${milliseconds} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}

/** @param {number} mib */
export const size = (mib) => (mib < 1024 ? `${mib} MiB` : `${Number((mib / 1024).toFixed(1))} GiB`);

/** @param {string | null | undefined} message */
export const problem = (message) => (message ? html("p", { class: "problem" }, message) : null);

/** @param {string} text */
export const empty = (text) => html("p", { class: "empty" }, text);

/**
 * @param {any[]} rows
 * @param {Columns} columns
 * @param {string} ifEmpty
 */
export function table(rows, columns, ifEmpty) {
  if (rows.length === 0) return empty(ifEmpty);
  const head = html(
    "tr",
    {},
    Object.keys(columns).map((heading) => html("th", { scope: "col" }, heading)),
  );
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      Object.values(columns).map((cell) => html("td", {}, cell(row))),
    ),
  );
  return html("div", { class: "card scroll" }, html("table", {}, html("thead", {}, head), html("tbody", {}, body)));
}

/** @param {Record<string, Child | Child[]>} all */
export function facts(all) {
  const known = Object.entries(all).filter(([, value]) => [value].flat().some((part) => part || part === 0));
  return html(
    "dl",
    { class: "facts" },
    known.map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value))),
  );
}

/**
 * @param {Child | Child[]} title
 * @param {Child[]} actions
 */
export const heading = (title, ...actions) =>
  html("header", {}, html("h1", {}, title), html("div", { class: "actions" }, actions));

/**
 * A page's tabs, and the content of the chosen one.
 * @param {string[]} place
 * @param {Record<string, () => Child | Child[]>} all
 * @param {string | undefined} wanted
 */
export function tabs(place, all, wanted) {
  const labels = Object.keys(all);
  const chosen = labels.find((label) => label.toLowerCase() === wanted) ?? labels[0];
  const links = labels.map((label) => link([...place, label.toLowerCase()], label));
  links[labels.indexOf(chosen)].setAttribute("aria-current", "page");
  return [html("nav", { class: "tabs" }, links), html("section", {}, all[chosen]())];
}

/**
 * Asks in a dialog, and resolves to the text entered, or to null if it is dismissed.
 * @param {{title: string, text?: Child | Child[], field?: string, value?: string, verb?: string, dangerous?: boolean}} question
 * @returns {Promise<string | null>}
 */
export function ask({ title, text, field, value, verb, dangerous }) {
  const input = html("input", { name: "answer", required: true, maxlength: 100, autocomplete: "off", value });
  const dismiss = html("button", { type: "button", click: () => dialog.close() }, verb ? "Cancel" : "Close");
  const confirm = verb && html("button", { class: dangerous ? "danger" : "primary", value: "yes" }, verb);
  const form = html(
    "form",
    { method: "dialog" },
    html("h2", {}, title),
    html("p", {}, text),
    field && html("label", {}, field, input),
  );
  form.append(html("div", { class: "actions" }, dismiss, confirm));
  const dialog = document.body.appendChild(html("dialog", {}, form));
  dialog.showModal();
  input.select();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" ? input.value : null);
    });
  });
}

/**
 * Does `work` with `control` disabled, shows its failure, and has the page look again.
 * @param {HTMLButtonElement} control
 * @param {() => Promise<unknown>} work
 */
async function perform(control, work) {
  control.disabled = true;
  try {
    await work();
  } catch (error) {
    ask({ title: "That did not work", text: error instanceof Error ? error.message : String(error) });
  }
  control.disabled = false;
  dispatchEvent(new Event("changed"));
}

/**
 * @param {string} label
 * @param {() => Promise<unknown>} work
 */
export function action(label, work, style = "") {
  /** @type {HTMLButtonElement} */
  const button = html("button", { class: style, click: () => perform(button, work) }, label);
  return button;
}

/**
 * A line to type a command in.
 * @param {(command: string) => Promise<unknown>} run
 */
export function commandLine(run) {
  const input = html("input", {
    name: "command",
    required: true,
    placeholder: "A command for Bash",
    "aria-label": "Command",
    spellcheck: "false",
    autocomplete: "off",
  });
  const button = html("button", { class: "primary" }, "Run");
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    perform(button, () => run(input.value));
  };
  return html("form", { class: "command", submit }, input, button);
}

/**
 * Output as text, less the sequences that would colour it in a terminal.
 * @param {string} text
 */
// eslint-disable-next-line no-control-regex
export const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "");

const PATCH_LINES = 5000;

/** @param {string} text */
export function patch(text) {
  if (!text) return empty("No change to show.");
  const lines = text
    .replace(/^index .*\n/gm, "")
    .trimEnd()
    .split("\n", PATCH_LINES + 1);
  let isInHunk = false;
  const shown = lines.slice(0, PATCH_LINES).map((line) => {
    if (/^(diff |@@)/.test(line)) isInHunk = line[0] === "@";
    const kind = line.startsWith("diff ")
      ? "file"
      : !isInHunk || line[0] === "@"
        ? "meta"
        : { "+": "plus", "-": "minus" }[line[0]];
    return html("span", { class: kind }, `${line.slice(0, 2000)}\n`);
  });
  const rest =
    lines.length > PATCH_LINES && html("span", { class: "meta" }, `Only the first ${PATCH_LINES} lines are shown.`);
  return fill(html("pre", { class: "card patch" }), shown, rest);
}

/** @type {Columns} */
export const EVENTS = {
  Time: (event) => time(event.createdAt ?? event.created_at),
  Event: (event) => event.kind.replaceAll("_", " "),
  Reason: (event) => event.reason.replaceAll("_", " "),
  Message: (event) => name(event.message),
};
