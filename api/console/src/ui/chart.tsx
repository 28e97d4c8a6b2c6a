// A line chart of the last hour, or of as much of it as there is.

const WIDTH = 540;
const HEIGHT = 180;
const MARGIN = { left: 52, right: 4, top: 10, bottom: 24 };
/** Samples further apart than this are not joined, because nothing was measured between them. */
const GAP_MS = 30_000;

interface Props<Sample> {
  title: string;
  /** Newest first, and at least one. */
  samples: Sample[];
  series: Record<string, (sample: Sample) => number>;
}

/** The least round number that is at least `value`, and whose half is round too. */
function roundUp(value: number) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * ([1, 2, 4, 6, 8].find((steps) => steps * magnitude >= value) ?? 10);
}

export function Chart<Sample extends { at: string }>({ title, samples, series }: Props<Sample>) {
  const times = samples.map((sample) => Date.parse(sample.at));
  const newest = times[0];
  const span = 60_000 * ([4, 10, 20, 40].find((minutes) => newest - Math.min(...times) <= minutes * 60_000) ?? 60);
  const top = roundUp(Math.max(2, ...Object.values(series).flatMap((valueOf) => samples.map(valueOf))));
  const x = (time: number) => WIDTH - MARGIN.right - ((WIDTH - MARGIN.right - MARGIN.left) * (newest - time)) / span;
  const y = (value: number) => HEIGHT - MARGIN.bottom - ((HEIGHT - MARGIN.bottom - MARGIN.top) * value) / top;

  function outline(valueOf: (sample: Sample) => number) {
    const isJoined = (index: number) => index > 0 && times[index - 1] - times[index] <= GAP_MS;
    // `h0` makes a lone sample show as a dot.
    return samples.map((sample, index) => `${isJoined(index) ? "L" : "M"}${x(times[index])} ${y(valueOf(sample))}h0`);
  }
  const timesOnAxis = { start: newest - span, middle: newest - span / 2, end: newest };
  return (
    <figure class="card chart">
      <figcaption>{title}</figcaption>
      <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} role="img" aria-label={title}>
        {[0, top / 2, top].map((level) => (
          <>
            <line class="grid" x1={MARGIN.left} x2={WIDTH} y1={y(level)} y2={y(level)} />
            <text x={MARGIN.left - 8} y={y(level) + 4} text-anchor="end">
              {level.toLocaleString(undefined, { notation: "compact" })}
            </text>
          </>
        ))}
        {Object.entries(timesOnAxis).map(([anchor, time]) => (
          <text x={x(time)} y={HEIGHT - 6} text-anchor={anchor}>
            {new Date(time).toLocaleTimeString(undefined, { timeStyle: "short" })}
          </text>
        ))}
        {Object.values(series).map((valueOf, index) => (
          <path class={`line series-${index}`} d={outline(valueOf).join("")} />
        ))}
      </svg>
      {Object.entries(series).map(([label, valueOf], index) => (
        <span class={`key series-${index}`}>
          <span>
            {label}: <b>{Math.round(valueOf(samples[0]))}</b>
          </span>
        </span>
      ))}
    </figure>
  );
}
