// Draws a tree as rows, oldest first, with its lines in a margin.

import { html, svg } from "./dom.js";

/**
 * @typedef {object} TreeNode
 * @property {import("./dom.js").Child[]} content
 * @property {string} style the class of its dot
 * @property {TreeNode[]} branches drawn one lane further in
 * @property {TreeNode} [next] drawn in the same lane, below the branches
 */

/** The row's height is also in the style sheet. */
const [ROW, LANE] = [40, 22];

/** @param {TreeNode} root */
export function tree(root) {
  /** @type {HTMLElement[]} */
  const rows = [];
  /** @type {Element[][]} */
  const [lines, dots] = [[], []];
  let width = 0;
  /**
   * @param {TreeNode | undefined} node
   * @param {number} x
   * @param {number[]} [from]
   */
  function walk(node, x, from) {
    width = Math.max(width, x + LANE);
    for (; node; node = node.next) {
      const y = (rows.length + 0.5) * ROW;
      if (from) lines.push(svg("path", { d: from[0] === x ? `M${from}V${y}` : `M${from}V${y - 14}q0 14 14 14H${x}` }));
      dots.push(svg("circle", { class: node.style, cx: x, cy: y, r: 5.5 }));
      const row = html("li", {}, node.content);
      row.style.paddingLeft = `${x + 16}px`;
      rows.push(row);
      from = [x, y];
      for (const branch of node.branches) walk(branch, x + LANE, from);
    }
  }
  walk(root, LANE);
  const drawing = svg("svg", { width, height: rows.length * ROW, "aria-hidden": "true" }, lines, dots);
  return html("div", { class: "card scroll tree" }, drawing, html("ol", {}, rows));
}
