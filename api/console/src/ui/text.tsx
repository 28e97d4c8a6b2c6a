// Small pieces of text: names, times, states and links.

import type { ComponentChildren } from "preact";

type Parent = { children: ComponentChildren };

const TONES = {
  good: ["ready", "running", "succeeded", "completed", "live", "added", "current", "passed", "delivered"],
  busy: ["updating", "starting", "stopping", "queued", "waiting", "draining", "building", "modified", "pending"],
  bad: ["error", "failed", "lost", "interrupted", "timed_out", "out_of_memory", "deleted"],
};

export const inWords = (identifier: string) => identifier.replaceAll("_", " ");

/** The API's texts mark code with backticks. */
export const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? <code>{part}</code> : part));

export function Badge({ word }: { word: string }) {
  const tone = Object.entries(TONES).find(([, words]) => words.includes(word))?.[0];
  return <span class={`badge ${tone ?? ""}`}>{inWords(word)}</span>;
}

/** How a command has ended, or else its status. */
export function Outcome({ status, exitCode, cause }: { status: string; exitCode: number | null; cause?: string }) {
  if (cause === "out_of_memory") return <Badge word={cause} />;
  if (exitCode === null) return <Badge word={status} />;
  return <span class={`badge ${exitCode === 0 ? "good" : "bad"}`}>exit {exitCode}</span>;
}

/** Someone's text on one line. It cannot change the direction of the text around it. */
export const Name = ({ text }: { text?: string | null }) => (
  <bdi class="name" title={text?.slice(0, 1000)}>
    {text?.slice(0, 300)}
  </bdi>
);

export const CodeName = ({ text }: { text?: string | null }) => (
  <code>
    <Name text={text} />
  </code>
);

export const addressOf = (place: (string | number)[]) => `#/${place.map(encodeURIComponent).join("/")}`;

export function go(...place: string[]) {
  location.hash = addressOf(place);
}

export const Link = ({ to, children }: { to: (string | number)[] } & Parent) => <a href={addressOf(to)}>{children}</a>;

export const OutsideLink = ({ href, children }: { href: string } & Parent) => (
  <a href={href} target="_blank" rel="noopener noreferrer">
    {children}
  </a>
);

export function Time({ at }: { at: string | null }) {
  if (!at) return null;
  const date = new Date(at);
  const isToday = date.toDateString() === new Date().toDateString();
  const format = isToday ? ({ timeStyle: "medium" } as const) : ({ dateStyle: "medium", timeStyle: "short" } as const);
  return (
    <time dateTime={at} title={at}>
      {date.toLocaleString(undefined, format)}
    </time>
  );
}

export function duration({ startedAt, finishedAt }: { startedAt: string | null; finishedAt: string | null }) {
  if (!startedAt || !finishedAt) return null;
  const milliseconds = Date.parse(finishedAt) - Date.parse(startedAt);
  return milliseconds < 1000 ? `${milliseconds} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}

export const MIB = 2 ** 20;

export function size(bytes: number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
