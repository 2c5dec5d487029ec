// Where the operator lets an OAuth client in. The request is this page's own address, and nothing else knows of it.

import { complain, send } from "./api.js";
import { button, h, oneLine, when } from "./dom.js";
import { alone, disarm } from "./steady.js";

/**
 * @typedef {{name: string, revoked: string, running: number}} ReplayedGrant
 * @typedef {{name: string, document: string | null, redirect_uri: string, roots: string[], max_access: string, replayed: ReplayedGrant[]}} Applicant
 */

const LEVELS = {
  observe: "read files, jobs and logs",
  manage: "also write files and manage services",
  exec: "also run commands and agents",
};

export function grantPage() {
  const place = h("div", {});
  send(`grant${location.search}`).then((applicant) => place.append(...form(applicant)), complain);
  return [place];
}

/** @param {Applicant} applicant */
function form({ name, document: address, redirect_uri, roots, max_access, replayed }) {
  /** @param {object} decision */
  const decide = (decision) => alone(() => send(`grant${location.search}`, decision)).then(leave, complain);
  /** @param {{location: string}} answer */
  const leave = (answer) => {
    // The client's page can be slow to come.
    approve.disabled = deny.disabled = true;
    location.assign(answer.location);
  };
  const offered = Object.entries(LEVELS).slice(0, Object.keys(LEVELS).indexOf(max_access) + 1);
  const levels = offered.map(([value]) => h("input", { type: "radio", name: "access", value, checked: value === "observe" }));
  const folders = h("textarea", { id: "roots", rows: 3, value: roots.join("\n"), autocapitalize: "off" });
  const earlier = replayed.map((grant) => h("option", { value: grant.name }, `${grant.name}: ${grant.running} running, revoked ${when(grant.revoked)}`));
  const takesOver = h("select", { id: "takes-over" }, h("option", { value: "" }, "no earlier grant"), earlier);
  const deny = button("Deny", () => decide({ deny: null }));
  const approve = button(
    "Approve",
    () => {
      const chosen = folders.value.split("\n").filter((line) => line.trim());
      decide({ approve: { access: levels.find((level) => level.checked)?.value, roots: chosen, takes_over: takesOver.value || null } });
    },
    { className: "primary" },
  );
  disarm([approve, deny]);
  // Another page could bring this one forward just as a click begins.
  addEventListener("focus", () => disarm([approve]));

  const facts = [
    ["Calls itself", oneLine(name)],
    ...(address ? [["Described at", address]] : []),
    ["Access goes to", h("b", {}, new URL(redirect_uri).host)],
    ["In full", h("code", {}, redirect_uri)],
  ];
  return [
    h("p", { className: "warning" }, "Approve only if you have just asked this client to connect. Anyone can choose a name, so check where the access goes."),
    h("dl", { className: "card pad" }, facts.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)])),
    h("fieldset", {}, h("legend", {}, "It may"), offered.map(([level, what], index) => h("label", { className: "choice" }, levels[index], `${level}: ${what}`))),
    h("label", { htmlFor: "roots" }, "In these folders, one a line"),
    folders,
    h("p", { className: "row", hidden: !replayed.length }, h("label", { htmlFor: "takes-over" }, "It takes over the jobs of"), takesOver),
    h("p", { className: "row" }, deny, approve),
  ];
}
