// The ops that may run now, in order.

import { SIGNS, button, html, tail } from "./dom.js";
import { list, listRow } from "./list.js";

/** @type {import("./link.js").Panel} */
export function queue(link) {
  return list(link, {
    label: "Ready queue",
    columns: "16px minmax(70px, 24%) minmax(0, 1fr) auto",
    row: ({ name, label, type, state, remark, task, taskName }) =>
      listRow(
        { "data-state": state, title: "Click to run this op now" },
        () => link.send("run", { name, task }),
        html("span.state-sign", { "aria-label": state }, SIGNS[state]),
        html("b", {}, type),
        [taskName && html("span.chip", { title: "Its task" }, taskName), tail(label), html("span.muted", {}, remark)],
        button("Inspect", () => link.send("select_op", { name, task }), {
          title: "Look at this op without running it",
        }),
      ),
  });
}
