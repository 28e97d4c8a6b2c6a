// Puts xterm.js on the page.

import { FitAddon } from "@xterm/addon-fit";
import { UnicodeGraphemesAddon } from "@xterm/addon-unicode-graphemes";
import { type ITerminalInitOnlyOptions, type ITerminalOptions, Terminal } from "@xterm/xterm";

export const SCROLLBACK_LINES = 10_000;
/** The most columns and rows that the API takes. */
const MAX_SIZE = 1000;

interface Emulator {
  terminal: Terminal;
  close: () => void;
}

/** The terminal's width follows its container's. So does its height, unless `options` has `rows`. */
export function openEmulator(
  container: HTMLElement,
  label: string,
  options: ITerminalOptions & ITerminalInitOnlyOptions,
): Emulator {
  const style = getComputedStyle(container);
  const terminal = new Terminal({
    // The add-on that gives flags and other emoji their widths needs this.
    allowProposedApi: true,
    fontFamily: style.getPropertyValue("--mono"),
    fontSize: 13,
    logLevel: "error",
    minimumContrastRatio: 4.5,
    scrollback: SCROLLBACK_LINES,
    theme: { background: style.getPropertyValue("--screen"), foreground: style.getPropertyValue("--on-screen") },
    ...options,
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.loadAddon(new UnicodeGraphemesAddon());
  terminal.open(container);
  terminal.textarea?.setAttribute("aria-label", label);

  function resize() {
    const { cols, rows } = fit.proposeDimensions() ?? terminal;
    terminal.resize(Math.min(MAX_SIZE, cols), options.rows ? terminal.rows : Math.min(MAX_SIZE, rows));
  }
  const resizes = new ResizeObserver(() => requestAnimationFrame(() => container.isConnected && resize()));
  resizes.observe(container);
  resize();
  return {
    terminal,
    close() {
      resizes.disconnect();
      terminal.dispose();
    },
  };
}
