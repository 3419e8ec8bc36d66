// A list of cards that differ in height, with a button for more.

import { button, count, html, redraw } from "./dom.js";

/**
 * @param {import("./link.js").Link} link
 * @param {string} label
 * @param {(row: object, data: object) => Element} card
 */
export function cards(link, label, card) {
  const element = html("div.cards", { role: "list", "aria-label": label });
  let arrangement = null;
  return {
    element,
    /** @param {{rows: object[], more: number, arrangement: number}} data */
    update(data) {
      const top = arrangement === data.arrangement ? element.scrollTop : 0;
      const changed = redraw(element, data, ({ rows, more }) => [
        rows.map((row) => card(row, data)),
        more > 0 && button(`Show more (${count(more)} left)`, () => link.send("more")),
      ]);
      if (changed) element.scrollTop = top;
      arrangement = data.arrangement;
    },
  };
}
