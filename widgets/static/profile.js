// Where the time and the memory of the steps so far went.

import { choice, html, put, redraw, tail } from "./dom.js";
import { list, listRow } from "./list.js";

const GROUPINGS = ["op", "type", "module", "backend"].map((by) => [by, `By ${by}`]);
const ORDERS = [
  ["seconds", "Slowest first"],
  ["bytes", "Largest first"],
];

/** @type {import("./link.js").Panel} */
export function profile(link) {
  const table = list(link, {
    label: "Profile",
    columns: "minmax(0, 1fr) 44px 60px 84px 56px 84px",
    head: ["Name", "Steps", "Time", "Share of time", "Written", "Backend"],
    row: ({ name, label, action, calls, time, share, bytes, backends }) =>
      listRow(
        {},
        action && (() => link.send(action, { name })),
        [tail(label), action === "enter" && html("span.muted", {}, "›")],
        calls,
        time,
        html("span.share", { style: `--os-share: ${100 * share}%` }, `${(100 * share).toFixed(1)}%`),
        bytes,
        html("span", { title: backends }, backends),
      ),
  });
  const [menus, path, total] = [html("span.group"), html("span.group.path"), html("span.muted")];
  const crumb = (label, depth) => html("button.crumb", { onclick: () => link.send("leave", { depth }) }, label);
  return {
    element: html("div.fill", {}, html("div.controls", {}, menus, path, total), table.element),
    update(data) {
      redraw(menus, [data.by, data.order], ([by, order]) => [
        choice("Grouping", GROUPINGS, by, (value) => link.send("arrange", { by: value, order })),
        choice("Order", ORDERS, order, (value) => link.send("arrange", { by, order: value })),
      ]);
      redraw(path, data.module, (names) => names?.length > 0 && ["all modules", ...names].map(crumb));
      put(total, data.summary);
      table.update(data);
    },
  };
}
