// Finding an op by its name, type or module, or a tensor by its name.

import { count, field, html, redraw, tail } from "./dom.js";

/** @type {import("./link.js").Panel} */
export function search(link) {
  const results = html("div.menu", { role: "listbox", "aria-label": "Ops found" });
  const pick = (text, index) => {
    link.send("select_found", { text, index });
    element.closest(".opstep").focus({ preventScroll: true });
  };
  const input = field("Find an op", (text) => pick(text, 0), {
    type: "search",
    placeholder: "Find an op…",
    oninput: () => link.sendLatest("find", { text: input.value }),
  });
  const onkeydown = (event) => {
    const stops = [input, ...results.querySelectorAll("button")];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!move) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + move]?.focus();
  };
  // Safari gives a button no focus, so a press on a result would close the list before the click.
  results.addEventListener("mousedown", (event) => event.preventDefault());
  const element = html("div.search", { onkeydown }, input, results);
  const option = (text, { type, name }, index) =>
    html("button.option", { role: "option", onclick: () => pick(text, index) }, html("b", {}, type), tail(name));
  return {
    element,
    update: (data) =>
      redraw(results, data, ({ text, found, total }) => [
        found.map((entry, index) => option(text, entry, index)),
        total > found.length && html("div.empty", {}, `and ${count(total - found.length)} more`),
        text !== "" && !total && html("div.empty", {}, "No op or tensor matches."),
      ]),
  };
}
