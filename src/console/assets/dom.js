// Builds the page. Every string becomes a text node, so nothing that a run wrote can be markup.

import { disarm } from "./steady.js";

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */

/** Control characters, direction marks and others that take no room. */
const UNSEEN = /(?![\n\t]|\ufe0f)[\p{Cc}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

/** Spells out what would hide or reorder text. @param {string} text */
const visible = (text) => text.replace(UNSEEN, (mark) => `\\u{${mark.codePointAt(0)?.toString(16)}}`);

/** For a name, in which a line's end could pass for the start of something else. @param {string} text */
export const oneLine = (text) => text.replaceAll("\n", "\\n");

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {NoInfer<HTMLElementTagNameMap[Tag]>}
 */
export function h(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  for (const child of children.flat()) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(visible(String(child)));
  }
  return element;
}

/** Says what a row stands for, so that it never comes to stand for another thing. @param {string} key @param {HTMLElement} element */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} label @param {() => unknown} onclick @param {Partial<HTMLButtonElement>} [more] */
export const button = (label, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, label);

/** @param {string} text @param {string} [tone] */
export const badge = (text, tone = "") => h("span", { className: `badge ${tone}` }, text);

/** @param {Child[]} children */
export const faint = (...children) => h("div", { className: "faint" }, ...children);

/** @param {string} text */
export const empty = (text) => h("p", { className: "empty" }, text);

/** @param {HTMLElement[]} items */
export const list = (items) => h("ul", { className: "list" }, items);

/** It is there even when empty, so that what follows keeps its place. @param {string} title @param {HTMLElement[]} items */
export const section = (title, items) => h("section", {}, items.length > 0 && [h("h2", {}, title), list(items)]);

/** @param {string} time */
export const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {number} ms */
export function duration(ms) {
  if (ms < 10_000) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 120_000) return `${Math.round(ms / 1000)} s`;
  return ms < 7_200_000 ? `${Math.round(ms / 60_000)} min` : `${(ms / 3_600_000).toFixed(1)} h`;
}

/** The query of this page's address. */
export const query = new URLSearchParams(location.search);

/** A link to this page with another query. @param {string} label @param {Record<string, string | number | null>} changes */
export function pageLink(label, changes) {
  const next = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) next.delete(name);
    else next.set(name, String(value));
  }
  return h("a", { href: `${location.pathname}?${next}` }, label);
}

/** Its fields go into the page's address. @param {string} placeholder @param {HTMLElement[]} more */
export function searchForm(placeholder, ...more) {
  const text = h("input", { type: "search", name: "q", className: "grow", placeholder, ariaLabel: placeholder, value: query.get("q") ?? "" });
  const form = h("form", { className: "row", role: "search" }, text, more, h("button", {}, "Search"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)].filter(([, value]) => value).map(([name, value]) => [name, String(value)]);
    location.search = String(new URLSearchParams(fields));
  });
  return form;
}

/**
 * Asks before an action. Cancel has the focus, unless there is a field to fill in.
 * @param {string} question
 * @param {string} verb
 * @param {HTMLElement[]} fields
 * @returns {Promise<boolean>}
 */
export function confirmed(question, verb, ...fields) {
  const cancel = button("Cancel", () => dialog.close());
  const form = h("form", {}, h("p", {}, question), fields, h("p", { className: "row" }, cancel, h("button", { className: "primary" }, verb)));
  const dialog = h("dialog", { ariaLabel: verb }, form);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    dialog.close("yes");
  });
  document.body.append(dialog);
  dialog.showModal();
  disarm([...form.querySelectorAll("button")]);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      disarm();
      resolve(dialog.returnValue === "yes");
    });
  });
}
