// The tasks and what each is doing, then the channels and what each holds.

import { SIGNS, count, html, put, tail } from "./dom.js";
import { list, listRow } from "./list.js";

function taskRow(link, { task, number, state, doing, op }) {
  return listRow(
    { "data-state": state, "data-written": String(state !== "done") },
    op !== null && (() => link.send("select_op", { name: op, task: number })),
    html("span.state-sign", { "aria-label": state }, SIGNS[state] || "…"),
    html("b", {}, tail(task)),
    html("span", { title: doing }, doing),
    op !== null && html("span.muted", {}, tail(op)),
  );
}

function channelRow({ channel, type, fill, held, more, free, closed, waiters }) {
  return listRow(
    { "data-channel": true },
    null,
    html("span.muted", { "aria-label": "channel" }, "⇄"),
    tail(channel),
    [
      closed && html("span.chip", {}, "closed"),
      html("span.buffer-fill", {}, fill),
      html(
        "span.buffer",
        {},
        held.map((text) => html("span.slot.mono", { title: text, "data-held": true }, text)),
        Array.from({ length: free }, () => html("span.slot")),
      ),
      more > 0 && html("span.buffer-fill", {}, `+${count(more)} more`),
    ],
    waiters ? html("span", { title: waiters }, waiters) : html("span.mono.muted", { title: type }, type),
  );
}

/** @type {import("./link.js").Panel} */
export function channels(link) {
  const alarm = html("div.deadlock", { role: "alert" });
  const table = list(link, {
    label: "Tasks and channels",
    columns: "16px minmax(0, 2fr) minmax(0, 5fr) minmax(0, 4fr)",
    row: (row) => (row.task === undefined ? channelRow(row) : taskRow(link, row)),
  });
  return {
    element: html("div.fill", {}, alarm, table.element),
    update(data) {
      alarm.hidden = !data.deadlock;
      if (alarm.textContent !== data.deadlock) put(alarm, data.deadlock);
      table.update(data);
    },
  };
}
