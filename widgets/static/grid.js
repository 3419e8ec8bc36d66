// A page of a tensor's values, which can be walked through and edited.

import { html, patch, put } from "./dom.js";

/**
 * @param {import("./link.js").Link} link
 * @param {{index: number[], moveTo: (index: number[]) => void}} cursor
 */
export function grid(link, cursor) {
  let data = null;
  const moveBy = ([axis, step], times) => {
    if (axis === null) return;
    const { index } = cursor;
    cursor.moveTo(index.with(axis, Math.min(Math.max(index[axis] + step * times, 0), data.shape[axis] - 1)));
  };

  function highlight() {
    for (const cell of element.querySelectorAll("td")) {
      cell.setAttribute("aria-selected", cell.dataset.index === String(cursor.index));
    }
  }

  /** As in a spreadsheet, only Escape drops what was typed. */
  function edit(cell, { index, text, exact }) {
    if (!data.editable || cell.querySelector("input")) return;
    const { name } = data;
    let finished = false;
    const finish = (keep) => {
      if (finished) return;
      finished = true;
      if (keep && input.value !== exact) link.send("edit", { name, index, text: input.value });
      queueMicrotask(() => put(cell, text));
    };
    const onkeydown = (event) => {
      if (!["Enter", "Tab", "Escape"].includes(event.key)) return;
      event.preventDefault();
      finish(event.key !== "Escape");
      element.focus({ preventScroll: true });
      if (event.key === "Tab") moveBy(data.page.across, event.shiftKey ? -1 : 1);
    };
    // A change of window also blurs the field, which then gets the focus back.
    const onblur = () => document.hasFocus() && finish(input.isConnected);
    const input = html("input.field", {
      "aria-label": `Value at [${index.join(", ")}]`,
      value: exact,
      onkeydown,
      onblur,
    });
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
    const chosen = cells.flat().find(({ index }) => String(index) === String(cursor.index));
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
        onclick: () => cursor.moveTo(value.index),
        ondblclick: (event) => edit(event.currentTarget, value),
      },
      value.text,
    );
  const element = html("table.grid", { role: "grid", "aria-label": "Values", tabindex: 0, onkeydown });
  return {
    element,
    highlight,
    update(newData) {
      data = newData;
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
