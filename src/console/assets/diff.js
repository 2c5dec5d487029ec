// Draws the lines of one file's patch.

import { h } from "./dom.js";

/** @typedef {{text: string, className: string, number?: number, changed?: [number, number]}} Line */

const CLASSES = new Map([["+", "added"], ["-", "removed"], ["@", "hunk"]]);

/** Lines before the first hunk's header have no number. @param {string[]} texts @param {boolean} isFromStart */
export function diffLines(texts, isFromStart) {
  const firstHunk = isFromStart ? texts.findIndex((text) => text.startsWith("@@")) : 0;
  const end = firstHunk < 0 ? texts.length : firstHunk;
  const header = texts.slice(0, end).filter((text) => !/^(diff --git|index|---|\+\+\+|(new|deleted) file mode 100644)/.test(text));
  const lines = numbered(texts.slice(end));
  markChanges(lines);
  return [...header.map((text) => ({ text, className: "hunk" })), ...lines].map(draw);
}

/** A removed line has its old number, and any other its new one. @param {string[]} texts @returns {Line[]} */
function numbered(texts) {
  let [before, after] = [NaN, NaN];
  return texts.map((text) => {
    const className = CLASSES.get(text.charAt(0)) ?? "";
    const starts = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    if (starts) [before, after] = [Number(starts[1]), Number(starts[2])];
    if (starts || text.startsWith("\\")) return { text, className };
    const number = className === "removed" ? before : after;
    if (className !== "added") before++;
    if (className !== "removed") after++;
    return { text, className, number };
  });
}

/** Where some lines have taken the place of as many others, finds the words that differ. @param {Line[]} lines */
function markChanges(lines) {
  const signs = lines.map(({ text }) => text.charAt(0) || " ").join("");
  for (const { 1: removed = "", 2: added = "", index } of signs.matchAll(/(-+)(\+*)/g)) {
    if (removed.length !== added.length) continue;
    lines.slice(index, index + removed.length).forEach((old, offset) => markPair(old, lines[index + removed.length + offset] ?? old));
  }
}

/** @param {Line} old @param {Line} fresh */
function markPair(old, fresh) {
  /** @param {Line} line */
  const words = ({ text }) => text.slice(1).match(/[\p{L}\p{N}_]+|./gsu) ?? [];
  const [ours, theirs] = [words(old), words(fresh)];
  const most = Math.min(ours.length, theirs.length);
  let [start, end] = [0, 0];
  while (start < most && ours[start] === theirs[start]) start++;
  while (start + end < most && ours.at(-1 - end) === theirs.at(-1 - end)) end++;
  const [head, tail] = [ours.slice(0, start).join(""), ours.slice(ours.length - end).join("")];
  if (!(head + tail).trim()) return;
  for (const line of [old, fresh]) line.changed = [1 + head.length, line.text.length - tail.length];
}

/** @param {Line} line */
function draw({ text, className, number, changed }) {
  const shown = text.replace(/\r$/, "␍");
  const parts = changed ? [shown.slice(0, changed[0]), h("mark", {}, shown.slice(...changed)), shown.slice(changed[1])] : [shown];
  const line = h("span", { className }, parts);
  // The style sheet shows it, so that it is not copied with the text.
  if (number) line.dataset.number = String(number);
  return line;
}
