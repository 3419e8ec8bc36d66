// A page of a tensor's values, which can be walked through and edited.

import { field, html, patch, put } from "./dom.js";

/** @param {import("./link.js").Link} link */
export function grid(link) {
  let data = null;
  let cursor = [];
  const moveTo = (index) => {
    cursor = index;
    highlight();
    link.sendLatest("move", { cursor });
  };
  const moveBy = ([axis, step], times) => {
    if (axis === null) return;
    moveTo(cursor.with(axis, Math.min(Math.max(cursor[axis] + step * times, 0), data.shape[axis] - 1)));
  };

  function highlight() {
    for (const cell of element.querySelectorAll("td")) {
      cell.setAttribute("aria-selected", cell.dataset.index === String(cursor));
    }
  }

  function edit(cell, { index, text, exact }) {
    if (!data.editable || cell.querySelector("input")) return;
    const { name } = data;
    const submit = (typed) => {
      element.focus({ preventScroll: true });
      if (typed !== exact) link.send("edit", { name, index, text: typed });
    };
    const input = field(`Value at [${index.join(", ")}]`, submit, { value: exact });
    input.addEventListener("blur", () => queueMicrotask(() => put(cell, text)));
    input.addEventListener("keydown", (event) => event.key === "Escape" && element.focus({ preventScroll: true }));
    put(cell, input);
    input.focus({ preventScroll: true });
    input.select();
  }

  function onkeydown(event) {
    if (event.target !== element) return;
    const { down, across, rows, cells } = data.page;
    const move = {
      ArrowUp: [down, -1],
      ArrowDown: [down, 1],
      ArrowLeft: [across, -1],
      ArrowRight: [across, 1],
      PageUp: [down, -rows.length],
      PageDown: [down, rows.length],
    }[event.key];
    const chosen = cells.flat().find(({ index }) => String(index) === String(cursor));
    if (move) moveBy(...move);
    else if (event.key === "Enter" && chosen) edit(element.querySelector("td[aria-selected=true]"), chosen);
    else return;
    event.preventDefault();
  }

  const valueCell = (value) =>
    html(
      "td",
      {
        "data-index": String(value.index),
        "data-boundary": value.boundary,
        "data-bad": /^(NaN|-?Inf)$/.test(value.text),
        title: `[${value.index.join(", ")}]  ${value.exact}${data.editable ? "\nDouble-click to edit" : ""}`,
        onclick: () => moveTo(value.index),
        ondblclick: (event) => edit(event.currentTarget, value),
      },
      value.text,
    );
  const element = html("table.grid", { role: "grid", "aria-label": "Values", tabindex: 0, onkeydown });
  return {
    element,
    update(newData) {
      data = newData;
      cursor = data.cursor;
      patch(element, [data.page, data.editable], ([{ rows, columns, cells }]) => [
        cells.flat().length > 1 &&
          html(
            "tr",
            {},
            ["", ...columns].map((label) => html("th", {}, label)),
          ),
        cells.map((row, i) => html("tr", {}, cells.flat().length > 1 && html("th", {}, rows[i]), row.map(valueCell))),
      ]);
      highlight();
    },
  };
}
