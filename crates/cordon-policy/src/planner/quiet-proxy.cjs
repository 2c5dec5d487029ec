// Some versions of Node warn that their support for a proxy is experimental. Only cordon has asked
// for it. The option --disable-warning would keep older versions from starting.
"use strict";

/** @type {import("node:events").EventEmitter} */
const events = process;
const emit = events.emit;
events.emit = function (/** @type {string | symbol} */ event, /** @type {any[]} */ ...details) {
  if (event === "warning" && details[0] && details[0].code === "UNDICI-EHPA") return false;
  if (event === "worker" && details[0].stderr) quieten(details[0].stderr);
  return emit.call(this, event, ...details);
};

/**
 * A worker warns before it has loaded this file, so the warning is taken out of its output.
 * @param {import("node:stream").Readable} errors
 */
function quieten(errors) {
  const push = errors.push;
  errors.push = function (chunk, encoding) {
    return push.call(this, String(chunk).includes("[UNDICI-EHPA]") ? "" : chunk, encoding);
  };
}
