// A panel's line to its view in Python: commands go out as messages, and what to draw comes back as traits.

import { html, put, set } from "./dom.js";

/**
 * @typedef {object} Link
 * @property {(action: string, args?: object) => void} send
 * @property {(action: string, args?: object) => void} sendLatest for a drag: while one command is unanswered, only
 *   the newest of those that follow is kept
 * @property {AbortSignal} signal aborts when the widget leaves the page
 * @property {HTMLElement} root the element around all of the widget's panels
 * @typedef {(link: Link) => {element: Element, update: (data: object, stable: object) => void}} Panel
 */

/**
 * @param {object} model anywidget's
 * @param {HTMLElement} root
 * @param {AbortSignal} signal
 * @returns {(view: string, panel: Panel) => Element} a function that makes a panel and keeps it up to date
 */
export function connect(model, root, signal) {
  const listen = (event, listener) => {
    model.on(event, listener);
    signal.addEventListener("abort", () => model.off(event, listener));
  };
  const unanswered = new Map();
  listen("msg:custom", (message) => {
    if (message.roll_call) model.send({ shown: true });
    unanswered.get(message.answered)?.();
  });

  return (view, panel) => {
    const send = (action, args = {}, ticket = null) => model.send({ view, action, args, ticket });
    const waiting = new Map();
    const sendLatest = (action, args) => {
      if (waiting.has(action)) return void waiting.set(action, args);
      const ticket = Math.random();
      waiting.set(action, null);
      unanswered.set(ticket, () => {
        const next = waiting.get(action);
        unanswered.delete(ticket);
        waiting.delete(action);
        if (next) sendLatest(action, next);
      });
      send(action, args, ticket);
    };
    const { element, update } = panel({ send, sendLatest, signal, root });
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
    };
    listen(`change:_${view}`, schedule);
    listen(`change:_${view}_stable`, schedule);
    schedule();
    return frame;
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
