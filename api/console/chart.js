// A line chart of the last hour, or of as much of it as there is.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [540, 180, 44, 10, 24];
/** Samples further apart than this are not joined, because no scheduler ran between them. */
const GAP = 30_000;

/**
 * @param {string} title
 * @param {{at: string}[]} samples newest first
 * @param {Record<string, (sample: any) => number>} series
 */
export function chart(title, samples, series) {
  const times = samples.map((sample) => Date.parse(sample.at));
  const minutes = [4, 10, 20, 40].find((span) => times[0] - times[times.length - 1] <= span * 60_000) ?? 60;
  const most = Math.max(1, ...Object.values(series).flatMap((value) => samples.map(value)));
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top = magnitude * ([2, 4, 6, 8].find((steps) => steps * magnitude >= most) ?? 10);
  /** @param {number} age */
  const x = (age) => WIDTH - 4 - ((WIDTH - 4 - LEFT) * age) / (minutes * 60_000);
  /** @param {number} value */
  const y = (value) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * value) / top;

  const levels = [0, top / 2, top].flatMap((level) => [
    svg("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y(level), y2: y(level) }),
    svg(
      "text",
      { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" },
      level.toLocaleString(undefined, { notation: "compact" }),
    ),
  ]);
  const ages = Object.entries({ start: minutes, middle: minutes / 2, end: 0 }).map(([anchor, age]) =>
    svg("text", { x: x(age * 60_000), y: HEIGHT - 6, "text-anchor": anchor }, age ? `${age} min ago` : "now"),
  );
  const lines = Object.values(series).map((value, number) => {
    const steps = samples.map(
      (sample, at) =>
        `${at && times[at - 1] - times[at] <= GAP ? "L" : "M"}${x(times[0] - times[at])} ${y(value(sample))}h0`,
    );
    return svg("path", { class: `line series-${number}`, d: steps.join("") });
  });
  const legend = Object.entries(series).map(([label, value], number) =>
    html(
      "span",
      { class: `key series-${number}` },
      html("span", {}, `${label}: `, html("b", {}, Math.round(value(samples[0])))),
    ),
  );
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    levels,
    ages,
    lines,
  );
  return html("figure", { class: "card chart" }, html("figcaption", {}, title), drawing, html("div", {}, legend));
}
