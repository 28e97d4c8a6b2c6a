// The console's terminal.
import { deepEqual, equal, ok } from "node:assert/strict";
import { test } from "node:test";

import { Screen } from "../../api/console/terminal/screen.js";

/** @param {string[]} pieces */
function after(...pieces) {
  const screen = new Screen(6, 3, () => {});
  pieces.forEach((piece) => screen.write(piece));
  return screen;
}

/** @param {Screen} screen */
const shown = (screen) =>
  screen.lines
    .map((cells) =>
      cells
        .map((cell) => cell.text)
        .join("")
        .trimEnd(),
    )
    .join("|");

test("it draws as xterm does", () => {
  for (const [written, expected] of [
    ["abcdefg", "abcdef|g|"],
    ["abcdef\r\ng", "abcdef|g|"],
    ["1\r\n2\r\n3\r\n4", "2|3|4"],
    ["abcd\x1b[2D\x1b[K", "ab||"],
    ["abcd\r\x1b[2P", "cd||"],
    ["ab\r\x1b[2@", "  ab||"],
    ["a\x1b[3;2Hb\x1b[2;1H\x1b[1J", "|| b"],
    ["1\r\n2\r\n3\x1b[1;2r\x1b[2;1H\n", "2||3"],
    ["kept\x1b[?1049h\x1b[Hother\x1b[?1049l!", "kept!||"],
    ["abcde日", "abcde|日|"],
    ["\x1b]0;title\x07\x1b]52;c;eA==\x1b\\a", "a||"],
  ]) {
    equal(shown(after(written)), expected, JSON.stringify(written));
  }
});

test("any output keeps the screen's shape, and draws the same however it is split", () => {
  let seed = 1;
  /** @param {number} count */
  const below = (count) => (seed = (seed * 48271) % 2147483647) % count;
  const parts = [
    "\x1b",
    "\x1b[",
    "\x1b[",
    "\x1b[?1049",
    "\x1b]",
    "9999",
    "日",
    "\u0301",
    ..."\x07\r\n\b\t;;0123478@ABCDHJKLMPSTXbchlmrx",
  ];
  for (let round = 0; round < 3000; round++) {
    const pieces = Array.from({ length: 40 }, () => parts[below(parts.length)]);
    const screen = after(...pieces);
    deepEqual(
      screen.lines.map((cells) => cells.length),
      [6, 6, 6],
    );
    ok(screen.x >= 0 && screen.x <= 6 && screen.y >= 0 && screen.y < 3);
    deepEqual(screen.lines, after(pieces.join("")).lines, JSON.stringify(pieces));
  }
});
