// The calls of a stateful model: a strip of their tokens, and the plot of a variable across them.

import { button, count, html, numberField, onResize, put, redraw, set, tail } from "./dom.js";
import { linePlot } from "./plots.js";

/** So few tokens are all in sight, and need no bar. */
const FEW_CALLS = 12;

/** Which of `total` equal parts of an element a pointer is over. */
function partAt({ currentTarget, clientX }, total) {
  const { left, width } = currentTarget.getBoundingClientRect();
  return Math.min(Math.max(Math.floor(((clientX - left) / width) * total), 0), total - 1);
}

/** @param {import("./link.js").Link} link */
export function callsStrip(link) {
  const go = (call) => link.sendLatest("seek_call", { call });
  let stretches = [];
  const pointed = (event) => stretches[partAt(event, stretches.length)].call;
  const tokens = html("div.tokens", { role: "group", "aria-label": "Calls" });
  const colours = html("div.call-colours");
  const here = html("div.call-here");
  const bar = html(
    "div.call-bar",
    {
      onclick: (event) => go(pointed(event)),
      onpointermove: (event) => set(bar, "title", `Call ${count(pointed(event))}`),
    },
    colours,
    here,
  );
  const number = numberField("Call", go);
  const total = html("span");
  const counter = html("label.call-counter", {}, "call", number.element, total);
  const element = html("div.calls", { hidden: true }, html("div.call-lines", {}, tokens, bar), counter);

  const token = ({ call, label, isText, level, title }) =>
    html(
      isText ? "button.token" : "button.token.numbered",
      { type: "button", title, tabindex: -1, "data-call": call, "data-level": level, onclick: () => go(call) },
      label,
    );

  function point(call) {
    const chosen = tokens.querySelector(`[data-call="${call}"]`);
    if (!chosen || chosen.hasAttribute("aria-current")) return;
    tokens.querySelector("[aria-current]")?.removeAttribute("aria-current");
    chosen.setAttribute("aria-current", "true");
    bringIntoSight();
  }

  function bringIntoSight() {
    const chosen = tokens.querySelector("[aria-current]");
    const left = chosen ? chosen.offsetLeft - tokens.scrollLeft : 0;
    if (chosen && (left < 0 || left + chosen.offsetWidth > tokens.clientWidth))
      tokens.scrollLeft = chosen.offsetLeft - tokens.clientWidth / 2;
  }
  onResize(tokens, link.signal, bringIntoSight);

  return {
    element,
    update(call, strip) {
      element.hidden = !strip?.tokens;
      if (element.hidden) return;
      const { first, last } = strip;
      stretches = strip.stretches;
      bar.hidden = stretches.length <= FEW_CALLS;
      redraw(tokens, strip.tokens, (all) => all.map(token));
      redraw(colours, stretches, (all) => all.map(({ level }) => html("span", { "data-level": level })));
      here.style.left = `${(100 * (call - first + 0.5)) / (last - first + 1)}%`;
      set(number.element, "min", first);
      set(number.element, "max", last);
      number.show(call);
      put(total, `/ ${count(last)}`);
      point(call);
    },
  };
}

function plotOf(link, { name, calls, last, lines, remark }, call) {
  const plot = linePlot(lines.map((line) => line.map(Number)));
  plot.title = "Click to go to this step of another call";
  plot.addEventListener("click", (event) => {
    if (calls.length) link.send("same_step", { call: calls[partAt(event, calls.length)] });
  });
  if (call <= last) {
    const left = (100 * (calls.findLastIndex((each) => each <= call) + 0.5)) / calls.length;
    plot.append(html("span.call-here", { style: `left: ${left}%` }));
  }
  const close = button("Close the plot", () => link.send("close"), { icon: "close", bare: true });
  const ends = calls.length ? [`call ${count(calls[0])}`, remark, count(last)] : ["", remark, ""];
  return [
    html("div.plotted", {}, tail(name), html("span.muted", {}, "across calls"), close),
    plot,
    html(
      "div.ends",
      {},
      ends.map((text) => html("span", {}, text)),
    ),
  ];
}

/** @type {import("./link.js").Panel} */
export function callsPlot(link) {
  const offer = button("Plot across calls", () => link.send("plot"));
  const picture = html("div");
  const element = html("div.calls-plot", { hidden: true }, picture, html("div.controls", {}, offer));
  return {
    element,
    update({ offered, call, plot }) {
      element.hidden = !offered && !plot;
      offer.hidden = !offered;
      set(offer, "title", `Run each call again, and plot ${offered}`);
      redraw(picture, [plot, call], () => plot && plotOf(link, plot, call));
    },
  };
}
