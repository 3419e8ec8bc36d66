// What an analysis found, the most important first.

import { button, html, put, redraw } from "./dom.js";

function card(link, { number, severity, message, step, selected }) {
  const show = () => link.send("show", { number });
  return html(
    "div.finding",
    {
      role: "listitem",
      tabindex: 0,
      title: "Go to it",
      "data-severity": severity,
      "aria-current": String(selected),
      onclick: show,
      onkeydown: (event) => event.key === "Enter" && show(),
    },
    html("span.severity", {}, severity),
    html("span.problem", {}, message),
    html("span.muted", {}, step),
  );
}

/** @type {import("./link.js").Panel} */
export function findings(link) {
  const summary = html("span.muted");
  const start = button("Diagnose", () => link.send("diagnose"), { icon: "play" });
  const stop = button("Stop diagnosing", () => link.send("stop"), { icon: "pause" });
  const cards = html("div.ports", { role: "list", "aria-label": "Findings" });
  const turn = (label, start) => start !== null && button(label, () => link.send("scroll", { start }));
  return {
    element: html("div.fill", {}, html("div.controls", {}, start, stop, summary), cards),
    update(data) {
      [start.hidden, stop.hidden] = [data.busy, !data.busy];
      put(summary, data.summary);
      redraw(cards, [data.rows, data.earlier, data.later], ([rows, earlier, later]) => [
        turn("Show earlier ones", earlier),
        rows.map((row) => card(link, row)),
        turn("Show more", later),
      ]);
    },
  };
}
