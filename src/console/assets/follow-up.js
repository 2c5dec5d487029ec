// Sends the agent a prompt about the lines that are selected in its diff.

import { complain, send } from "./api.js";
import { button, confirmed, h } from "./dom.js";
import { alone } from "./steady.js";

/** @typedef {{job_id: string, agent: string}} Conversation */

/** What was typed last, for another try if it was refused. */
let draft = "";

/** The selected lines of each file, quoted beneath its name. */
function quotation() {
  const selection = getSelection();
  if (!selection || selection.isCollapsed) return "";
  /** A selection often ends at the very start of the next line. @param {Element} line */
  const isSelected = (line) => {
    const [part, all] = [new Range(), selection.getRangeAt(0)];
    part.selectNodeContents(line);
    if (line.contains(all.startContainer)) part.setStart(all.startContainer, all.startOffset);
    if (line.contains(all.endContainer)) part.setEnd(all.endContainer, all.endOffset);
    return all.intersectsNode(line) && String(part) !== "";
  };
  const quotes = [...document.querySelectorAll(".card:has(.diff)")].map((card) => {
    const lines = [...card.querySelectorAll(".diff > span")].filter(isSelected);
    const numbers = lines.flatMap((line) => line.getAttribute("data-number") ?? []);
    const place = numbers.length ? `, from line ${numbers[0]}` : "";
    const quoted = lines.map((line) => `> ${line.textContent}\n`).join("");
    return quoted && `In the diff of ${card.querySelector("code")?.textContent}${place}:\n${quoted}\n`;
  });
  return quotes.join("");
}

/** @param {Conversation} conversation */
async function followUp({ job_id, agent }) {
  const field = h("textarea", { required: true, rows: 10, ariaLabel: "Prompt", value: quotation() || draft });
  const answer = confirmed(`Tell ${agent} what to do next. It goes on with its conversation.`, "Send", field);
  field.setSelectionRange(field.value.length, field.value.length);
  if (!(await answer)) return;
  draft = field.value;
  await alone(() => send(`jobs/${job_id}/follow-up`, { prompt: draft })).then((next) => location.assign(`/console/jobs/${next.job_id}`), complain);
}

/** It stays in sight, so that it is at hand wherever the selection is. @param {Conversation | null | undefined} conversation */
export const followUpButton = (conversation) =>
  h(
    "div",
    { className: "afloat" },
    conversation && button(`Follow up with ${conversation.agent}`, () => followUp(conversation), { value: conversation.job_id, onmousedown: (event) => event.preventDefault() }),
  );
