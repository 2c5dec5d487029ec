// Signs in, and draws the page that the address names.

import { accessPage, auditPage } from "./access.js";
import { complain, events, hasSignIn, live, signIn } from "./api.js";
import { changesPage, checkpointPage, timeLinePage } from "./checkpoints.js";
import { byId, h } from "./dom.js";
import { grantPage } from "./grant.js";
import { jobPage, jobsPage, requestsPage } from "./jobs.js";
import { reviewPage } from "./review.js";

/** @type {[RegExp, string, (job: string) => HTMLElement[]][]} */
const PAGES = [
  [/^\/console$/, "Jobs", jobsPage],
  [/^\/console\/jobs\/([\w-]+)$/, "Job", jobPage],
  [/^\/console\/jobs\/([\w-]+)\/review$/, "Review", reviewPage],
  [/^\/console\/jobs\/([\w-]+)\/changes$/, "Changes of", changesPage],
  [/^\/console\/checkpoints$/, "Checkpoints", timeLinePage],
  [/^\/console\/checkpoints\/([\w-]+)$/, "Changes since", checkpointPage],
  [/^\/console\/requests$/, "Requests", requestsPage],
  [/^\/console\/access$/, "Access", accessPage],
  [/^\/console\/audit$/, "Audit log", auditPage],
  [/^\/oauth\/authorize$/, "A client asks for access", grantPage],
];

function showSignedOut() {
  document.title = "Sign in · cordon";
  document.querySelector("dialog")?.close();
  byId("page").replaceChildren(
    h("h1", {}, "Sign in"),
    h("p", {}, "Run ", h("code", {}, "cordon console"), " on the server, and open its link in this browser. This page then goes on by itself."),
  );
  addEventListener("storage", () => hasSignIn() && location.reload());
}

function show() {
  const address = location.pathname.replace(/\/$/, "");
  const found = PAGES.find(([path]) => path.test(address));
  if (!found) return byId("page").replaceChildren(h("h1", {}, "There is no such page"));
  const [path, name, draw] = found;
  const job = path.exec(address)?.[1] ?? "";
  const title = `${name} ${job}`.trim();
  byId("page").replaceChildren(h("h1", {}, title), ...draw(job));
  document.querySelector(`nav a[href="${address.replace(/\/jobs\/.*|\/cp-.*/, "")}"]`)?.setAttribute("aria-current", "page");
  live("requests", (/** @type {unknown[]} */ { length }) => {
    document.title = `${length ? `(${length}) ` : ""}${title} · cordon`;
    Object.assign(byId("waiting"), { hidden: !length, textContent: length });
    return null;
  });
}

events.addEventListener("signed-out", showSignedOut);
// A link that is opened in a tab which shows the console already.
addEventListener("hashchange", () => location.reload());
const link = location.hash.slice(1);
if (link.startsWith("cordon_")) {
  history.replaceState(null, "", location.pathname + location.search);
  await signIn(link).catch(complain);
}
if (hasSignIn()) show();
else showSignedOut();
