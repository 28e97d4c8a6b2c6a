// Parts of a page that follow the API's state for as long as they are on it.

import { Refusal, list } from "./api.js";
import { fill, html } from "./dom.js";
import { table } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * Draws again only when the data has changed, so that a selection or a focus stays.
 * @template T
 * @param {() => Promise<T>} load
 * @param {(data: T) => Child | Child[]} draw
 */
export function live(load, draw, seconds = 2) {
  const [problem, content] = [html("p", { class: "problem", role: "alert", hidden: true }), html("div")];
  const part = html("div", {}, problem, content);
  let [drawn, timer, turn] = ["", 0, 0];
  async function refresh() {
    const own = ++turn;
    clearTimeout(timer);
    if (own > 1 && !part.isConnected) return removeEventListener("changed", refresh);
    try {
      if (own > 1 && document.hidden) return;
      const data = await load();
      if (own !== turn) return;
      if (drawn !== (drawn = JSON.stringify(data))) fill(content, draw(data));
      problem.hidden = true;
    } catch (error) {
      fill(problem, error instanceof Refusal ? error.message : "berm does not answer. Trying again…").hidden = false;
    } finally {
      if (own === turn) timer = window.setTimeout(refresh, seconds * 1000);
    }
  }
  addEventListener("changed", refresh);
  refresh();
  return part;
}

/**
 * @param {string} path
 * @param {import("./widgets.js").Columns} columns
 * @param {string} empty
 * @param {Record<string, string>} query
 */
export function liveTable(path, columns, empty, query = {}) {
  let most = 50;
  const click = () => {
    most *= 2;
    dispatchEvent(new Event("changed"));
  };
  return live(
    () => list(path, query, most),
    ({ rows, more }) => [table(rows, columns, empty), more && html("button", { class: "more", click }, "Show more")],
  );
}
