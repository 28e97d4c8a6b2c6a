// What a key sends to the guest, as xterm has it.

/** @type {Record<string, string>} */
const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
/** @type {Record<string, string>} */
const LETTERED = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  End: "F",
  Home: "H",
  F1: "P",
  F2: "Q",
  F3: "R",
  F4: "S",
};
/** @type {Record<string, number>} */
const NUMBERED = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21 };

/**
 * Undefined for a key that is the browser's, or that comes as text.
 * @param {KeyboardEvent} event
 * @param {boolean} hasApplicationKeys
 */
export function sequenceOf({ key, ctrlKey, altKey, shiftKey, metaKey, isComposing }, hasApplicationKeys) {
  if (metaKey || isComposing || (shiftKey && key === "Insert") || (ctrlKey && shiftKey && /^[a-z]$/i.test(key)))
    return undefined;
  const modifiers = 1 + Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey);
  if (key === "Tab" && shiftKey) return "\x1b[Z";
  if (key in PLAIN) return (altKey ? "\x1b" : "") + PLAIN[key];
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  if (key in LETTERED)
    return (
      (modifiers > 1 ? `\x1b[1;${modifiers}` : hasApplicationKeys || key[0] === "F" ? "\x1bO" : "\x1b[") + LETTERED[key]
    );
  // Both together are AltGr, with which some keyboards type text.
  if (ctrlKey && !altKey && /^[ @-_a-z]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f);
  if (altKey && !ctrlKey && /^[a-z.]$/.test(key)) return `\x1b${key}`;
  return undefined;
}
