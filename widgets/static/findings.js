// What each analysis found, the most important first.

import { cards } from "./cards.js";
import { button, html, put, redraw } from "./dom.js";

function card(link, { number, severity, lead, evidence, advice, message, step, selected }) {
  const show = () => link.send("show", { number });
  return html(
    "div.finding",
    {
      role: "listitem",
      tabindex: 0,
      title: message,
      "data-severity": severity,
      "aria-current": String(selected),
      onclick: ({ currentTarget }) => hasSelectedText(currentTarget) || show(),
      onkeydown: (event) => event.key === "Enter" && show(),
    },
    html("span.muted.finding-step", {}, step),
    html("span.severity", {}, severity),
    html("b", {}, lead),
    evidence !== "" && html("div", {}, evidence),
    advice !== "" && html("div.advice", {}, advice),
  );
}

/** A drag that selects the advice, to copy it, is no click on the card. */
function hasSelectedText(element) {
  return !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
}

function analysisButton(link, { name, count, shown }) {
  const element = button(`${name} (${count})`, () => link.send("choose", { analysis: name }));
  element.setAttribute("aria-current", shown);
  return element;
}

/** @type {import("./link.js").Panel} */
export function findings(link) {
  const [summary, analyses] = [html("span.muted"), html("span.group.analyses")];
  const start = button("Diagnose", () => link.send("diagnose"), { icon: "play" });
  const stop = button("Stop diagnosing", () => link.send("stop"), { icon: "pause" });
  const list = cards(link, "Findings", (row) => card(link, row));
  return {
    element: html("div.fill", {}, html("div.controls", {}, start, stop, summary, analyses), list.element),
    update({ busy, rows, more, arrangement, ...data }) {
      [start.hidden, stop.hidden] = [busy, !busy];
      put(summary, data.summary);
      redraw(analyses, data.analyses, (all) => all.length > 1 && all.map((each) => analysisButton(link, each)));
      list.update({ rows, more, arrangement });
    },
  };
}
