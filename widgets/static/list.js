// A table of any length, of which only the rows in view are sent and drawn.

import { html, onResize, patchRows, put, set } from "./dom.js";

const ROW_HEIGHT = 24;
const SPARE = 4;

/**
 * @param {import("./link.js").Link} link
 * @param {{label: string, columns: string, head?: (string | Element)[], row: (data: object) => Element}} options
 *   `columns` is a CSS grid template
 */
export function list(link, { label, columns, head, row }) {
  const rows = html("div.rows", { role: "rowgroup" });
  const sheet = html("div.sheet", {}, rows);
  const empty = html("div.empty");
  const headings = head?.map((text) => html("span", { role: "columnheader" }, text));
  const element = html(
    "div.list",
    { role: "table", "aria-label": label, onscroll },
    head && html("div.row.head", { role: "row" }, headings),
    sheet,
    empty,
  );
  element.style.setProperty("--os-columns", columns);
  let held = null;
  let scrolled = false;

  function onscroll() {
    scrolled = element.scrollTop > 0;
    ask();
  }

  function ask() {
    if (!held || !element.clientHeight) return;
    const first = Math.floor(element.scrollTop / ROW_HEIGHT);
    const visible = Math.ceil(element.clientHeight / ROW_HEIGHT) + 1;
    if (first >= held.start && Math.min(first + visible, held.total) <= held.start + held.rows.length) return;
    link.sendLatest("scroll", { start: Math.max(first - SPARE, 0), count: visible + 2 * SPARE });
  }
  onResize(element, link.signal, ask);

  /** @param {{total: number, start: number, rows: object[], empty: string, arrangement: number}} data */
  function update(data) {
    const moved = held && (held.total !== data.total || held.start !== data.start);
    const restarted = held && held.arrangement !== data.arrangement;
    held = data;
    set(element, "aria-rowcount", data.total);
    sheet.style.height = `${data.total * ROW_HEIGHT}px`;
    rows.style.top = `${data.start * ROW_HEIGHT}px`;
    put(empty, !data.total && data.empty);
    patchRows(rows, data.rows, row);
    // Sorting or filtering starts the list again, and the rows that came need not be those in view.
    if (restarted) element.scrollTop = 0;
    else if (moved && (data.start || scrolled)) ask();
  }
  return { element, update };
}

/**
 * A row of a list.
 * @param {object} attributes
 * @param {(() => void) | null} action what a click or Enter does
 * @param {...import("./dom.js").Child} cells
 */
export function listRow(attributes, action, ...cells) {
  const onkeydown = (event) => event.key === "Enter" && event.target === event.currentTarget && action();
  const active = action ? { tabindex: 0, onclick: action, onkeydown } : {};
  const wrapped = cells.map((cell) => html("span.cell", { role: "cell" }, cell));
  return html("div.row", { role: "row", ...active, ...attributes }, wrapped);
}
