// Breakpoints and watches: a list of them, and a form for another.

import { button, choice, field, html, put } from "./dom.js";
import { list, listRow } from "./list.js";

/** @type {import("./link.js").Panel} */
export function stops(link) {
  const table = list(link, {
    label: "Breakpoints and watches",
    columns: "20px 44px minmax(0, 1fr) 26px",
    row: ({ key, kind, text, enabled }) =>
      listRow(
        { "data-written": String(enabled) },
        null,
        html("input", {
          type: "checkbox",
          checked: enabled,
          "aria-label": `Enable ${text}`,
          onchange: (event) => link.send("enable", { key, enabled: event.target.checked }),
        }),
        html("span.chip", {}, kind),
        html("span", { title: text }, text),
        button(`Remove ${text}`, () => link.send("remove", { key }), { icon: "close", bare: true }),
      ),
  });

  const form = html("div.controls");
  /** @param {{kind: string, label: string, hint: string, option: string}[]} kinds */
  function buildForm(kinds, chosen) {
    const { kind, hint, option } = kinds.find((each) => each.kind === chosen) ?? kinds[0];
    const add = () => link.send("add", { kind, pattern: pattern.value, option: extra.value });
    const pattern = field("Pattern", add, { placeholder: hint, title: hint });
    const extra = field(option, add, { placeholder: option, title: option, class: "os-field os-short" });
    const options = kinds.map((each) => [each.kind, each.label]);
    const change = (value) => {
      buildForm(kinds, value);
      form.firstChild.focus();
    };
    put(form, choice("Kind of stop", options, kind, change), pattern, option !== "" && extra, button("Add", add));
  }
  return {
    element: html("div.fill", {}, form, table.element),
    update(data, { kinds }) {
      if (!form.firstChild) buildForm(kinds);
      table.update(data);
    },
  };
}
