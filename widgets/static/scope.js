// The variables of each scope, innermost first.

import { field, html, tail } from "./dom.js";
import { list, listRow } from "./list.js";

/** @type {import("./link.js").Panel} */
export function scope(link) {
  const variable = ({ name, depth, exit, type, place, bytes, range, written, selected, bad }) =>
    listRow(
      { "data-written": String(written), "aria-selected": String(selected) },
      () => link.send("select_variable", { name, depth, exit }),
      tail(name),
      html("span.mono", { title: type }, type),
      place,
      bytes,
      html("span.mono", { title: range, "data-bad": bad }, range),
    );
  const table = list(link, {
    label: "Scope",
    columns: "minmax(0, 5fr) minmax(0, 4fr) 44px 56px minmax(0, 4fr)",
    head: ["Variable", "Type", "Place", "Bytes", "Range"],
    row: (row) => (row.heading ? listRow({ "data-heading": true }, null, row.heading) : variable(row)),
  });
  const filter = () => link.sendLatest("filter", { text: input.value });
  const input = field("Filter the variables", filter, { type: "search", placeholder: "Filter…", oninput: filter });
  return {
    element: html("div.fill", {}, html("div.controls", {}, input), table.element),
    update(data) {
      if (!input.matches(":focus")) input.value = data.filter;
      table.update(data);
    },
  };
}
