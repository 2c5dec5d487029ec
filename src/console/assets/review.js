// A view's changes, and what can be done with them.

import { act, live } from "./api.js";
import { diffLines } from "./diff.js";
import { badge, button, confirmed, empty, faint, h, keyed, oneLine, pageLink, query, section } from "./dom.js";
import { followUpButton } from "./follow-up.js";

/**
 * @typedef {{path: string, kind: string, runs_on_host: boolean, conflict?: boolean, patch: string, skipped_lines: number, more_lines: number}} FilePatch
 * @typedef {{
 *   review: string, fingerprint: string, is_snapshot: boolean, has_commits: boolean, applied: {changes: {path: string, kind: string}[], more_changes?: number},
 *   command: string, projects: string[], branches: string[], total: number, page_size: number, files: FilePatch[], ignored_changes?: number, ignored_paths?: string[],
 *   is_due: boolean, changed_since: string[], conversation?: import("./follow-up.js").Conversation | null,
 * }} Sheet
 * @typedef {{fingerprint: string, seen: string[], chosen: string[]}} Reading
 *   One version of a view, with the files of it that have been shown to their end, and those that are ticked.
 */

/** @param {string} job_id */
export function reviewPage(job_id) {
  // A reading lasts from one page of files to the next.
  const key = `reading ${job_id}`;
  /** @type {Sheet | undefined} */
  let shown;

  /** @param {Sheet} latest @param {() => void} redraw */
  const draw = (latest, redraw) => {
    /** @type {Reading} */
    const reading = JSON.parse(sessionStorage.getItem(key) ?? "null") ?? { fingerprint: latest.fingerprint, seen: [], chosen: [] };
    const save = () => sessionStorage.setItem(key, JSON.stringify(reading));
    const isStale = reading.fingerprint !== latest.fingerprint;
    const sheet = (shown = isStale ? (shown ?? latest) : latest);
    // Nothing can be applied while a run is on the view, so until then the page just follows it.
    const isSettled = !isStale && !sheet.is_snapshot;
    if (isSettled) {
      reading.seen = [...new Set([...reading.seen, ...sheet.files.filter((file) => !file.more_lines).map((file) => file.path)])];
      save();
    }

    /** @param {string} action @param {object} more @param {string} done */
    const run = async (action, more, done) => (await act({ action, job_id, shown: sheet.fingerprint, ...more }, done)) && sessionStorage.removeItem(key);
    /** @param {FilePatch} file */
    const checkbox = ({ path }) => {
      const checked = reading.chosen.includes(path);
      const onclick = () => {
        reading.chosen = checked ? reading.chosen.filter((other) => other !== path) : [...reading.chosen, path];
        save();
        redraw();
      };
      return h("input", { type: "checkbox", checked, onclick, disabled: !isSettled || !isOpen(sheet) });
    };
    const readAgain = () => {
      sessionStorage.removeItem(key);
      // From the first page, since the change can be anywhere.
      location.assign(location.pathname);
    };
    const stale = h("p", { className: "warning row", role: "alert" }, "The view has changed since you began to read it, so nothing can be applied.", button("Read it again", readAgain));
    return [
      h("p", { className: "row" }, h("span", { className: "grow" }, status(sheet)), h("a", { href: `/console/jobs/${job_id}` }, "Job and output")),
      work(sheet),
      toolbar(sheet, reading, isSettled, run),
      h("div", {}, isStale && stale),
      h("div", {}, remarks(sheet).map(warning)),
      fileList(sheet.files),
      h("div", {}, sheet.files.map((file) => fileCard(file, checkbox(file), placeOf(file.path, sheet)))),
      h("div", {}, !sheet.files.length && empty(sheet.review === "discarded" ? "The view is gone." : "There is no changed file here.")),
      pager(sheet),
      section("Applied already", sheet.is_due ? appliedRows(sheet) : []),
      followUpButton(sheet.review === "discarded" ? null : sheet.conversation),
    ];
  };
  return [live(`jobs/${job_id}/review?${query}`, draw)];
}

/** @param {string} text */
export const warning = (text) => h("p", { className: "warning" }, text);

/** @param {Sheet} sheet */
const isOpen = ({ review }) => review === "pending" || review === "undone";

/** @param {string[]} branches */
const branchOf = (branches) => branches.at(-1)?.replace("refs/heads/", "");

/** Names the command and the projects. @param {Sheet} sheet */
export const work = ({ command, projects }) =>
  faint(h("code", { className: "line" }, oneLine(command)), h("span", { className: "line" }, `in ${projects.map(oneLine).join(" and ")}`));

/** @param {string} path @param {Sheet} sheet */
const appliedBadge = (path, sheet) => (sheet.changed_since.includes(path) ? badge("applied, and changed since", "warn") : badge(sheet.review === "discarded" ? "kept" : "in the workspace", "good"));

/** Work that is still due counts as applied once it is on a branch. @param {Sheet} sheet */
const isOnBranch = ({ review, is_due, branches }) => review === "applied" && is_due && branches.length > 0;

/** Where a listed change is now. @param {string} path @param {Sheet} sheet */
function placeOf(path, sheet) {
  if (isOnBranch(sheet)) return badge(`put on ${branchOf(sheet.branches)}`, "good");
  return sheet.is_due || isOpen(sheet) ? badge("not applied") : appliedBadge(path, sheet);
}

/** While more is due, the diff has only that. @param {Sheet} sheet */
function appliedRows(sheet) {
  const { changes, more_changes } = sheet.applied;
  const rows = changes.map(({ path, kind }) => h("li", { className: "row" }, h("code", { className: "grow" }, oneLine(path)), badge(kind), appliedBadge(path, sheet)));
  return more_changes ? [...rows, h("li", {}, `and ${more_changes} more`)] : rows;
}

/** A discarded view lists only what was applied of it. @param {Sheet} sheet */
function status(sheet) {
  const { review, total, branches, applied, is_due } = sheet;
  const earlier = is_due && applied.changes.length + (applied.more_changes ?? 0);
  const already = earlier ? `, and ${earlier} applied already` : "";
  if (isOnBranch(sheet)) return [badge("on a branch", "good"), ` ${total} changed on ${branchOf(branches)}${already || ". The workspace's files are as they were."}`];
  if (review === "discarded" && total) return [badge("applied"), ` ${total} kept in the workspace. The rest of the view is gone.`];
  return [badge(review, review === "pending" ? "warn" : ""), ` ${total} changed${already}`];
}

/** @param {Sheet} sheet */
function appliedNames({ applied: { changes, more_changes } }) {
  const named = changes.slice(0, 20).map(({ path }) => oneLine(path));
  const more = changes.length - named.length + (more_changes ?? 0);
  return named.join(", ") + (more ? ` and ${more} more` : "");
}

/** @param {Sheet} sheet */
function remarks(sheet) {
  const { is_snapshot, has_commits, ignored_changes, ignored_paths, branches } = sheet;
  const earlier = (isOnBranch(sheet) ? branches.slice(0, -1) : branches).map((name) => branchOf([name]));
  return [
    earlier.length > 0 && `Its work at the time was put on ${earlier.join(" and on ")}. No undo or discard takes a branch away.`,
    is_snapshot && "This is a snapshot. A run is on the view, and may change it.",
    has_commits && "The run has made commits, which can hold more than this diff. An apply only fetches them under refs/cordon/.",
    ignored_changes && `${ignored_changes} files that git ignores are neither shown nor applied: ${ignored_paths?.map(oneLine).join(", ")}`,
  ].flatMap((remark) => remark || []);
}

/**
 * Every button is always there, and has one meaning.
 * @param {Sheet} sheet
 * @param {Reading} reading
 * @param {boolean} isSettled
 * @param {(action: string, more: object, done: string) => unknown} run
 */
function toolbar(sheet, { seen, chosen }, isSettled, run) {
  const unseen = sheet.total - seen.length;
  const notShown = unseen > 0 ? `${unseen} of the ${sheet.total} files have not been shown in full as they are now. ` : "";
  /** @param {boolean} merge */
  const applyChosen = (merge) => run("job apply", { merge, paths: chosen }, "Applied.");
  /** @param {boolean} merge */
  const applyAll = async (merge) => (!notShown || (await confirmed(`${notShown}Apply them too?`, "Apply unseen"))) && run("job apply", { merge }, "Applied.");
  const branch = async () => {
    const name = h("input", { required: true, ariaLabel: "Name of the branch", autocapitalize: "off" });
    if (await confirmed(`${notShown}Put all of the view's work on a new branch. The workspace's files stay as they are.`, "Make branch", name)) {
      run("job apply", { branch: name.value }, `The work is on the branch ${name.value}.`);
    }
  };
  const applied = appliedNames(sheet);
  const discard = async () => {
    const kept = applied && ` These are applied, and stay: ${applied}.`;
    if (await confirmed(`Discard every change that is not applied? They can't be brought back.${kept}`, "Discard")) run("job discard", {}, "Discarded.");
  };
  const undo = async () => (await confirmed(`Put these back as they were before the apply? ${applied}`, "Undo")) && run("job undo", {}, "Undone.");

  // With another version of the view, it is another button.
  /** @param {string} label @param {() => unknown} onclick @param {boolean} isOffered @param {string} [className] */
  const offer = (label, onclick, isOffered, className = "") => button(label, onclick, { className, value: sheet.fingerprint, disabled: !isSettled || !isOffered });
  const forChosen = isOpen(sheet) && chosen.length > 0;
  // While a file is ticked, nothing that acts on the others can be pressed.
  const forAll = isOpen(sheet) && !chosen.length;
  return h(
    "div",
    { className: "toolbar" },
    offer("Apply all", () => applyAll(false), forAll, "primary"),
    offer("Merge all", () => applyAll(true), forAll),
    offer(`Apply ${chosen.length} chosen`, () => applyChosen(false), forChosen, "primary"),
    offer(`Merge ${chosen.length} chosen`, () => applyChosen(true), forChosen),
    offer("Put on a branch", branch, forAll),
    offer("Discard all", discard, forAll, "bad"),
    // Without the view, what an undo removes could not be applied again.
    offer("Undo the apply", undo, applied !== "" && !chosen.length && sheet.review !== "discarded"),
  );
}

/** Leads to each file's card on this page. @param {FilePatch[]} files */
export function fileList(files) {
  /** @param {FilePatch} file */
  const entry = ({ path }) => {
    /** @param {Event} event */
    const onclick = (event) => {
      event.preventDefault();
      document.querySelector(`.card[data-key="${CSS.escape(path)}"]`)?.scrollIntoView();
    };
    return h("li", {}, h("a", { href: "", className: "line", onclick }, oneLine(path)));
  };
  return h("details", { hidden: files.length < 2 }, h("summary", {}, "Go to a file"), h("ul", { className: "list" }, files.map(entry)));
}

/** @param {FilePatch} file @param {HTMLElement} checkbox @param {HTMLElement | null} place */
export function fileCard({ path, kind, runs_on_host, conflict, patch, skipped_lines, more_lines }, checkbox, place) {
  const lines = patch ? patch.replace(/\n$/, "").split("\n") : [];
  const name = h("label", { className: "choice grow" }, checkbox, h("code", {}, oneLine(path)));
  const next = query.has("file") ? skipped_lines + lines.length : 0;
  const card = h(
    "div",
    { className: "card" },
    h("div", { className: "row pad" }, name, runs_on_host && badge("runs on the host", "bad"), conflict && badge("conflict", "warn"), badge(kind), place),
    h("pre", { className: "diff" }, diffLines(lines, !skipped_lines)),
    more_lines > 0 && h("div", { className: "pad" }, pageLink(`${more_lines} more lines`, { file: path, line: next })),
  );
  return keyed(path, card);
}

/** @param {Sheet} sheet */
export function pager({ total, page_size }) {
  if (query.has("file")) return h("p", {}, pageLink("All files", { file: null, line: null }));
  const offset = Number(query.get("offset"));
  const end = Math.min(offset + page_size, total);
  return h(
    "p",
    { className: "row" },
    offset > 0 && pageLink("Previous", { offset: Math.max(0, offset - page_size) }),
    total > page_size && `Files ${offset + 1} to ${end} of ${total}`,
    end < total && pageLink("Next", { offset: end }),
  );
}
