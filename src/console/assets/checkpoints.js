// A workspace's checkpoints as a time line, and the changes that an undo or a restore takes back.

import { act, live } from "./api.js";
import { badge, button, confirmed, empty, faint, h, keyed, list, oneLine, pageLink, query, when } from "./dom.js";
import { followUpButton } from "./follow-up.js";
import { fileCard, fileList, pager, warning, work } from "./review.js";

/**
 * @typedef {{id: string, time: string, job_id: string | null, step: number, before: string, workspace: string}} Checkpoint
 * @typedef {import("./review.js").Sheet & {notes: string[], checkpoint?: Checkpoint}} Sheet
 */

/** @param {Checkpoint} checkpoint */
function row({ id, time, job_id, step, before, workspace }) {
  const link = h("a", { className: "line", href: `/console/checkpoints/${id}` }, h("code", {}, oneLine(before) || id));
  const facts = [`${id} · ${when(time)} · `, pageLink(oneLine(workspace), { workspace, older: null })];
  const job = job_id && [" · ", h("a", { href: `/console/jobs/${job_id}` }, job_id)];
  return keyed(id, h("li", { className: "row" }, h("div", { className: "grow" }, link, faint(facts, job)), badge(step ? `at request ${step}` : "before")));
}

export const timeLinePage = () => [
  live(`checkpoints?${query}`, (/** @type {{checkpoints: Checkpoint[], truncated: boolean}} */ { checkpoints, truncated }) => [
    h("p", { className: "row" }, query.has("workspace") && [h("b", { className: "grow" }, oneLine(query.get("workspace") ?? "")), pageLink("All workspaces", { workspace: null, older: null })]),
    checkpoints.length ? list(checkpoints.map(row)) : empty("There is none yet. One is kept from before each call that changes a workspace."),
    h("p", { className: "row" }, query.has("older") && pageLink("Newest", { older: null }), truncated && pageLink("Older", { older: checkpoints.at(-1)?.id ?? null })),
  ]),
];

/** @param {string} job_id */
export const changesPage = (job_id) =>
  takeBackPage(`jobs/${job_id}/changes`, "Undo", { action: "job undo", job_id }, () => h("a", { href: `/console/jobs/${job_id}` }, "Job and output"));

/** @param {string} id */
export const checkpointPage = (id) =>
  takeBackPage(`checkpoints/${id}`, "Restore", { action: "checkpoint restore", id }, ({ checkpoint }) =>
    h("a", { href: `/console/checkpoints?${new URLSearchParams({ workspace: checkpoint?.workspace ?? "" })}` }, oneLine(checkpoint?.workspace ?? "")),
  );

/**
 * @param {string} path
 * @param {string} verb
 * @param {{action: string} & Record<string, unknown>} action
 * @param {(sheet: Sheet) => HTMLElement} origin
 */
function takeBackPage(path, verb, action, origin) {
  /** @type {Set<string>} */
  const chosen = new Set();
  /** @param {Sheet} sheet @param {() => void} redraw */
  const draw = (sheet, redraw) => {
    /** @param {string} file */
    const checkbox = (file) => {
      const onclick = () => {
        if (!chosen.delete(file)) chosen.add(file);
        redraw();
      };
      return h("input", { type: "checkbox", checked: chosen.has(file), onclick, disabled: sheet.is_snapshot });
    };
    const run = async () => {
      const paths = [...chosen];
      const what = paths.length ? `the changes to ${paths.map(oneLine).join(", ")}` : "all these changes, and those to git's branches and index";
      const isSure = await confirmed(`Take back ${what}? A checkpoint is taken first.`, verb);
      if (isSure && (await act({ ...action, shown: sheet.fingerprint, paths }, "Taken back."))) chosen.clear();
    };
    /** @param {string} label @param {boolean} isOffered */
    const offer = (label, isOffered) => button(label, run, { className: "bad", value: sheet.fingerprint, disabled: sheet.is_snapshot || !isOffered });
    const ignored = sheet.ignored_changes && `${sheet.ignored_changes} files that git ignores have changed too: ${sheet.ignored_paths?.map(oneLine).join(", ")}`;
    return [
      h("p", { className: "row" }, h("span", { className: "grow" }, `${sheet.total} changed`), origin(sheet)),
      !sheet.checkpoint && work(sheet),
      h("div", { className: "toolbar" }, offer(`${verb} all`, !chosen.size && sheet.review !== "clean"), offer(`${verb} ${chosen.size} chosen`, chosen.size > 0)),
      h("div", {}, [...sheet.notes, ignored].flatMap((note) => note || []).map(warning)),
      fileList(sheet.files),
      h("div", {}, sheet.files.map((file) => fileCard(file, checkbox(file.path), null))),
      h("div", {}, !sheet.files.length && empty("There is no changed file here.")),
      pager(sheet),
      followUpButton(sheet.conversation),
    ];
  };
  return [live(`${path}?${query}`, draw)];
}
