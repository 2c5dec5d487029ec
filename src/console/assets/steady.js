// Changes the page, and lets clicks through, so that a click does what the operator aimed it at.
//
// A job decides when rows come and go. So the control under the pointer keeps its place and its meaning, and a button
// that has just come or moved takes no click: the pointer may have been on its way to another.

const CONTROLS = "a, button, label, summary";
/** Longer than it takes to see a change and hold a click back. */
const ARMING_MS = 700;

const page = /** @type {HTMLElement} */ (document.querySelector("main"));
/** @type {WeakMap<Element, number>} */
const armingTimers = new WeakMap();
/** A finger leaves `:hover` behind, and so does a mouse that has been put down for the keyboard. */
let isPointing = true;
/** How far the page is pushed down, to keep a control under the pointer. */
let push = 0;

const buttons = () => [...document.querySelectorAll("button")];

/** Makes buttons deaf to the pointer for a moment. @param {Element[]} [which] */
export function disarm(which = buttons()) {
  for (const button of which) {
    button.ariaDisabled = "true";
    clearTimeout(armingTimers.get(button));
    armingTimers.set(button, setTimeout(() => (button.ariaDisabled = null), ARMING_MS));
  }
}

export const isBusy = () => page.ariaBusy === "true";

/** Lets no other action begin until `work` has ended. @template T @param {() => Promise<T>} work */
export async function alone(work) {
  page.ariaBusy = "true";
  try {
    return await work();
  } finally {
    page.ariaBusy = null;
    disarm();
  }
}

/**
 * Makes `old` like `fresh`, and keeps what it can, so that focus, selection and scrolling stay.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
export function update(old, fresh) {
  const held = isPointing ? page.querySelector(`:is(${CONTROLS}):hover`) : null;
  const top = () => held?.getBoundingClientRect().top ?? 0;
  const heldAt = top();
  const places = new Map(buttons().map((button) => [button, placeOf(button)]));
  merge(old, fresh, held);
  push = held?.isConnected ? push + heldAt - top() : 0;
  page.style.translate = push ? `0 ${push}px` : "";
  disarm(buttons().filter((button) => places.get(button) !== placeOf(button)));
}

/** @param {Element} element */
function placeOf(element) {
  const { left, top } = element.getBoundingClientRect();
  return `${Math.round(left)} ${Math.round(top)}`;
}

/** @param {ChildNode} old @param {ChildNode} fresh @param {Element | null} held The control under the pointer. */
function merge(old, fresh, held) {
  // Output grows at its end. To replace its text would drop a selection in it.
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) return old.appendData(fresh.data.slice(old.length));
  if (!shell(old).isEqualNode(shell(fresh))) return old.contains(held) ? retire(old) : old.replaceWith(fresh);
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
  if (old instanceof HTMLInputElement && fresh instanceof HTMLInputElement) old.checked = fresh.checked;

  const earlier = byKey(old);
  const later = byKey(fresh);
  const gone = new Set([...earlier].filter(([key]) => !later.has(key)).map(([, child]) => child));
  gone.forEach((child) => (child.contains(held) ? retire(child) : child.remove()));
  let next = old.firstChild;
  for (const [key, child] of later) {
    if (next && gone.has(next)) next = next.nextSibling;
    const kept = earlier.get(key);
    if (kept && kept === next) next = kept.nextSibling;
    else old.insertBefore(kept ?? child, next);
    if (kept) merge(kept, child, held);
  }
}

/** A node without its children, and without what has happened to it in the page. @param {Node} node */
function shell(node) {
  const copy = node.cloneNode();
  if (copy instanceof Element) ["aria-disabled", "open"].forEach((name) => copy.removeAttribute(name));
  return copy;
}

/** A row is known by its key, and any other child by its position. @param {Node} parent */
const byKey = (parent) => new Map([...parent.childNodes].map((child, index) => [(child instanceof HTMLElement && child.dataset.key) || index, child]));

/** It stays until the pointer has left it, and does nothing. @param {Node} node */
function retire(node) {
  if (!(node instanceof Element)) return;
  for (const control of [node, ...node.querySelectorAll("*")]) {
    if ("disabled" in control) control.disabled = true;
  }
}

/** @param {MouseEvent} event */
function isStray({ target, detail: clicks }) {
  const control = target instanceof Element && target.closest(CONTROLS);
  if (!control) return false;
  // A key makes a click with a count of 0. It goes to the focus, which never passes to another control by itself.
  return clicks > 1 || (clicks === 1 && control.ariaDisabled === "true") || (isBusy() && control.matches("button, label"));
}

/** @param {Event} event */
function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", (event) => isStray(event) && swallow(event), { capture: true });
addEventListener("keydown", (event) => {
  if (event.key === "Tab") isPointing = false;
  if (event.key === "Enter" && event.repeat) swallow(event);
});
for (const type of /** @type {const} */ (["pointermove", "pointerdown"])) {
  addEventListener(type, ({ pointerType }) => (isPointing = pointerType !== "touch"));
}
