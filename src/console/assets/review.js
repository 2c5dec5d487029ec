// A view's changes, and what can be done with them.

import { act, events, live } from "./api.js";
import { badge, button, confirmed, empty, h, oneLine, pageLink, query } from "./dom.js";

/**
 * @typedef {{path: string, kind: string, runs_on_host: boolean, conflict?: boolean, patch: string, skipped_lines: number, more_lines: number}} FilePatch
 * @typedef {{
 *   review: string, fingerprint: string, is_snapshot: boolean, has_commits: boolean, can_undo: boolean,
 *   total: number, page_size: number, files: FilePatch[], ignored_changes?: number, ignored_paths?: string[],
 * }} Sheet
 * @typedef {{fingerprint: string, paths: string[]}} Reading
 */

/** @param {string} job_id */
export function reviewPage(job_id) {
  // What the operator has begun to read, and has chosen. It lasts from one page of files to the next.
  /** @returns {Reading | null} */
  const reading = () => JSON.parse(sessionStorage.getItem(job_id) ?? "null");
  /** @param {Reading | null} next */
  const setReading = (next) => {
    sessionStorage.setItem(job_id, JSON.stringify(next));
    events.dispatchEvent(new Event("acted"));
  };
  /** @type {Sheet | undefined} */
  let shown;

  /** @param {Sheet} latest */
  const draw = (latest) => {
    // Nothing can be applied while a run is on the view, so until then the page just follows it.
    if (!reading() && !latest.is_snapshot) sessionStorage.setItem(job_id, JSON.stringify({ fingerprint: latest.fingerprint, paths: [] }));
    const isStale = (reading()?.fingerprint ?? latest.fingerprint) !== latest.fingerprint;
    const sheet = (shown = isStale ? (shown ?? latest) : latest);

    /** @param {string} action @param {object} more @param {string} done */
    const run = async (action, more, done) => (await act({ action, job_id, ...more }, done)) && setReading(null);
    /** @param {string} path @param {boolean} isChosen */
    const choose = (path, isChosen) => {
      const others = reading()?.paths.filter((other) => other !== path) ?? [];
      setReading({ fingerprint: reading()?.fingerprint ?? sheet.fingerprint, paths: isChosen ? [...others, path] : others });
    };
    const canChoose = isOpen(sheet) && !sheet.is_snapshot && !isStale;
    const isChosen = (/** @type {string} */ path) => reading()?.paths.includes(path) ?? false;
    const stale = h("p", { className: "warning row", role: "alert" }, "The view has changed since you began to read it, so nothing can be applied.", button("Read it again", () => setReading(null)));
    return [
      h("p", { className: "row" }, badge(sheet.review, sheet.review === "pending" ? "warn" : ""), `${sheet.total} changed`, h("a", { href: `/console/jobs/${job_id}` }, "Job and output")),
      isStale ? stale : sheet.is_snapshot ? warning("This is a snapshot. A run is on the view, and may change it.") : actions(sheet, reading, run),
      h("div", {}, remarks(sheet).map(warning)),
      h("div", {}, sheet.files.map((file) => fileCard(file, canChoose && chooser(file.path, isChosen(file.path), choose), reading()?.fingerprint))),
      !sheet.files.length && empty(sheet.review === "discarded" ? "The view is gone." : "There is no changed file here."),
      pager(sheet),
    ];
  };
  return [live(`jobs/${job_id}/review?${query}`, draw)];
}

/** @param {string} text */
const warning = (text) => h("p", { className: "warning" }, text);

/** @param {Sheet} sheet */
const isOpen = ({ review }) => review === "pending" || review === "undone";

/** @param {Sheet} sheet */
function remarks({ has_commits, ignored_changes, ignored_paths }) {
  const commits = "The run has made commits, which can hold more than this diff. An apply only fetches them under refs/cordon/.";
  const ignored = `${ignored_changes} files that git ignores are neither shown nor applied: ${ignored_paths?.map(oneLine).join(", ")}`;
  return [...(has_commits ? [commits] : []), ...(ignored_changes ? [ignored] : [])];
}

/**
 * @param {Sheet} sheet
 * @param {() => Reading | null} reading
 * @param {(action: string, more: object, done: string) => unknown} run
 */
function actions(sheet, reading, run) {
  const shown = sheet.fingerprint;
  const count = reading()?.paths.length;
  /** @param {boolean} merge */
  const apply = (merge) => {
    const paths = reading()?.paths;
    run("job apply", { shown, merge, paths: paths?.length ? paths : null }, "Applied.");
  };
  const branch = async () => {
    const name = h("input", { required: true, ariaLabel: "Name of the branch", autocapitalize: "off" });
    if (await confirmed("Put all of the view's work on a new branch. The workspace's files stay as they are.", "Make branch", name)) {
      run("job apply", { shown, branch: name.value }, `The work is on the branch ${name.value}.`);
    }
  };
  const discard = async () => (await confirmed("Discard the changes that are not applied? They can't be brought back.", "Discard")) && run("job discard", { shown }, "Discarded.");
  const undo = async () => (await confirmed("Put the workspace's files back as they were before the apply?", "Undo")) && run("job undo", {}, "Undone.");
  const open = [
    button(count ? `Apply ${count} chosen` : "Apply all", () => apply(false), "primary"),
    button(count ? `Merge ${count} chosen` : "Merge all", () => apply(true)),
    button("Put on a branch", branch),
    button("Discard", discard, "bad"),
  ];
  return h("p", { className: "row" }, isOpen(sheet) && open, sheet.can_undo && button("Undo", undo));
}

/** @param {string} path @param {boolean} checked @param {(path: string, isChosen: boolean) => void} choose */
function chooser(path, checked, choose) {
  /** @param {MouseEvent} event */
  const onclick = ({ target }) => choose(path, target instanceof HTMLInputElement && target.checked);
  return h("input", { type: "checkbox", value: path, checked, onclick });
}

/**
 * @param {FilePatch} file
 * @param {HTMLElement | false} checkbox
 * @param {string | undefined} reading A new one starts with no file chosen.
 */
function fileCard({ path, kind, runs_on_host, conflict, patch, skipped_lines, more_lines }, checkbox, reading) {
  const lines = patch ? patch.replace(/\n$/, "").split("\n") : [];
  const firstHunk = skipped_lines ? 0 : lines.findIndex((line) => line.startsWith("@@"));
  /** @param {string} line @param {number} index */
  const draw = (line, index) => {
    const isHeader = firstHunk < 0 || index < firstHunk;
    if (isHeader && /^(diff --git|index|---|\+\+\+|(new|deleted) file mode 100644)/.test(line)) return null;
    const className = isHeader ? "hunk" : ({ "+": "added", "-": "removed", "@": "hunk" }[line.charAt(0)] ?? "");
    return h("span", { className }, line.replace(/\r$/, "␍"));
  };
  const name = h("label", { className: "choice grow" }, checkbox, h("code", {}, oneLine(path)));
  const next = query.has("file") ? skipped_lines + lines.length : 0;
  const card = h(
    "div",
    { className: "card" },
    h("div", { className: "row pad" }, name, runs_on_host && badge("runs on the host", "bad"), conflict && badge("conflict", "warn"), badge(kind)),
    h("pre", { className: "diff" }, lines.map(draw)),
    more_lines > 0 && h("div", { className: "pad" }, pageLink(`${more_lines} more lines`, { file: path, line: next })),
  );
  card.dataset.reading = reading;
  return card;
}

/** @param {Sheet} sheet */
function pager({ total, page_size }) {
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
