// The list of jobs, a job's page, and the requests that wait for the operator.

import { act, live } from "./api.js";
import { badge, button, confirmed, duration, empty, faint, h, keyed, list, oneLine, pageLink, query, searchForm, section, when } from "./dom.js";

/**
 * @typedef {{job_id: string, state: string, exit_code?: number, signal?: string, duration_ms: number, review?: string, tokens?: number}} Outcome
 * @typedef {{client: string, tool: string, command: string, cwd: string, started: string}} Origin
 * @typedef {{jobs: (Outcome & Origin)[], truncated: boolean}} JobList
 * @typedef {{profile: string, projects: string[]} | null} Scope
 * @typedef {{request_id: string, target: string, job_id: string, client: string, scope: Scope, command: string}} HostRequest
 * @typedef {{kind: string, target: string, hint: string}} Denial
 * @typedef {{page: {content: string, next_offset: number, size: number, truncated: boolean, skipped_bytes?: number}, earlier: number | null}} Output
 * @typedef {{answer: string, model?: string, input_tokens?: number, output_tokens?: number, cost_usd?: number, steps?: {kind: string, text: string}[]}} Agent
 * @typedef {Outcome & {
 *   sandbox: {profile: string}, usage?: {cpu_ms: number, peak_memory_bytes: number}, published?: number[], listening?: number[],
 *   requests?: {request_id: string, target: string}[], denials?: Denial[], notes?: string[], screen?: string, agent?: Agent,
 * }} Run
 */

const STATES = ["running", "exited", "killed", "timed_out", "cancelled", "out_of_memory", "interrupted"];
const CRASHES = ["SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGSYS", "SIGTRAP"];

/** Nobody was there to note the end of an interrupted job. @param {Outcome} job */
const lasted = ({ state, duration_ms }) => (state === "interrupted" && duration_ms < 1000 ? "an unknown time" : duration(duration_ms));

/** @param {Outcome} job */
function stateBadge({ state, exit_code, signal }) {
  if (state === "killed" && signal && CRASHES.includes(signal)) return badge(`crashed: ${signal}`, "bad");
  if (state === "exited") return badge(`exited ${exit_code}`, exit_code ? "bad" : "good");
  return badge(state.replaceAll("_", " "), state === "running" ? "live" : "warn");
}

/** @param {Outcome & Origin} job @param {string} [page] */
function jobRow(job, page = "") {
  const link = h("a", { className: "line", href: `/console/jobs/${job.job_id}${page}` }, h("code", {}, oneLine(job.command) || job.job_id));
  const facts = [job.client, job.tool, oneLine(job.cwd.split("/").at(-1) ?? ""), when(job.started), lasted(job)];
  if (job.tokens) facts.push(`${job.tokens.toLocaleString()} tokens`);
  const review = job.review && badge(job.review, job.review === "pending" ? "warn" : "");
  return keyed(job.job_id, h("li", { className: "row" }, h("div", { className: "grow" }, link, faint(facts.join(" · "))), review, stateBadge(job)));
}

/** Where a host can be allowed for good, the narrower place first. @param {Scope} scope */
function places(scope) {
  if (!scope) return [];
  const projects = scope.projects.map(oneLine).join(" and ");
  const everywhere = { always: "profile", label: "everywhere", name: `the profile ${scope.profile}` };
  return projects ? [{ always: "project", label: "in this project", name: projects }, everywhere] : [everywhere];
}

/** @param {HostRequest} request */
function requestRow({ request_id, target, job_id, client, scope, command }) {
  /** @param {string | null} always @param {string} done */
  const allow = (always, done) => act({ action: "request allow", request_id, target, always }, done);
  const job = h("a", { className: "line", href: `/console/jobs/${job_id}` }, `${client}: ${oneLine(command)}`);
  const row = h(
    "li",
    { className: "row" },
    h("div", { className: "grow" }, h("b", {}, target), faint(job)),
    button("Allow once", () => allow(null, `${job_id} may reach ${target}.`), { className: "primary" }),
    places(scope).map(({ always, label, name }) => button(`Always ${label}`, () => allow(always, `${target} is now allowed in ${name}.`), { title: name })),
    button("Deny", () => act({ action: "request deny", request_id, target }, `${job_id} is refused ${target}.`), { className: "bad" }),
  );
  return keyed(request_id, row);
}

export const requestsPage = () => [
  live("requests", (/** @type {HostRequest[]} */ requests) =>
    requests.length
      ? list(requests.map(requestRow))
      : empty("No job is waiting. With ask = true under [network] in its profile, a job waits here when it needs a host that is not allowed."),
  ),
];

export function jobsPage() {
  const options = STATES.map((state) => h("option", { value: state, selected: state === query.get("state") }, state.replaceAll("_", " ")));
  const states = h("select", { name: "state", ariaLabel: "State" }, h("option", { value: "" }, "any state"), options);
  const isFiltered = query.size > 0;
  const current = () => live("jobs/current", (/** @type {{requests: HostRequest[], running: JobList, to_review: JobList}} */ data) => [
    section("Waiting for a host", data.requests.map(requestRow)),
    section("Waiting for review", data.to_review.jobs.map((job) => jobRow(job, "/review"))),
    section("Running", data.running.jobs.map((job) => jobRow(job))),
    (data.running.truncated || data.to_review.truncated) && empty("These are the newest. The history has the others."),
  ]);
  const history = live(`jobs?${query}`, (/** @type {JobList} */ { jobs, truncated }) => [
    jobs.length
      ? list(jobs.map((job) => jobRow(job)))
      : empty(isFiltered ? "No job matches. Try fewer words, or any state." : "No job has run yet. Connect a client with cordon install, or try: cordon run --review -- touch hello"),
    h("p", { className: "row" }, query.has("before") && pageLink("Newest", { before: null }), truncated && pageLink("Older", { before: jobs.at(-1)?.job_id ?? null })),
  ]);
  // What is searched for must not stand below all that is running.
  return [...(isFiltered ? [] : [current()]), h("h2", {}, "History"), searchForm("Command, client, tool or folder", states), history];
}

/** @param {string} job_id */
export const jobPage = (job_id) => [
  live(`jobs/${job_id}?${query}`, (/** @type {Origin & {run: Run, scope: Scope, has_changes: boolean, stdout: Output, stderr: Output}} */ job) => {
    const { run } = job;
    const end = async () => (await confirmed(`End ${job_id}? What it has not finished is lost.`, "End job")) && act({ action: "job kill", job_id }, `${job_id} has ended.`);
    const changes = job.has_changes && h("a", { href: `/console/jobs/${job_id}/changes` }, "Changes and undo");
    const review = run.review ? h("a", { href: `/console/jobs/${job_id}/review` }, "Review changes") : changes;
    const state = h("span", { className: "grow" }, stateBadge(run), " ", run.review && badge(run.review));
    const requests = (run.requests ?? []).map((request) => requestRow({ ...job, ...request, job_id }));
    const steps = (run.agent?.steps ?? []).map(({ kind, text }) => h("li", { className: "row" }, badge(kind), h("code", { className: "grow" }, text)));
    // An agent's steps stand for its raw transcript.
    const isRaw = !run.agent || query.has("stdout");
    return [
      h("p", { className: "row" }, state, h("span", {}, review), button("End job", end, { className: "bad", disabled: run.state !== "running" })),
      h("div", { className: "card" }, h("pre", {}, job.command), facts(job, run)),
      section("Waiting for a host", requests),
      section("Denials", (run.denials ?? []).map((denial) => denialRow(denial, job_id, job.scope))),
      section("Notes", (run.notes ?? []).map((note) => h("li", {}, note))),
      text("Answer", run.agent?.answer),
      section("Latest steps", steps),
      text("Screen", run.screen),
      isRaw ? output("Output", "stdout", job.stdout) : h("p", {}, pageLink("Raw transcript", { stdout: 0 })),
      job.stderr.page.size > 0 && output("Errors", "stderr", job.stderr),
    ];
  }),
];

/** @param {Origin} job @param {Run} run */
function facts(job, run) {
  const { sandbox, signal, usage, agent, published, listening } = run;
  const cost = agent?.cost_usd ? `, $${agent.cost_usd.toFixed(2)}` : "";
  const all = {
    Client: `${job.client}, with ${job.tool}`,
    Folder: oneLine(job.cwd),
    Profile: sandbox.profile,
    Started: `${when(job.started)}, for ${lasted(run)}`,
    Signal: signal,
    Usage: usage && `${duration(usage.cpu_ms)} of CPU, ${Math.ceil(usage.peak_memory_bytes / 2 ** 20)} MiB at most`,
    Model: agent?.model,
    Tokens: agent?.input_tokens && `${agent.input_tokens} in, ${agent.output_tokens ?? 0} out${cost}`,
    Published: published?.map((port) => `127.0.0.1:${port}`).join(", "),
    Listening: listening?.join(", "),
  };
  const known = Object.entries(all).filter(([, value]) => value);
  return h("dl", { className: "pad" }, known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

/** @param {Denial} denial @param {string} job_id @param {Scope} scope */
function denialRow({ kind, target, hint }, job_id, scope) {
  const offers = places(kind === "network" ? scope : null).map(({ always, label, name }) => {
    const allow = async () =>
      (await confirmed(`Let every run in ${name} reach ${target}?`, "Allow")) && act({ action: "allow", job_id, target, always }, `${target} is now allowed in ${name}.`);
    return button(`Allow ${label}`, allow);
  });
  const about = h("div", { className: "grow" }, h("b", {}, oneLine(target)), faint(hint));
  return keyed(`${kind} ${target} ${hint}`, h("li", { className: "row" }, badge(kind, "warn"), about, offers));
}

/** @param {string} title @param {string | undefined} content */
const text = (title, content) => h("section", {}, content && [h("h2", {}, title), h("pre", { className: "card" }, content)]);

/** The text that each stream's box has. @type {Map<string, string>} */
const shownOutput = new Map();

/** Whether new `content` would move the text that is being read, or drop a selection. @param {string} stream @param {string} content */
function isBeingRead(stream, content) {
  const box = document.querySelector(`.output[data-key=${stream}]:not(.from-top)`);
  const selection = getSelection();
  const hasSelection = box && selection && !selection.isCollapsed && selection.containsNode(box, true);
  // The box is laid out from its end, so that it follows that.
  return box && (box.scrollTop < -2 || (hasSelection && !content.startsWith(shownOutput.get(stream) ?? "")));
}

/** Without an offset in the address, it follows the end. @param {string} title @param {string} stream @param {Output} output */
function output(title, stream, { page, earlier }) {
  const dropped = page.skipped_bytes && empty(`${page.skipped_bytes} bytes were dropped here, at the profile's limit.`);
  if (!isBeingRead(stream, page.content)) shownOutput.set(stream, page.content);
  const content = shownOutput.get(stream) ?? "";
  const box = keyed(stream, h("div", { className: query.has(stream) ? "card output from-top" : "card output", tabIndex: 0 }, h("pre", {}, content.replace(/\r\n?/g, "\n"))));
  const links = [
    earlier !== null && pageLink("Start", { [stream]: 0 }),
    earlier !== null && pageLink("Earlier", { [stream]: earlier }),
    page.truncated && query.has(stream) && pageLink("Later", { [stream]: page.next_offset }),
    query.has(stream) && pageLink("Follow the end", { [stream]: null }),
    content !== page.content && faint("More has come. It shows when you scroll to the end, with nothing selected."),
  ];
  return h("section", {}, h("h2", {}, title), dropped, page.size ? box : empty("Nothing so far."), h("p", { className: "row" }, links));
}
