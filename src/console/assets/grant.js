// Where the operator lets an OAuth client in. The request is this page's own address, and nothing else knows of it.

import { complain, send } from "./api.js";
import { button, h, oneLine } from "./dom.js";

/** @typedef {{name: string, document: string | null, redirect_uri: string, roots: string[]}} Applicant */

const LEVELS = {
  observe: "read files, jobs and logs",
  manage: "also write files and manage services",
  exec: "also run commands and agents",
};
/** Another page could bring this one forward just as a click begins. */
const ARMING_MS = 700;

export function grantPage() {
  const place = h("div", {});
  send(`grant${location.search}`).then((applicant) => place.append(...form(applicant)), complain);
  return [place];
}

/** @param {Applicant} applicant */
function form({ name, document: address, redirect_uri, roots }) {
  /** @param {object} decision */
  const decide = (decision) => send(`grant${location.search}`, decision).then(({ location: next }) => location.assign(next), complain);
  const levels = Object.keys(LEVELS).map((value) => h("input", { type: "radio", name: "access", value, checked: value === "observe" }));
  const folders = h("textarea", { id: "roots", rows: 3, value: roots.join("\n"), autocapitalize: "off" });
  const approve = button(
    "Approve",
    () => {
      const chosen = folders.value.split("\n").filter((line) => line.trim());
      decide({ approve: { access: levels.find((level) => level.checked)?.value, roots: chosen } });
    },
    "primary",
  );
  let timer = 0;
  const arm = () => {
    approve.disabled = true;
    clearTimeout(timer);
    timer = setTimeout(() => (approve.disabled = false), ARMING_MS);
  };
  arm();
  addEventListener("focus", arm);

  const facts = [
    ["Calls itself", oneLine(name)],
    ...(address ? [["Described at", address]] : []),
    ["Access goes to", h("b", {}, new URL(redirect_uri).host)],
    ["In full", h("code", {}, redirect_uri)],
  ];
  return [
    h("p", { className: "warning" }, "Approve only if you have just asked this client to connect. Anyone can choose a name, so check where the access goes."),
    h("dl", { className: "card pad" }, facts.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)])),
    h("fieldset", {}, h("legend", {}, "It may"), Object.entries(LEVELS).map(([level, what], index) => h("label", { className: "choice" }, levels[index], `${level}: ${what}`))),
    h("label", { htmlFor: "roots" }, "In these folders, one a line"),
    folders,
    h("p", { className: "row" }, button("Deny", () => decide({ deny: null })), approve),
  ];
}
