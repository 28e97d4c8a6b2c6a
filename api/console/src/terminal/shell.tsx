// A terminal on the page, joined to a shell in an Environment.

import type { Terminal } from "@xterm/xterm";
import { useEffect, useRef, useState } from "preact/hooks";

import { token } from "../api";
import { announceChange } from "../ui/live";
import { openEmulator } from "./emulator";

/** The most output that may be on its way or not yet drawn. Ctrl-C takes effect behind at most this much. */
const OUTPUT_WINDOW_BYTES = 64 << 10;
/** Well below the largest message that the API takes. */
const INPUT_PIECE_BYTES = 64 << 10;

const REASONS: Record<string, string> = {
  exited: "The shell has ended.",
  idle: "The terminal was closed for being idle.",
  sandbox_ended: "The sandbox has stopped.",
};

function connect(path: string, terminal: Terminal) {
  const url = `${location.origin.replace("http", "ws")}${path}?cols=${terminal.cols}&rows=${terminal.rows}`;
  const socket = new WebSocket(url, ["berm.terminal", `bearer.${token.get()}`]);
  socket.binaryType = "arraybuffer";
  const send = (message: string | Uint8Array<ArrayBuffer>) =>
    socket.readyState === WebSocket.OPEN && socket.send(message);
  const sendSize = () => send(JSON.stringify({ type: "resize", cols: terminal.cols, rows: terminal.rows }));
  function sendInput(bytes: Uint8Array<ArrayBuffer>) {
    for (let start = 0; start < bytes.length; start += INPUT_PIECE_BYTES) {
      send(bytes.subarray(start, start + INPUT_PIECE_BYTES));
    }
  }
  let drawnBytes = 0;
  function noteDrawn(bytes: number) {
    drawnBytes += bytes;
    send(JSON.stringify({ type: "allow", totalBytes: drawnBytes + OUTPUT_WINDOW_BYTES }));
  }

  socket.addEventListener("open", () => {
    noteDrawn(0);
    sendSize();
  });
  socket.addEventListener("message", ({ data }) => {
    if (data instanceof ArrayBuffer) terminal.write(new Uint8Array(data), () => noteDrawn(data.byteLength));
  });
  terminal.onResize(sendSize);
  terminal.onData((text) => sendInput(new TextEncoder().encode(text)));
  terminal.onBinary((text) => sendInput(Uint8Array.from(text, (character) => character.charCodeAt(0))));
  return socket;
}

/** Returns false for a key that the shell must not get. */
function handleKey(event: KeyboardEvent, leave: () => void) {
  const isLeave = event.ctrlKey && event.key === ".";
  const isCopy = event.ctrlKey && event.shiftKey && event.code === "KeyC";
  if (!isLeave && !isCopy) return true;
  event.preventDefault();
  if (isLeave) leave();
  // `navigator.clipboard` is missing on a page that is served without TLS.
  if (isCopy) document.execCommand("copy");
  return false;
}

export function Shell({ path }: { path: string }) {
  const container = useRef<HTMLDivElement>(null);
  const help = useRef<HTMLParagraphElement>(null);
  const [connection, setConnection] = useState(1);
  const [ending, setEnding] = useState<string>();

  useEffect(() => {
    if (!container.current) return;
    const { terminal, close } = openEmulator(container.current, "Terminal. Control-period leaves it", {});
    terminal.attachCustomKeyEventHandler((event) => handleKey(event, () => help.current?.focus()));
    const leaving = new AbortController();
    const { signal } = leaving;
    const socket = connect(path, terminal);
    function pasteWithoutEscapes(event: ClipboardEvent) {
      event.preventDefault();
      event.stopPropagation();
      // With an escape character, pasted text could pass for typed keys, and run without Enter.
      terminal.paste((event.clipboardData?.getData("text") ?? "").replaceAll("\x1b", ""));
    }
    container.current.addEventListener("paste", pasteWithoutEscapes, { signal, capture: true });
    socket.addEventListener("open", announceChange, { signal });
    const describe = (reason: string) => REASONS[reason] ?? "The connection was refused or lost.";
    socket.addEventListener("close", ({ reason }) => setEnding(describe(reason)), { signal });
    setEnding(undefined);
    terminal.focus();
    return () => {
      leaving.abort();
      socket.close();
      close();
    };
  }, [path, connection]);

  return (
    <>
      <div class="screen shell">
        <div ref={container} />
      </div>
      <p class="faint" ref={help} tabIndex={-1} role="status">
        {ending ??
          "Ctrl-. moves the focus out. Ctrl-Shift-C copies, and Ctrl-Shift-V pastes. Leaving this tab ends the shell."}{" "}
        {ending && <button onClick={() => setConnection(connection + 1)}>Open again</button>}
      </p>
    </>
  );
}
