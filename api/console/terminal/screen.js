// The state of a terminal: the part of xterm that shells, editors and pagers use. What it does not
// know, such as a wish to set the title or the clipboard, it drops.

import { restyled } from "./styles.js";

/** @typedef {{text: string, style: import("./styles.js").Style}} Cell the second half of a wide character has no text */

/* eslint-disable no-control-regex */
const TOKEN =
  /\x1b\[([0-?]{0,256})([ -/]{0,4})([@-~])|\x1b[\]P^_X][^\x07\x1b]{0,4096}(?:\x07|\x1b\\)|\x1b(?![[\]P^_X])([ -/]{0,4}[0-~])|([^])/uy;
const UNFINISHED = /^\x1b(?:\[[0-?]{0,256}[ -/]{0,4}|[\]P^_X][^\x07\x1b]{0,4096}\x1b?|[ -/]{0,4})$/u;
const CONTROL = /[\x00-\x1f\x7f-\x9f]/;
/* eslint-enable no-control-regex */
const WIDE =
  /[\u1100-\u115f\u2e80-\u303e\u3041-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff00-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u;
const WIDTHLESS = /[\p{Mn}\p{Me}\p{Cf}]/u;
const LINE_DRAWING = new Map([..."jklmnqtuvwxa`~"].map((letter, at) => [letter, "┘┐┌└┼─├┤┴┬│▒◆·"[at]]));
const SCROLLBACK = 1000;

export const MODES = { applicationKeys: 1, wrap: 7, cursor: 25, bracketedPaste: 2004 };

export class Screen {
  /** @type {Cell[][]} */
  lines = [];
  /** The lines that have left at the top, until the view takes them. @type {Cell[][]} */
  scrolledOut = [];
  /** The normal screen, while the alternate one shows. @type {Cell[][] | undefined} */
  hidden;
  /** @type {import("./styles.js").Style} */
  style = {};
  modes = new Set([MODES.wrap, MODES.cursor]);
  /** `x` is `cols` after the last column was written, and before the line is wrapped. */
  x = 0;
  y = 0;
  cols = 0;
  top = 0;
  bottom = 0;
  saved = { x: 0, y: 0, style: {} };
  isInserting = false;
  isDrawingLines = false;
  last = " ";
  unfinished = "";

  /**
   * @param {number} cols
   * @param {number} rows
   * @param {(text: string) => void} answer
   */
  constructor(cols, rows, answer) {
    this.answer = answer;
    this.resize(cols, rows);
  }

  blanks(count = this.cols) {
    return /** @type {Cell[]} */ (Array(count).fill({ text: " ", style: { background: this.style.background } }));
  }

  /**
   * @param {number} cols
   * @param {number} rows
   */
  resize(cols, rows) {
    const excess = Math.max(0, this.y + 1 - rows);
    /** @param {Cell[][]} lines */
    const fitted = (lines) =>
      Array.from({ length: rows }, (_, at) => [...(lines[at] ?? []), ...this.blanks(cols)].slice(0, cols));
    const gone = this.lines.splice(0, excess);
    if (!this.hidden) this.scrolledOut.push(...gone);
    [this.lines, this.hidden] = [fitted(this.lines), this.hidden && fitted(this.hidden)];
    [this.cols, this.top, this.bottom] = [cols, 0, rows - 1];
    this.move(this.x, this.y - excess);
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  move(x, y) {
    this.x = Math.max(0, Math.min(this.cols - 1, x));
    this.y = Math.max(0, Math.min(this.lines.length - 1, y));
  }

  /**
   * Moves the lines from `top` to the region's end up, or down if `count` is negative.
   * @param {number} count
   */
  scroll(count, top = this.top) {
    const fresh = Array.from({ length: Math.min(Math.abs(count), this.bottom + 1 - top) }, () => this.blanks());
    const gone = this.lines.splice(count > 0 ? top : this.bottom + 1 - fresh.length, fresh.length);
    this.lines.splice(count > 0 ? this.bottom + 1 - fresh.length : top, 0, ...fresh);
    return gone;
  }

  feed() {
    if (this.y !== this.bottom) return this.move(this.x, this.y + 1);
    const gone = this.scroll(1);
    if (this.top === 0 && !this.hidden && this.scrolledOut.push(...gone) > SCROLLBACK) this.scrolledOut.shift();
  }

  /** @param {string} text */
  print(text) {
    if (WIDTHLESS.test(text)) {
      const [line, at] = [this.lines[this.y], this.x - (this.lines[this.y][this.x - 1]?.text ? 1 : 2)];
      if (line[at]?.text.length < 16) line[at] = { ...line[at], text: line[at].text + text };
      return;
    }
    const cells = (WIDE.test(text) && this.cols > 1 ? [text, ""] : [text]).map((half) => ({
      text: half,
      style: this.style,
    }));
    if (this.x + cells.length > this.cols) {
      this.x = this.modes.has(MODES.wrap) ? 0 : this.cols - cells.length;
      if (this.modes.has(MODES.wrap)) this.feed();
    }
    this.edit(this.isInserting ? 0 : cells.length, cells);
    this.x += cells.length;
    this.last = text;
  }

  /**
   * Replaces `count` cells at the cursor, and keeps the line's length.
   * @param {number} count
   * @param {Cell[]} cells
   */
  edit(count, cells, x = Math.min(this.x, this.cols - 1)) {
    const line = this.lines[this.y];
    line.splice(x, count, ...cells);
    if (line.length < this.cols) line.push(...this.blanks(this.cols - line.length));
    line.length = this.cols;
  }

  /** @param {number} how 0 erases from the cursor on, 1 up to it, and 2 all */
  eraseLine(how) {
    const count = how === 1 ? Math.min(this.x + 1, this.cols) : this.cols;
    this.edit(count, this.blanks(count), how ? 0 : undefined);
  }

  /** @param {string} character */
  control(character) {
    if (character === "\r") this.x = 0;
    else if (character === "\b") this.move(Math.min(this.x, this.cols - 1) - 1, this.y);
    else if (character === "\t") this.move((this.x | 7) + 1, this.y);
    else if ("\n\v\f".includes(character)) this.feed();
  }

  /** @param {string} name */
  escape(name) {
    if (name === "7") this.saved = { x: this.x, y: this.y, style: this.style };
    if (name === "8") this.move(this.saved.x, this.saved.y);
    if (name === "8") this.style = this.saved.style;
    if (name === "E") this.x = 0;
    if (name === "D" || name === "E") this.feed();
    if (name === "M" && this.y === this.top) this.scroll(-1);
    else if (name === "M") this.move(this.x, this.y - 1);
    if (name[0] === "(") this.isDrawingLines = name === "(0";
    if (name === "c") Object.assign(this, new Screen(this.cols, this.lines.length, this.answer));
  }

  /**
   * @param {number} mode
   * @param {boolean} isOn
   */
  setMode(mode, isOn) {
    if (Object.values(MODES).includes(mode)) this.modes[isOn ? "add" : "delete"](mode);
    if (![47, 1047, 1049].includes(mode) || isOn === Boolean(this.hidden)) return;
    if (mode === 1049) this.escape(isOn ? "7" : "8");
    [this.lines, this.hidden] = this.hidden
      ? [this.hidden, undefined]
      : [this.lines.map(() => this.blanks()), this.lines];
  }

  /**
   * A control sequence.
   * @param {string} name
   * @param {number[]} all its parameters
   */
  command(name, all) {
    const { x, y, lines, top, bottom } = this;
    const [n, m, cells] = [all[0] || 1, all[1] || 1, Math.min(all[0] || 1, this.cols)];
    const isInRegion = y >= top && y <= bottom;
    /** @type {Record<string, () => unknown>} */
    const commands = {
      A: () => this.move(x, Math.max(y - n, isInRegion ? top : 0)),
      B: () => this.move(x, isInRegion ? Math.min(y + n, bottom) : y + n),
      C: () => this.move(x + n, y),
      D: () => this.move(Math.min(x, this.cols - 1) - n, y),
      E: () => this.move(0, y + n),
      F: () => this.move(0, y - n),
      G: () => this.move(n - 1, y),
      H: () => this.move(m - 1, n - 1),
      f: () => this.move(m - 1, n - 1),
      d: () => this.move(x, n - 1),
      J: () =>
        all[0] < 3 &&
        lines.forEach((_, at) =>
          at === y
            ? this.eraseLine(all[0])
            : (all[0] === 2 || at > y === (all[0] === 0)) && (lines[at] = this.blanks()),
        ),
      K: () => this.eraseLine(all[0]),
      L: () => isInRegion && this.scroll(-n, y),
      M: () => isInRegion && this.scroll(n, y),
      S: () => this.scroll(n),
      T: () => this.scroll(-n),
      "@": () => this.edit(0, this.blanks(cells)),
      P: () => this.edit(cells, []),
      X: () => this.edit(cells, this.blanks(cells)),
      b: () => Array.from({ length: cells }, () => this.print(this.last)),
      m: () => (this.style = restyled(this.style, all)),
      r: () => {
        const last = Math.min(all[1] || lines.length, lines.length);
        if (n < last) [this.top, this.bottom, this.x, this.y] = [n - 1, last - 1, 0, 0];
      },
      s: () => this.escape("7"),
      u: () => this.escape("8"),
      h: () => (this.isInserting ||= all.includes(4)),
      l: () => (this.isInserting &&= !all.includes(4)),
      "?h": () => all.forEach((mode) => this.setMode(mode, true)),
      "?l": () => all.forEach((mode) => this.setMode(mode, false)),
      c: () => this.answer("\x1b[?1;2c"),
      n: () => all[0] === 6 && this.answer(`\x1b[${y + 1};${Math.min(x + 1, this.cols)}R`),
    };
    commands[name]?.();
  }

  /** @param {string} piece it may end within a sequence */
  write(piece) {
    const text = this.unfinished + piece;
    this.unfinished = "";
    TOKEN.lastIndex = 0;
    for (let token; (token = TOKEN.exec(text));) {
      const [, parameters, intermediates, final, escaped, character] = token;
      if (final) {
        const [, marker, numbers] = /^([<-?]?)(.*)/.exec(parameters) ?? [];
        this.command(
          marker + intermediates + final,
          numbers.split(";").map((number) => Math.min(parseInt(number) || 0, 9999)),
        );
      } else if (escaped) {
        this.escape(escaped);
      } else if (character === "\x1b" && UNFINISHED.test(text.slice(token.index))) {
        this.unfinished = text.slice(token.index);
        return;
      } else if (character && CONTROL.test(character)) {
        this.control(character);
      } else if (character) {
        this.print((this.isDrawingLines && LINE_DRAWING.get(character)) || character);
      }
    }
  }
}
