// A comparison with a reference: the error along the run, and every row.

import { brief, count, html, put, set, svg, tail } from "./dom.js";
import { list, listRow } from "./list.js";

const [WIDTH, HEIGHT] = [1000, 100];
/** The scale reaches at most this many powers of ten below the largest error. */
const DECADES = 8;
const COLUMNS = {
  step: ["Step", "Where the op's result is written"],
  op: ["Op", "Its type and name"],
  error: ["Error", "How far its result is from the reference's (relative L2)"],
  introduced: ["Introduced", "The error that remains when it runs on the reference's inputs"],
  inherited: ["Inherited", "How far its result moves when it gets the reference's inputs"],
  effect: ["Effect", "How far the outputs move because of what it introduces"],
};

/** A logarithmic scale over whole powers of ten. Zero lies on the floor, and an infinity on the ceiling. */
function scaleOf(points) {
  const figures = points.flatMap(({ introduced, inherited, error }) => [introduced, inherited, error].map(Number));
  const powers = figures.filter((figure) => figure > 0 && figure < Infinity).map(Math.log10);
  const high = powers.length ? Math.floor(Math.max(...powers)) + 1 : 0;
  const low = Math.max(Math.ceil(Math.min(...powers, high - 2)) - 1, high - DECADES);
  const y = (figure) => HEIGHT * (1 - Math.min(Math.max((Math.log10(figure) - low) / (high - low), 0), 1));
  return { y, ends: [high, low].map((power) => (Math.abs(power) < 3 ? String(10 ** power) : `1e${power}`)) };
}

function errorPlot(link) {
  const readout = html("span.readout-text");
  const cursor = html("div.error-cursor");
  const area = html("div.error-area", { onpointermove, onpointerleave: rest, onclick });
  let [points, width, last] = [[], 1, 1];
  const xOf = ({ position }) => (WIDTH * position) / last;

  function pointAt({ clientX }) {
    const box = area.getBoundingClientRect();
    const x = (WIDTH * (clientX - box.left)) / box.width;
    // A suspect's bar is easier to hit than its neighbours.
    const away = (point) => Math.abs(xOf(point) - x) - (point.suspect ? 4 : 0);
    return points.reduce((best, point) => (away(point) < away(best) ? point : best));
  }
  function onclick(event) {
    link.send("show", { number: pointAt(event).number });
  }
  function onpointermove(event) {
    const { position, label, introduced, inherited } = pointAt(event);
    const spell = (figure) => (figure === null ? "–" : brief(Number(figure), 2));
    put(readout, `${count(position)}: introduced ${spell(introduced)}, inherited ${spell(inherited)} · ${label}`);
  }
  function rest() {
    put(readout, width > 1 ? `Each point is the worst of ${width} rows.` : "");
  }

  function draw() {
    const { y, ends } = scaleOf(points);
    const at = (point, name) => `${xOf(point).toFixed(1)} ${y(Number(point[name])).toFixed(1)}`;
    // Exact results, such as those of shape arithmetic, would pull the line to the floor between any two layers.
    const inexact = (name) => points.filter((point) => Number(point[name]) > 0);
    const line = (name) => inexact(name).map((point, i) => `${i ? "L" : "M"}${at(point, name)}${i ? "" : "h1"}`);
    const bars = (some) => some.map((point) => `M${at(point, "introduced")}V${HEIGHT}`).join("");
    const suspects = points.filter(({ suspect }) => suspect);
    const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
    const picture = svg(
      "svg",
      { ...box, role: "img", "aria-label": "Error along the run" },
      svg("path.suspect-band", { d: suspects.map((point) => `M${xOf(point)} 0V${HEIGHT}`).join("") }),
      svg("path.introduced", { d: bars(inexact("introduced")) }),
      svg("path.introduced.suspect", { d: bars(suspects.filter(({ introduced }) => introduced !== null)) }),
      svg("path.error", { d: line("error").join("") }),
      svg("path.inherited", { d: line("inherited").join("") }),
    );
    put(area, picture, cursor, html("span.high", {}, ends[0]), html("span.low", {}, ends[1]));
    rest();
  }

  const key = (name) => html("span.key", { "data-series": name, title: COLUMNS[name]?.[1] }, name);
  const keys = html("div.error-keys", {}, ["error", "inherited", "introduced", "suspect"].map(key), readout);
  const element = html("div.error-plot", {}, area, keys);
  return {
    element,
    update(plot, position) {
      element.hidden = !plot?.points?.length;
      if (element.hidden) return;
      if (plot.points !== points) {
        ({ points, width } = plot);
        last = points.at(-1).position + 1;
        draw();
      }
      cursor.hidden = position === null;
      cursor.style.left = `${100 * Math.min(position / last, 1)}%`;
    },
  };
}

/** @type {import("./link.js").Panel} */
export function comparison(link) {
  const summary = html("div.verdict");
  const plot = errorPlot(link);
  const sorters = Object.entries(COLUMNS).map(([column, [label, title]]) =>
    html(
      "button.sorter",
      { type: "button", title, "aria-label": `Sort by ${column}`, onclick: () => link.send("sort", { column }) },
      label,
    ),
  );
  const table = list(link, {
    label: "Comparison",
    columns: "44px minmax(0, 1fr) 58px 76px 66px 58px",
    head: sorters,
    row: ({ number, step, type, label, pairing, suspect, selected, error, introduced, inherited, effect }) =>
      listRow(
        { "aria-selected": String(selected), title: pairing },
        () => link.send("show", { number }),
        html("span.muted", {}, step),
        [suspect && html("span.chip", { "data-bad": true }, "suspect"), html("b.whole", {}, type), tail(label)],
        ...[error, introduced, inherited, effect].map((text) => html("span.mono", {}, text)),
      ),
  });
  function markSorted(sort) {
    Object.keys(COLUMNS).forEach((column, i) => {
      const direction = sort?.descending ? "descending" : "ascending";
      set(sorters[i].parentElement, "aria-sort", column === sort?.column ? direction : null);
    });
  }
  return {
    element: html("div.fill", {}, summary, plot.element, table.element),
    update(data, stable) {
      put(summary, data.summary || null);
      set(summary, "title", data.summary);
      set(summary, "data-bad", data.stale ? "" : null);
      plot.update(data.sort && stable, data.position);
      markSorted(data.sort);
      table.update(data);
    },
  };
}
