// A panel's line to its view in Python: commands go out as messages, and what to draw comes back as traits.

import { html, put, set } from "./dom.js";

/**
 * @typedef {object} Link
 * @property {(action: string, args?: object) => Promise} send resolves when the answer has been drawn
 * @property {(action: string, args?: object) => Promise} sendLatest for a drag: while one command is unanswered, only
 *   the newest of those that follow is kept. It resolves when the last has been answered.
 * @property {AbortSignal} signal aborts when the widget leaves the page
 * @property {HTMLElement} root the element around all of the widget's panels
 * @typedef {(link: Link) => {element: Element, update: (data: object, stable: object) => void}} Panel
 */

/**
 * @param {object} model anywidget's
 * @param {import("./kernel.js").Kernel} kernel
 * @param {HTMLElement} root
 * @returns {(view: string, panel: Panel) => Element} a function that makes a panel and keeps it up to date
 */
export function connect(model, kernel, root) {
  return (view, panel) => {
    const send = (action, args = {}) => kernel.command({ view, action, args });
    const { element, update } = panel({ send, sendLatest: latestOnly(send), signal: kernel.signal, root });
    const failure = html("div.failure", { role: "alert" });
    const frame = html("div.panel", { "data-panel": view }, failure, element);
    const setBusy = busySwitch(frame);
    let due = false;
    const draw = () => {
      due = false;
      try {
        const data = JSON.parse(model.get(`_${view}`));
        setBusy(data.pending);
        put(failure, data.failure);
        if (!data.failure && !data.hidden && !data.pending) update(data, model.get(`_${view}_stable`));
      } catch (error) {
        put(failure, `This panel failed: ${error}`);
        throw error;
      }
    };
    const schedule = () => {
      if (!due) queueMicrotask(draw);
      due = true;
      kernel.updated();
    };
    kernel.listen(`change:_${view}`, schedule);
    kernel.listen(`change:_${view}_stable`, schedule);
    schedule();
    return frame;
  };
}

function latestOnly(send) {
  const [newest, sending] = [new Map(), new Map()];
  async function drain(action) {
    while (newest.has(action)) {
      const args = newest.get(action);
      newest.delete(action);
      await send(action, args);
    }
    sending.delete(action);
  }
  return (action, args) => {
    newest.set(action, args);
    if (!sending.has(action)) sending.set(action, drain(action));
    return sending.get(action);
  };
}

/** What a panel shows while it waits for its new contents fades, unless the wait is too short to see. */
function busySwitch(frame) {
  let timer = null;
  return (busy) => {
    set(frame, "aria-busy", busy ? "true" : null);
    if (busy) return void (timer ??= setTimeout(set, 150, frame, "data-stale", ""));
    clearTimeout(timer);
    timer = null;
    set(frame, "data-stale", null);
  };
}
