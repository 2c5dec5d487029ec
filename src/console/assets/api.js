// Talks to cordon. The sign-in is kept in this origin's storage, which no other port can read.

import { byId, h } from "./dom.js";
import { alone, isBusy, update } from "./steady.js";

const KEY = "cordon-sign-in";
const POLL_MS = 1000;
const READ_TIMEOUT_MS = 10_000;

/** An answer that says no. Any other error is a lost connection. */
class Refusal extends Error {}

/** Fires `signed-out`, and `acted` after each action. */
export const events = new EventTarget();

export const hasSignIn = () => localStorage.getItem(KEY) !== null;

/** @param {string} path @param {object} [body] @param {string | null} [secret] */
export async function send(path, body, secret = localStorage.getItem(KEY)) {
  const headers = { authorization: `Bearer ${secret}`, "content-type": "application/json" };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(READ_TIMEOUT_MS) };
  const response = await fetch(`/console/api/${path}`, { headers, ...options });
  if (response.ok) return response.json();
  if (response.status === 401 && secret === localStorage.getItem(KEY)) forget();
  // A reverse proxy's answer, when cordon is down.
  if (response.status > 500) throw new Error(response.statusText);
  const isJson = response.headers.get("content-type") === "application/json";
  throw new Refusal(isJson ? (await response.json()).error.message : await response.text());
}

/** @param {string} link */
export async function signIn(link) {
  localStorage.setItem(KEY, (await send("sign-in", {}, link)).secret);
}

export const signOut = () => send("sign-out", {}).then(forget, complain);

function forget() {
  localStorage.removeItem(KEY);
  events.dispatchEvent(new Event("signed-out"));
}

// Another tab has found out first.
addEventListener("storage", () => hasSignIn() || events.dispatchEvent(new Event("signed-out")));

/** @param {string} text @param {string} tone */
export function tell(text, tone) {
  update(byId("notice"), h("p", { id: "notice", role: "status", className: tone }, text));
}

/** @param {unknown} error */
export function complain(error) {
  tell(error instanceof Refusal ? error.message : "cordon did not answer. Look whether it was done before you try again.", "bad");
}

/**
 * Does something, and says how it went.
 * @param {{action: string} & Record<string, unknown>} action
 * @param {string} done
 */
export async function act(action, done) {
  tell("Working…", "");
  try {
    /** @type {{merged?: string[], notes?: string[], changes?: {path: string, runs_on_host?: boolean}[]} | null} */
    const result = await alone(() => send("actions", action));
    const merged = result?.merged?.map((path) => `Merged ${path}.`);
    // Commits can change what the diff never showed.
    const changes = action.branch ? result?.changes : [];
    const onBranch = changes?.map(({ path, runs_on_host }) => `It changes ${path}${runs_on_host ? ", which may run on the host" : ""}.`);
    tell([done, ...(merged ?? []), ...(result?.notes ?? []), ...(onBranch ?? [])].join("\n"), "good");
    return true;
  } catch (error) {
    complain(error);
    return false;
  } finally {
    events.dispatchEvent(new Event("acted"));
  }
}

/**
 * An element that shows the data at `path`, and follows it.
 * @template Data
 * @param {string} path
 * @param {(data: Data, redraw: () => void) => import("./dom.js").Child} draw
 */
export function live(path, draw) {
  const element = h("div", {});
  /** @param {Data} data */
  const show = (data) => update(element, h("div", {}, draw(data, () => show(data))));
  const poll = async () => {
    const began = performance.now();
    // Made first, so that an action during the request is not missed.
    const due = new AbortController();
    const acted = new Promise((resolve) => events.addEventListener("acted", resolve, { signal: due.signal }));
    acted.then(() => due.abort());
    try {
      const data = await send(path);
      // An answer from before an action's end would offer that action again.
      if (!due.signal.aborted && !isBusy()) show(data);
      byId("offline").hidden = true;
    } catch (error) {
      byId("offline").hidden = error instanceof Refusal;
      if (error instanceof Refusal) update(element, h("div", {}, h("p", { className: "warning" }, error.message)));
    }
    // What is slow to answer is asked for less often.
    const pause = Math.min(Math.max(POLL_MS, 5 * (performance.now() - began)), READ_TIMEOUT_MS);
    await Promise.race([acted, new Promise((resolve) => setTimeout(resolve, pause))]);
    due.abort();
    if (hasSignIn()) poll();
  };
  poll();
  return element;
}
