// Who may call, and who has called what.

import { act, live, signOut } from "./api.js";
import { badge, button, confirmed, empty, faint, h, keyed, list, oneLine, pageLink, query, searchForm, when } from "./dom.js";

/**
 * @typedef {{
 *   name: string, owner: string, access: string, roots: string[], tools: string[], hosts: string[], all_jobs: boolean,
 *   created: string, expires?: string, replayed?: boolean,
 * }} Token
 * @typedef {{
 *   id: number, time: string, client: string, tool: string, arguments: object, outcome: string,
 *   message?: string, exit_code?: number, job_id?: string, hosts_reached?: string[], hosts_refused?: string[],
 * }} AuditRecord
 */

const SHOWN_ARGUMENT_LENGTH = 400;

export const accessPage = () => [
  live("tokens", (/** @type {Token[]} */ tokens) => (tokens.length ? list(tokens.map(tokenRow)) : empty("There is no token."))),
  empty("To add a token, run cordon token add NAME. To sign every browser out, run cordon console --sign-out."),
  h("p", {}, button("Sign this browser out", signOut)),
];

/** @param {Token} token */
function tokenRow({ name, owner, access, roots, tools, hosts, all_jobs, created, expires, replayed }) {
  const revoke = async () =>
    (await confirmed(`Revoke ${name}? Its jobs end, and its client can't connect again.`, "Revoke")) && act({ action: "token revoke", name, owner }, `${name} is revoked.`);
  const end = expires && new Date(expires) < new Date() ? "expired" : "expires";
  const rights = [
    roots.map(oneLine).join(", ") || "all roots",
    tools.length && `only ${tools.join(", ")}`,
    hosts.length && `on ${hosts.join(", ")}`,
    all_jobs && "reads others' jobs",
    `made ${when(created)}`,
    expires && `${replayed ? "revoked by a replay" : end} ${when(expires)}`,
  ];
  const about = h("div", { className: "grow" }, h("b", {}, name), faint(rights.filter(Boolean).join(" · ")));
  const level = badge(access, access === "observe" ? "" : "warn");
  return keyed(`${name} ${owner}`, h("li", { className: "row" }, about, level, button("Revoke", revoke, { className: "bad" })));
}

export const auditPage = () => [
  searchForm("Client, tool, argument or outcome"),
  live(`audit?${query}`, (/** @type {{records: AuditRecord[], truncated: boolean}} */ { records, truncated }) => [
    records.length ? list(records.map(recordRow)) : empty("No record matches. Try fewer words."),
    h("p", { className: "row" }, query.has("below") && pageLink("Newest", { below: null }), truncated && pageLink("Older", { below: records.at(-1)?.id ?? null })),
  ]),
];

/** @param {AuditRecord} record */
function recordRow(record) {
  const { client, tool, outcome, job_id, message, exit_code, hosts_reached, hosts_refused } = record;
  const given = JSON.stringify(record.arguments);
  const start = h("code", {}, given.slice(0, SHOWN_ARGUMENT_LENGTH));
  const rest = given.slice(SHOWN_ARGUMENT_LENGTH);
  const facts = [when(record.time), message, hosts_reached && `reached ${hosts_reached.join(", ")}`, hosts_refused && `refused ${hosts_refused.join(", ")}`];
  const what = h("span", { className: "grow" }, h("b", {}, oneLine(tool)), ` by ${oneLine(client) || "a stranger"}`);
  const row = h(
    "li",
    {},
    h("div", { className: "row" }, what, job_id && h("a", { href: `/console/jobs/${job_id}` }, job_id), exit_code ? badge(`exited ${exit_code}`, "bad") : badge(outcome, ["ok", "exited"].includes(outcome) ? "" : "warn")),
    rest ? h("details", {}, h("summary", {}, start), h("code", {}, rest)) : start,
    faint(facts.filter(Boolean).join(" · ")),
  );
  return keyed(String(record.id), row);
}
