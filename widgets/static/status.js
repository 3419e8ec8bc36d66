// Why the run stopped, why a click was refused, and notes about the model and its feed.

import { button, html, put, redraw, set } from "./dom.js";

/** @type {import("./link.js").Panel} */
export function status(link) {
  const refusal = html("div.refusal", { role: "alert" });
  const line = html("div.status-line", { role: "status" });
  const notes = html("div.notes");
  const dismiss = (label, action) => button(label, () => link.send(action), { icon: "close", bare: true });
  return {
    element: html("div.status", {}, refusal, notes, line),
    update(data) {
      set(line, "data-reason", data.reason);
      put(line, data.message || null);
      redraw(refusal, data.refusal, (text) => text !== "" && [html("span", {}, text), dismiss("Dismiss", "dismiss")]);
      redraw(notes, data.notes, (items) =>
        items.length ? [html("span", {}, items.join("\n")), dismiss("Hide the notes", "hide_notes")] : null,
      );
    },
  };
}
