// A terminal on the page, joined to a shell in an Environment.

import { token } from "../api.js";
import { fill, html } from "../dom.js";
import { sequenceOf } from "./keys.js";
import { MODES, Screen } from "./screen.js";

const SCROLLBACK = 1000;
/** Well below the largest message that the API takes. */
const PIECE = 64 << 10;

/** @type {Record<string, string>} */
const REASONS = {
  exited: "The shell has ended.",
  idle: "The terminal was closed for being idle.",
  sandbox_ended: "The sandbox has stopped.",
};

/**
 * @param {import("./screen.js").Cell[]} cells
 * @param {number} [cursor]
 */
function lineOf(cells, cursor) {
  const line = html("div");
  /** @type {HTMLElement | undefined} */
  let run;
  cells.forEach(({ text, style }, x) => {
    if (!text && cells[x - 1]?.text) return;
    // Only ASCII is sure to have the font's width, so all else gets a box of its own.
    const box = /^[ -~]?$/.test(text) ? "" : cells[x + 1]?.text === "" ? "wide" : "narrow";
    const isAlone = Boolean(box) || x === cursor;
    if (!run || isAlone || style !== cells[x - 1].style) {
      const marks = Object.entries(style).filter(([, value]) => value === true);
      run = line.appendChild(
        html("span", {
          class: [box, x === cursor && "cursor", ...marks.map(([mark]) => `is-${mark}`)].filter(Boolean).join(" "),
        }),
      );
      run.style.color = (style.inverse ? style.background : style.color) ?? "";
      run.style.backgroundColor = (style.inverse ? style.color : style.background) ?? "";
    }
    run.textContent += text || " ";
    if (isAlone) run = undefined;
  });
  return line;
}

/**
 * @param {string} path
 * @param {HTMLElement} frame
 */
function connect(path, frame) {
  const [earlier, rows, ruler] = [html("div"), html("div"), html("span", { class: "ruler" }, "0".repeat(100))];
  const keyboard = html("textarea", { "aria-label": "Terminal", autocapitalize: "off", spellcheck: "false" });
  const pane = html(
    "div",
    { class: "terminal", click: () => getSelection()?.isCollapsed && keyboard.focus({ preventScroll: true }) },
    ruler,
    earlier,
    rows,
  );
  const status = html("p", { class: "faint" }, "Connecting…");
  fill(frame, pane, keyboard, status);
  const measure = () => {
    const [cell, padding] = [ruler.getBoundingClientRect(), 2 * parseFloat(getComputedStyle(pane).paddingLeft)];
    const counts = [(100 * (pane.clientWidth - padding)) / cell.width, (pane.clientHeight - padding) / cell.height];
    const [cols, rows] = counts.map((count) => Math.max(2, Math.min(1000, Math.floor(count))));
    return { cols, rows };
  };
  const size = measure();
  const socket = new WebSocket(`${location.origin.replace("http", "ws")}${path}?cols=${size.cols}&rows=${size.rows}`, [
    "berm.terminal",
    `bearer.${token.get()}`,
  ]);
  socket.binaryType = "arraybuffer";
  /** @param {string} text */
  function send(text) {
    const bytes = new TextEncoder().encode(text);
    for (let at = 0; at < bytes.length && socket.readyState === WebSocket.OPEN; at += PIECE)
      socket.send(bytes.subarray(at, at + PIECE));
  }
  const [screen, decoder] = [new Screen(size.cols, size.rows, send), new TextDecoder()];

  let isDue = false;
  function draw() {
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 20;
    isDue = false;
    earlier.append(...screen.scrolledOut.splice(0).map((cells) => lineOf(cells)));
    while (earlier.childElementCount > SCROLLBACK) earlier.firstChild?.remove();
    const cursor = screen.modes.has(MODES.cursor) ? Math.min(screen.x, screen.cols - 1) : undefined;
    fill(
      rows,
      screen.lines.map((cells, y) => lineOf(cells, y === screen.y ? cursor : undefined)),
    );
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  }
  function drawSoon() {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  }
  /** @param {string} text */
  function type(text) {
    send(text);
    keyboard.value = "";
    pane.scrollTop = pane.scrollHeight;
  }

  const resizes = new ResizeObserver(() => {
    if (!pane.isConnected) return socket.close();
    const { cols, rows } = measure();
    if (cols === screen.cols && rows === screen.lines.length) return;
    screen.resize(cols, rows);
    socket.send(JSON.stringify({ type: "resize", cols, rows }));
    drawSoon();
  });
  socket.onopen = () => {
    fill(status, "Ctrl-Shift-V pastes. Leaving this tab hangs up.");
    resizes.observe(pane);
    dispatchEvent(new Event("changed"));
    keyboard.focus({ preventScroll: true });
    if (!pane.isConnected) socket.close();
  };
  socket.onmessage = ({ data }) => {
    if (typeof data !== "string") screen.write(decoder.decode(data, { stream: true }));
    drawSoon();
  };
  socket.onclose = ({ reason }) => {
    resizes.disconnect();
    fill(
      status,
      REASONS[reason] ?? "The connection was refused or lost.",
      " ",
      html("button", { click: () => connect(path, frame) }, "Open again"),
    );
  };
  keyboard.onkeydown = (event) => {
    const sequence = sequenceOf(event, screen.modes.has(MODES.applicationKeys));
    if (sequence === undefined) return;
    event.preventDefault();
    type(sequence);
  };
  keyboard.oninput = (event) => /** @type {InputEvent} */ (event).isComposing || type(keyboard.value);
  keyboard.addEventListener("compositionend", () => type(keyboard.value));
  keyboard.onpaste = (event) => {
    event.preventDefault();
    // Pasted text must not be able to end its own brackets.
    const text = (event.clipboardData?.getData("text") ?? "").replaceAll("\x1b", "").replace(/\r?\n/g, "\r");
    type(screen.modes.has(MODES.bracketedPaste) ? `\x1b[200~${text}\x1b[201~` : text);
  };
}

/** @param {string} path */
export function terminal(path) {
  const frame = html("div", { class: "terminal-frame" });
  // Its size is known once it is on the page.
  requestAnimationFrame(() => frame.isConnected && connect(path, frame));
  return frame;
}
