// One value: its statistics, a picture of a slice, its exact numbers, and its course through a loop.

import { button, choice, count, field, html, redraw, tail } from "./dom.js";
import { grid } from "./grid.js";
import { heatmap } from "./heatmap.js";
import { histogram, linePlot } from "./plots.js";

const ROLES = ["index", "rows", "columns", "tiles"].map((role) => [role, role]);

function heading(link, { name, type, about, wrote, awaited, items, item, iterable, plotted }) {
  const pickItem = (text) => link.send("item", { item: Number(text) });
  return [
    html("div.heading", {}, html("b", {}, tail(name)), html("span.mono", {}, type)),
    html(
      "div.about",
      {},
      html("span.muted", {}, about),
      items > 0 && ["item", field("Item", pickItem, { type: "number", min: 0, max: items - 1, value: item })],
      html(
        "span.actions",
        {},
        iterable &&
          button(plotted ? "Hide the plot" : "Plot iterations", () => link.send("plot"), {
            title: "Plot it for every iteration",
          }),
        wrote &&
          button(`Go to step ${count(wrote)}`, () => link.send("go_to_writer"), {
            title: "Go to the step that wrote this",
          }),
        awaited && button("Run until it is written", () => link.send("run_until_written"), { icon: "play" }),
      ),
    ),
  ];
}

function summary(link, { figures, bins, firstBad }) {
  const figure = ([label, text, bad]) =>
    html("div", { "data-bad": bad }, html("span.muted", {}, label), html("span.mono", {}, text));
  return [
    html("div.figures", {}, figures.map(figure)),
    bins && histogram(bins),
    firstBad &&
      button(`Show the first that is not finite, at [${firstBad.join(", ")}]`, () =>
        link.send("move", { cursor: firstBad }),
      ),
  ];
}

function course(link, { positions, total, lines, remark }) {
  const plot = linePlot(lines.map((line) => line.map(Number)));
  plot.title = "Click to go to an iteration";
  plot.addEventListener("click", ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const position = positions[Math.floor(((clientX - left) / width) * positions.length)];
    if (position) link.send("seek", { position });
  });
  const ends = ["first", [`${count(total)} recorded`, remark].filter(Boolean).join(": "), "last"];
  return [
    plot,
    html(
      "div.ends",
      {},
      ends.map((text) => html("span", {}, text)),
    ),
  ];
}

/** For each axis longer than 1: how it is drawn, and where the cursor is on it. */
function axes(link) {
  const element = html("div.axes");
  let cursor = [];
  const control = (size, axis, role) => {
    const oninput = ({ target }) => {
      if (target.value === "" || !target.validity.valid) return;
      cursor = cursor.with(axis, Number(target.value));
      link.sendLatest("move", { cursor });
    };
    const place = { type: "number", min: 0, max: size - 1, "data-axis": axis, oninput };
    return html(
      "div.axis",
      { title: `Axis ${axis}` },
      choice(`Use of axis ${axis}`, ROLES, role, (value) => link.send("use_axis", { axis, role: value })),
      html("span", {}, html("input.field", { ...place, "aria-label": `Index on axis ${axis}` }), `/${size}`),
    );
  };
  return {
    element,
    update(data) {
      cursor = data.cursor;
      redraw(element, [data.shape, data.roles], ([shape, roles]) =>
        shape.map((size, axis) => size > 1 && control(size, axis, roles[axis])),
      );
      for (const input of element.querySelectorAll("input:not(:focus)")) input.value = cursor[input.dataset.axis];
    },
  };
}

/** @type {import("./link.js").Panel} */
export function tensor(link) {
  const [top, figures, history, text] = ["div", "div.summary", "div.course", "pre.text"].map((each) => html(each));
  const [controls, values] = [axes(link), grid(link)];
  const picture = heatmap((cursor) => link.send("move", { cursor }));
  const slice = html("div.slice", {}, controls.element, picture.element, values.element);
  const element = html("section.tensor", { "aria-label": "Tensor" }, top, history, figures, slice, text);
  return {
    element,
    update(data, { heat }) {
      redraw(top, data.heading, (facts) => (facts ? heading(link, facts) : html("div.empty", {}, data.empty)));
      redraw(figures, data.summary, (facts) => facts && summary(link, facts));
      redraw(history, data.course, (facts) => facts && course(link, facts));
      redraw(text, data.text, (words) => words);
      slice.hidden = !data.slice;
      if (!data.slice) return;
      controls.update(data.slice);
      picture.update(heat, data.slice.cursor);
      values.update(data.slice);
    },
  };
}
