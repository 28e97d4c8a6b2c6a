// What an App's installs, builds and servers print.

import { useState } from "preact/hooks";

import { list, sleep } from "../../api";
import { type Feed, Output } from "../../terminal/output";
import { Filter } from "../../ui/table";

const MAX_LINES_PER_READ = 300;
const FAINT = "\x1b[0;90m";
const PLAIN = "\x1b[0m";

interface Line {
  source: string;
  text: string;
  created_at: string;
}

function format({ source, text, created_at }: Line) {
  const time = new Date(created_at).toLocaleTimeString(undefined, { hourCycle: "h23", timeStyle: "medium" });
  // A progress bar returns to the start of its line, where it would overwrite the time.
  const lastDrawn = text.replace(/\r+$/, "").split("\r").at(-1);
  return `${FAINT}${time} ${source.padEnd(10)}${PLAIN} ${lastDrawn}\n`;
}

/** Lines have no id, but those that were stored together have the same time. */
function linesAfter(lines: Line[], lastShown?: Line) {
  const isLastShown = (line: Line) => line.created_at === lastShown?.created_at && line.source === lastShown.source;
  return lines.slice(lines.findLastIndex(isLastShown) + 1);
}

export function Logs({ path }: { path: string }) {
  const [source, setSource] = useState("");
  const feed: Feed = async (write, signal) => {
    let lastShown: Line | undefined;
    while (!signal.aborted) {
      // The rest of the page reports a failure, and the next read catches up.
      const page = await list<Line>(`${path}/logs`, MAX_LINES_PER_READ, { source }).catch(() => undefined);
      const fresh = linesAfter(page?.rows.reverse() ?? [], lastShown);
      if (signal.aborted) return;
      if (page?.next && fresh.length === page.rows.length) await write(`${FAINT}Some lines are left out.${PLAIN}\n`);
      if (fresh.length > 0) await write(fresh.map(format).join(""));
      lastShown = fresh.at(-1) ?? lastShown;
      await sleep(2000);
    }
  };
  return (
    <>
      <p>
        <Filter label="server" choices={["preview", "production"]} onChoose={setSource} />
      </p>
      <Output source={`${path}?${source}`} label="Logs" feed={feed} />
    </>
  );
}
