// Where the time and the memory of the steps so far went.

import { choice, html, put, redraw, tail } from "./dom.js";
import { list, listRow } from "./list.js";

const GROUPINGS = ["op", "type", "module"].map((by) => [by, `By ${by}`]);
const ORDERS = [
  ["seconds", "Slowest first"],
  ["bytes", "Largest first"],
];

/** @type {import("./link.js").Panel} */
export function profile(link) {
  const table = list(link, {
    label: "Profile",
    columns: "minmax(0, 1fr) 48px 68px 110px 64px",
    head: ["Name", "Steps", "Time", "Share of time", "Written"],
    row: ({ name, label, op, calls, time, share, bytes }) =>
      listRow(
        {},
        op ? () => link.send("select_op", { name }) : null,
        tail(label),
        calls,
        time,
        html("span.share", { style: `--os-share: ${100 * share}%` }, `${(100 * share).toFixed(1)}%`),
        bytes,
      ),
  });
  const [menus, total] = [html("span.group"), html("span.muted")];
  return {
    element: html("div.fill", {}, html("div.controls", {}, menus, total), table.element),
    update(data) {
      redraw(menus, [data.by, data.order], ([by, order]) => [
        choice("Grouping", GROUPINGS, by, (value) => link.send("arrange", { by: value, order })),
        choice("Order", ORDERS, order, (value) => link.send("arrange", { by, order: value })),
      ]);
      put(total, data.summary);
      table.update(data);
    },
  };
}
