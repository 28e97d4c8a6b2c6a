// Shows a program's output as a terminal would draw it.

import type { Terminal } from "@xterm/xterm";
import { useEffect, useRef, useState } from "preact/hooks";

import { Refusal, send, sleep } from "../api";
import type { Failure } from "../types";
import { Problem, toFailure } from "../ui/problem";
import { SCROLLBACK_LINES, openEmulator } from "./emulator";

const MAX_ROWS = 28;
const HIDE_CURSOR = "\x1b[?25l";
const RESET = "\x1bc";

/** Resolves once the piece is drawn, so that no more is read than can be drawn. */
type Write = (piece: string | Uint8Array) => Promise<void>;

/** Writes output until it ends or `signal` is aborted. */
export type Feed = (write: Write, signal: AbortSignal) => Promise<void>;

/** Scrolls, and leaves every other key to the browser. */
function handleKey(event: KeyboardEvent, terminal: Terminal) {
  const { rows } = terminal;
  const all = SCROLLBACK_LINES;
  const lines = { ArrowUp: -1, ArrowDown: 1, PageUp: -rows, PageDown: rows, Home: -all, End: all }[event.key];
  if (lines && event.type === "keydown") {
    event.preventDefault();
    terminal.scrollLines(lines);
  }
  return false;
}

/** `source` names what `feed` writes: when it changes, the output begins anew. */
export function Output({ source, label, feed }: { source: string; label: string; feed: Feed }) {
  const container = useRef<HTMLDivElement>(null);
  const [isCut, setCut] = useState(false);
  const [failure, setFailure] = useState<Failure>();

  useEffect(() => {
    if (!container.current) return;
    const options = { rows: 2, convertEol: true, disableStdin: true, reflowCursorLine: true };
    const { terminal, close } = openEmulator(container.current, label, options);
    terminal.attachCustomKeyEventHandler((event) => handleKey(event, terminal));
    function growWithOutput() {
      const linesAbove = terminal.buffer.active.baseY;
      terminal.resize(terminal.cols, Math.min(MAX_ROWS, terminal.rows + linesAbove));
      setCut(linesAbove >= SCROLLBACK_LINES);
    }
    terminal.onWriteParsed(growWithOutput);
    terminal.write(HIDE_CURSOR);
    const leaving = new AbortController();
    const write: Write = (piece) => new Promise((resolve) => terminal.write(piece, resolve));
    setFailure(undefined);
    feed(write, leaving.signal).catch((error) => leaving.signal.aborted || setFailure(toFailure(error)));
    return () => {
      leaving.abort();
      close();
    };
  }, [source]);

  return (
    <>
      <Problem failure={failure} />
      <div class="screen output">
        <div ref={container} />
      </div>
      {isCut && <p class="faint">Only the last {SCROLLBACK_LINES.toLocaleString()} lines are shown.</p>}
    </>
  );
}

/** Follows a stream of the API. After a break in the connection, it draws the stream again from its start. */
export function StreamedOutput({ url, label }: { url: string; label: string }) {
  const feed: Feed = async (write, signal) => {
    for (;;) {
      try {
        const reader = (await send(url, { signal })).body?.getReader();
        await write(RESET + HIDE_CURSOR);
        for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) await write(piece.value);
        return;
      } catch (error) {
        if (signal.aborted || (error instanceof Refusal && error.status < 500)) throw error;
        await sleep(1000);
      }
    }
  };
  return <Output source={url} label={label} feed={feed} />;
}
