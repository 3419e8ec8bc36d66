// One value: its statistics, a picture of a slice, its exact numbers, and its course through a loop.

import { button, choice, count, html, nameLink, numberField, patch, redraw, set, tail } from "./dom.js";
import { grid } from "./grid.js";
import { heatmap } from "./heatmap.js";
import { histogram, linePlot, lineScale } from "./plots.js";

const ROLES = ["index", "rows", "columns", "tiles", "RGB"].map((role) => [role, role]);

const SEARCHES = {
  difference: ["Largest difference", "Next largest"],
  nan: ["First NaN", "Next NaN"],
  inf: ["First Inf", "Next Inf"],
  greatest: ["Greatest", "Next greatest"],
  least: ["Least", "Next least"],
};

function heading(link, { name, type, about, wrote, awaited, iterable, plotted, sideBySide = null }) {
  const compare = button("Side by side", () => link.send("side_by_side", { wanted: !sideBySide }), {
    title: "Show the reference's tensor and the difference too",
  });
  compare.setAttribute("aria-current", sideBySide);
  return [
    html("div.heading", {}, html("b", {}, tail(name)), html("span.mono", {}, type)),
    html(
      "div.about",
      {},
      html("span.muted", {}, about),
      html(
        "span.actions",
        {},
        sideBySide !== null && compare,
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

/** Which tensor of a sequence or a tuple is on show. */
function itemChooser(link) {
  const [number, type] = [numberField("Item", (item) => link.sendLatest("item", { item })), html("span.mono")];
  const element = html("div.about", {}, "item", number.element, type);
  return {
    element,
    update({ items, item, itemType } = {}) {
      element.hidden = !items;
      if (!items) return;
      set(number.element, "max", items - 1);
      number.show(item);
      type.textContent = `of 0 to ${count(items - 1)}: ${itemType}`;
    },
  };
}

function summary({ figures, bins, measuring }) {
  const figure = ([label, text, bad]) =>
    html("div", { "data-bad": bad }, html("span.muted", {}, label), html("span.mono", {}, text));
  return [
    html("div.figures", {}, figures.map(figure)),
    bins && histogram(bins),
    measuring && html("div.histogram.empty", {}, "Measuring…"),
  ];
}

/** @param {{offered: string[], found: string | null}} searches `found` is the one whose element the cursor is on */
function searches(link, { offered, found }) {
  return offered.map((wanted) => {
    const element = button(SEARCHES[wanted][Number(wanted === found)], () => link.send("find", { wanted }));
    element.toggleAttribute("data-bad", wanted === "nan" || wanted === "inf");
    return element;
  });
}

function loopPlot(link, { positions, total, lines, edited, remark }) {
  const numbers = lines.map((line) => line.map(Number));
  const scale = lineScale(numbers);
  const plot = linePlot(numbers, scale);
  for (const point of edited) {
    const value = numbers.at(-1)[point];
    const [x, y] = [(point + 0.5) / positions.length, Number.isFinite(value) ? scale.y(value) : 0];
    const title = `Edited at step ${count(positions[point])}`;
    plot.append(html("span.edit-point", { title, style: `left: ${100 * x}%; top: ${100 * y}%` }));
  }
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

/** A cell may have given the session's name to another since this was drawn, so the kernel is asked first. */
async function copyExpression(link) {
  await link.send("refresh");
  const code = link.root.querySelector(".os-expression");
  // A page that is not served securely has no clipboard interface, and an embedded one may be refused it.
  getSelection().selectAllChildren(code);
  const copied = await navigator.clipboard?.writeText(code.textContent).then(
    () => true,
    () => false,
  );
  const label = code.parentElement.querySelector("[aria-label=Copy] span");
  if (label && (copied || document.execCommand("copy"))) label.textContent = "Copied";
}

/** The order to show, and the ways to take the tensor along. */
function tools(link, { layout, expression, pinnable }) {
  const code = html("code.expression", { title: expression, "aria-label": "Python for this slice" }, expression);
  const copy = button("Copy", () => copyExpression(link), {
    title: "Copy the Python expression for this slice",
  });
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
function axes(link, cursor) {
  const element = html("div.axes");
  let fields = new Map();
  const control = (size, axis, role) => {
    const move = (place) => cursor.moveTo(cursor.index.with(axis, Math.min(Math.max(place, 0), size - 1)));
    fields.set(
      axis,
      numberField(`Index on axis ${axis}`, move, { max: size - 1, style: `--os-digits: ${String(size).length}` }),
    );
    return html(
      "div.axis",
      { title: `Axis ${axis}` },
      choice(`Use of axis ${axis}`, size === 3 ? ROLES : ROLES.slice(0, -1), role, (value) =>
        link.send("use_axis", { axis, role: value }),
      ),
      html("span", {}, fields.get(axis).element, `/${size}`),
    );
  };
  const show = () => fields.forEach((field, axis) => field.show(cursor.index[axis]));
  return {
    element,
    show,
    update(data) {
      redraw(element, [data.shape, data.roles], ([shape, roles]) => {
        fields = new Map();
        return shape.map((size, axis) => size > 1 && control(size, axis, roles[axis]));
      });
      // The session may have refused a role, and then nothing was drawn again.
      const roles = data.roles.filter((_, axis) => fields.has(axis));
      element.querySelectorAll("select").forEach((menu, i) => (menu.value = roles[i]));
      show();
    },
  };
}

/** The chosen element. While moves are unanswered it runs ahead of the kernel, so that no key press is lost. */
function sharedCursor(link, onMove) {
  let [confirmed, unanswered] = [[], 0];
  const cursor = {
    index: [],
    async moveTo(index) {
      cursor.index = index;
      unanswered += 1;
      onMove();
      await link.sendLatest("move", { cursor: index });
      unanswered -= 1;
      cursor.confirm(confirmed);
      onMove();
    },
    confirm(index) {
      confirmed = index;
      if (!unanswered || index.length !== cursor.index.length) cursor.index = index;
    },
  };
  return cursor;
}

/** Scrolls the inspector, and not the notebook around it. */
function bringIntoSight(element) {
  const pane = element?.closest(".os-inspector");
  if (!pane) return;
  const below = element.getBoundingClientRect().bottom + 8 - pane.getBoundingClientRect().bottom;
  if (below > 0) pane.scrollTop += below;
}

/** @type {import("./link.js").Panel} */
export function tensor(link) {
  const [top, figures, history, text] = ["div", "div.summary", "div.course", "pre.text"].map((each) => html(each));
  const [pins, remarks, bar, lod] = ["div.pins", "div.remarks", "div.tools", "div.lod"].map((each) => html(each));
  const finders = html("div.finders", { role: "group", "aria-label": "Go to an element" });
  const cursor = sharedCursor(link, () => {
    values.highlight();
    controls.show();
  });
  const [controls, values, items] = [axes(link, cursor), grid(link, cursor), itemChooser(link)];
  const pick = (index) => {
    cursor.moveTo(index);
    values.element.focus({ preventScroll: true }); // The arrow keys go on from there.
  };
  const picture = heatmap(pick, (pane) => link.send("pane", { pane }));
  const numbers = html("div.grid-frame", {}, values.element);
  const slice = html("div.slice", {}, controls.element, lod, picture.element, finders, numbers);
  const parts = [top, items.element, bar, pins, remarks, history, figures, slice, text];
  const element = html("section.tensor", { "aria-label": "Tensor" }, parts);
  let jumps = null;

  function updateSlice(part, heat, present = []) {
    const paired = part.panes.length > 0;
    cursor.confirm(part.cursor);
    controls.update(part);
    picture.update(heat, part.cursor, part.panes);
    values.update(part);
    const offered = Object.keys(SEARCHES).filter((wanted) =>
      wanted === "difference" ? paired : present.includes(wanted),
    );
    patch(finders, { offered, found: part.found }, (facts) => searches(link, facts));
    if (part.jumps !== (jumps ?? 0))
      bringIntoSight(paired ? picture.element : numbers.querySelector("[aria-selected=true]"));
    jumps = part.jumps;
  }

  return {
    element,
    update(data, { heat }) {
      patch(top, data.heading ?? data.empty, (facts) =>
        data.heading ? heading(link, facts) : html("div.empty", {}, facts),
      );
      items.update(data.heading);
      patch(figures, data.summary, (facts) => facts && summary(facts));
      redraw(history, data.course, (facts) => facts && loopPlot(link, facts));
      redraw(text, data.text, (words) => words);
      redraw(pins, data.pins, (all) => all?.map((pin) => pinChip(link, pin)));
      redraw(remarks, data.remarks, (all) => all?.map((words) => html("div", {}, words)));
      redraw(bar, data.tools, (facts) => facts && tools(link, facts));
      redraw(lod, data.slice?.sequences, (words) => words || null);
      set(element, "data-paired", data.slice?.panes.length ? "" : null);
      slice.hidden = !data.slice;
      if (data.slice) updateSlice(data.slice, heat, data.summary?.searches);
    },
  };
}
