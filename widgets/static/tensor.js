// One value: its statistics, a picture of a slice, its exact numbers, and its course through a loop.

import { button, choice, count, field, html, nameLink, patch, redraw, tail } from "./dom.js";
import { grid } from "./grid.js";
import { heatmap } from "./heatmap.js";
import { histogram, linePlot } from "./plots.js";

const ROLES = ["index", "rows", "columns", "tiles", "RGB"].map((role) => [role, role]);

function heading(link, { name, type, about, wrote, awaited, items, item, itemType, iterable, plotted }) {
  const pickItem = (text) => link.send("item", { item: Number(text) });
  return [
    html("div.heading", {}, html("b", {}, tail(name)), html("span.mono", {}, type)),
    html(
      "div.about",
      {},
      html("span.muted", {}, about),
      items > 0 && ["item", field("Item", pickItem, { type: "number", min: 0, max: items - 1, value: item })],
      itemType && html("span.mono", {}, itemType),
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

function summary(link, { figures, bins, firstBad, measuring }) {
  const figure = ([label, text, bad]) =>
    html("div", { "data-bad": bad }, html("span.muted", {}, label), html("span.mono", {}, text));
  return [
    html("div.figures", {}, figures.map(figure)),
    bins && histogram(bins),
    measuring && html("div.histogram.empty", {}, "Measuring…"),
    firstBad &&
      button(`Show the first that is not finite, at [${firstBad.join(", ")}]`, () =>
        link.send("jump", { index: firstBad }),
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

function pinChip(link, { key, name, origin, viewed, subtracted }) {
  const use = (how) => () => link.send("use_pin", { key, use: how });
  const diff = button("Diff", use("subtract"), { title: "Subtract this pinned tensor from the one on show" });
  diff.setAttribute("aria-pressed", subtracted);
  return html(
    "div.pin",
    { role: "group", "aria-label": "Pinned tensor", "aria-current": String(viewed) },
    nameLink(name, use("view")),
    html("span.muted", {}, origin),
    diff,
    button("Unpin", use("remove"), { icon: "close", bare: true }),
  );
}

/** The order to show, and the ways to take the tensor along. */
function tools(link, { layout, expression, pinnable }) {
  const code = html("code.expression", { title: expression, "aria-label": "Python for this slice" }, expression);
  const copy = button(
    "Copy",
    async () => {
      // A page that is not served securely has no clipboard interface, and an embedded one may be refused it.
      getSelection().selectAllChildren(code);
      const copied = await navigator.clipboard?.writeText(expression).then(
        () => true,
        () => false,
      );
      if (copied || document.execCommand("copy")) copy.lastChild.textContent = "Copied";
    },
    { title: "Copy the Python expression for this slice" },
  );
  const orders = layout && [
    ["", "logical: NCHW"],
    ["stored", `stored: ${layout.name}`],
  ];
  return [
    orders &&
      choice("Order", orders, layout.stored ? "stored" : "", (stored) => link.send("order", { stored: !!stored })),
    code,
    html(
      "span.actions",
      {},
      expression !== "" && copy,
      pinnable && button("Pin", () => link.send("pin"), { title: "Keep this tensor, to look at or compare with" }),
      button("Save", () => link.send("save"), { title: "Save the whole tensor as .npy in the kernel's folder" }),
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
      choice(`Use of axis ${axis}`, size === 3 ? ROLES : ROLES.slice(0, -1), role, (value) =>
        link.send("use_axis", { axis, role: value }),
      ),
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
  const [pins, remarks, bar, lod] = ["div.pins", "div.remarks", "div.tools", "div.lod"].map((each) => html(each));
  const slice = html(
    "div.slice",
    {},
    controls.element,
    lod,
    picture.element,
    html("div.grid-frame", {}, values.element),
  );
  const parts = [top, bar, pins, remarks, history, figures, slice, text];
  const element = html("section.tensor", { "aria-label": "Tensor" }, parts);
  return {
    element,
    update(data, { heat }) {
      patch(top, data.heading, (facts) => (facts ? heading(link, facts) : html("div.empty", {}, data.empty)));
      patch(figures, data.summary, (facts) => facts && summary(link, facts));
      redraw(history, data.course, (facts) => facts && course(link, facts));
      redraw(text, data.text, (words) => words);
      redraw(pins, data.pins, (all) => all?.map((pin) => pinChip(link, pin)));
      redraw(remarks, data.remarks, (all) => all?.map((words) => html("div", {}, words)));
      const { layout, expression, pinnable, sequences } = data.slice ?? {};
      redraw(bar, { layout, expression, pinnable }, (facts) => data.slice && tools(link, facts));
      redraw(lod, sequences, (words) => words || null);
      slice.hidden = !data.slice;
      if (!data.slice) return;
      controls.update(data.slice);
      picture.update(heat, data.slice.cursor);
      values.update(data.slice);
    },
  };
}
