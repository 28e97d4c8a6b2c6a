// The colours and attributes of a terminal's text.

/** @typedef {{color?: string, background?: string, bold?: boolean, faint?: boolean, italic?: boolean, underline?: boolean, inverse?: boolean}} Style */

const PALETTE =
  "1c2128 f47067 57ab5a c69026 539bf5 b083f0 39c5cf c5ced8 768390 ff938a 6bc46d daaa3f 6cb6ff dcbdfb 56d4dd ffffff".split(
    " ",
  );

/** @type {Record<number, Style>} */
const CHANGES = {
  1: { bold: true },
  2: { faint: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  22: { bold: false, faint: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  39: { color: undefined },
  49: { background: undefined },
};

/** @param {number} index one of xterm's 256 */
function indexed(index = 0) {
  if (index < 16) return `#${PALETTE[index]}`;
  const cube = [36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6).map((step) => step && 55 + 40 * step);
  return `rgb(${index < 232 ? cube : Array(3).fill(8 + 10 * (index - 232))})`;
}

/**
 * The style after a "select graphic rendition" with these parameters.
 * @param {Style} style
 * @param {number[]} parameters
 */
export function restyled(style, parameters) {
  const rest = [...parameters];
  for (let code; (code = rest.shift()) !== undefined;) {
    const part = Math.floor(code / 10) % 2 ? "color" : "background";
    if (code === 0) style = {};
    else if (code in CHANGES) style = { ...style, ...CHANGES[code] };
    else if (code === 38 || code === 48)
      style = { ...style, [part]: rest.shift() === 5 ? indexed(rest.shift()) : `rgb(${rest.splice(0, 3)})` };
    else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8)
      style = { ...style, [part]: indexed((code % 10) + (code < 90 ? 0 : 8)) };
  }
  return style;
}
