// Ways to share space: split panes and tabs.

import { drag, html } from "./dom.js";

/**
 * Two panes with a bar between them that can be dragged.
 * @param {"row" | "column"} direction
 * @param {Element} first
 * @param {Element} second
 * @param {Record<string, number>} shares the first pane's share of the space, for each use. A drag changes one.
 * @returns {{element: Element, use: (name: string) => void}}
 */
export function split(direction, first, second, shares) {
  let [using] = Object.keys(shares);
  const across = direction === "row";
  const resize = (wanted) => {
    const share = (shares[using] = Math.min(Math.max(wanted, 0.15), 0.9));
    first.style.flex = `${share} 1 0`;
    second.style.flex = `${1 - share} 1 0`;
    bar.setAttribute("aria-valuenow", Math.round(100 * share));
  };
  const follow = ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    resize(across ? (clientX - box.left) / box.width : (clientY - box.top) / box.height);
  };
  const bar = html("div.bar", {
    role: "separator",
    tabindex: 0,
    "aria-label": "Resize the panes",
    "aria-orientation": across ? "vertical" : "horizontal",
    onpointerdown(event) {
      event.preventDefault();
      drag(event, follow);
    },
    onkeydown(event) {
      const change = { ArrowLeft: -0.03, ArrowUp: -0.03, ArrowRight: 0.03, ArrowDown: 0.03 }[event.key];
      if (!change) return;
      event.preventDefault();
      resize(shares[using] + change);
    },
  });
  const element = html("div.split", { "data-direction": direction }, first, bar, second);
  const use = (name) => {
    if (name === using) return;
    using = name;
    resize(shares[using]);
  };
  resize(shares[using]);
  return { element, use };
}

/**
 * @param {{view: string, label: string, element: HTMLElement}[]} pages
 * @param {(view: string) => void} onOpen
 * @returns {import("./link.js").Panel}
 */
export function tabs(pages, onOpen) {
  return (link) => {
    const buttons = pages.map(({ view, label }) =>
      html("button.tab", { type: "button", role: "tab", onclick: () => link.send("open", { view }) }, label),
    );
    const strip = html("div.tab-strip", { role: "tablist" }, buttons);
    const bodies = pages.map(({ label, element }) =>
      html("div.fill", { role: "tabpanel", "aria-label": label }, element),
    );
    return {
      element: html("div.fill", {}, strip, bodies),
      update({ open, absent }) {
        onOpen(open);
        pages.forEach(({ view }, i) => {
          buttons[i].setAttribute("aria-selected", view === open);
          buttons[i].hidden = absent.includes(view);
          bodies[i].hidden = view !== open;
        });
      },
    };
  };
}
