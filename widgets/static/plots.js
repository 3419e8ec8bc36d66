// Small charts: lines and histograms.

import { NON_FINITE } from "./colors.js";
import { brief, count, html, svg } from "./dom.js";

const WIDTH = 600;
const HEIGHT = 100;

/**
 * A scale that holds all the lines. `y` gives a value's distance from the top, as a share of the height.
 * @param {ArrayLike<number>[]} lines
 */
export function lineScale(lines) {
  let [low, high] = [Infinity, -Infinity];
  const special = new Set();
  for (const line of lines) {
    for (const value of line) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
      else special.add(brief(value));
    }
  }
  const y = (value) => (high > low ? 0.94 - (0.88 * (value / 2 - low / 2)) / (high / 2 - low / 2) : 0.5);
  return { low, high, y, special: [...special] };
}

/**
 * Lines on one scale; the last is drawn strongest. Each of n values has an n-th of the width.
 * @param {ArrayLike<number>[]} lines
 */
export function linePlot(lines, scale = lineScale(lines)) {
  const { low, high } = scale;
  const y = (value) => HEIGHT * scale.y(value);
  const special = new Map();
  const paths = lines.map((line) => {
    let [d, dots, pen] = ["", "", "M"];
    Array.from(line).forEach((value, i) => {
      const x = ((i + 0.5) * WIDTH) / line.length;
      if (Number.isFinite(value)) {
        const point = `${x.toFixed(1)} ${y(value).toFixed(1)}`;
        d += pen + point;
        if (line.length <= 64) dots += `M${point}h0`;
      } else special.set(Math.round(x), NON_FINITE[brief(value)]);
      pen = Number.isFinite(value) ? "L" : "M";
    });
    return svg("g.series", {}, svg("path", { d }), svg("path.dots", { d: dots }));
  });
  return html(
    "div.plot",
    {},
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": "Line plot" },
      [...special].map(([x, color]) => svg("path", { d: `M${x} 0V${HEIGHT}`, style: `stroke: rgb(${color})` })),
      paths,
    ),
    low <= high && [html("span.high", {}, brief(high)), html("span.low", {}, brief(low))],
  );
}

/**
 * Heights go with the square root of the count, so that a thin tail can still be seen.
 * @param {{edges: number[], counts: number[], ends: string[]}} data
 */
export function histogram({ edges, counts, ends }) {
  const most = Math.max(...counts);
  const bars = counts.map((amount, i) =>
    amount ? `M${i + 0.06} ${HEIGHT}v${-Math.max(HEIGHT * Math.sqrt(amount / most), 3).toFixed(1)}h.88V${HEIGHT}` : "",
  );
  const onpointermove = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    const i = Math.min(Math.max(Math.floor(((clientX - left) / width) * counts.length), 0), counts.length - 1);
    currentTarget.title = `${count(counts[i])} from ${brief(edges[i])} to ${brief(edges[i + 1])}`;
    currentTarget.querySelector(".os-reach").setAttribute("x", i);
  };
  const box = { viewBox: `0 0 ${counts.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  return html(
    "div.histogram",
    { onpointermove },
    svg(
      "svg",
      { ...box, role: "img", "aria-label": "Histogram" },
      svg("rect.reach", { width: 1, height: HEIGHT }),
      svg("path", { d: bars.join("") }),
    ),
    html(
      "div.ends",
      {},
      [ends[0], "√count", ends[1]].map((text) => html("span", {}, text)),
    ),
  );
}
