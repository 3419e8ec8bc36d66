// A slice as a picture: one tile or many, an image in colour, or a line for a single axis.
// Three tensors side by side share their slice, their colours and their cursor.

import { NON_FINITE, colorScale, imageScale } from "./colors.js";
import { brief, html, put } from "./dom.js";
import { linePlot, lineScale } from "./plots.js";

/**
 * @typedef {{axis: number | null, start: number, step: number, count: number}} Part
 * @typedef {object} Heat
 * @property {Part[]} parts tiles, rows and columns. A step above 1 means that a cell covers a block of elements.
 * @property {{values: DataView, wide: boolean}[]} panes for each tensor its points, as floats of 32 or 64 bits
 * @property {number} points how many each cell has
 * @property {DataView | null} offsets for each point, which element of its block it is, if not always the first
 * @property {boolean} showsLargest whether that is the element that differs most
 * @property {boolean} rgb whether the three tiles are one image
 * @property {boolean} image whether the cells must be square
 * @property {number[][]} boundaries for each level of sequences, their offsets on axis 0
 */

/** The width of a pane against its height, which decides how many tiles go in a row. */
const PANE_SHAPES = { alone: 1.45, abreast: 0.9, stacked: 6 };
const MOST_RINGS = 40;
/** How many pixels to either side of the pointer a line's nearest point is looked for. */
const REACH = 5;

function decode(view, Type) {
  return new Type(view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength));
}

function joined(arrays) {
  if (arrays.length === 1) return arrays[0];
  const all = new Float64Array(arrays.length * arrays[0].length);
  arrays.forEach((array, i) => all.set(array, i * array.length));
  return all;
}

/** @param {(cell: number) => number[]} color */
function paint(canvas, color) {
  const image = new ImageData(canvas.width, canvas.height);
  const pixels = image.data.fill(255);
  for (let cell = 0; 4 * cell < pixels.length; cell++) {
    const rgb = color(cell);
    for (let channel = 0; channel < 3; channel++) pixels[4 * cell + channel] = rgb[channel];
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** A cell of a large picture is smaller than a pixel, so a few that are not finite get a ring each. */
function rings(values, rows, columns) {
  const found = new Map();
  for (let point = 0; point < values.length && found.size <= MOST_RINGS; point++) {
    if (Number.isFinite(values[point])) continue;
    const cell = point % (rows * columns);
    const [x, y] = [((cell % columns) + 0.5) / columns, (Math.floor(cell / columns) + 0.5) / rows];
    const style = `left: ${100 * x}%; top: ${100 * y}%; border-color: rgb(${NON_FINITE[brief(values[point])]})`;
    found.set(`${Math.round(40 * x)} ${Math.round(40 * y)}`, { style, "data-point": point });
  }
  return found.size <= MOST_RINGS && [...found.values()].map((attributes) => html("span.ring", attributes));
}

/** Lines between sequences, thicker for an outer level. */
function boundaries({ parts: [, rows, columns], boundaries: levels }) {
  const [part, side] = rows.axis === 0 ? [rows, "top"] : [columns, "left"];
  if (part.axis !== 0) return null;
  return levels.map((offsets, level) =>
    offsets.slice(1, -1).map((offset) =>
      html("span.boundary", {
        "data-side": side,
        "data-outer": level < levels.length - 1,
        style: `${side}: ${(100 * offset) / (part.count * part.step)}%`,
      }),
    ),
  );
}

/** An image keeps its shape. A matrix with one long side is stretched, so that the other can be seen. */
function aspectOf({ parts: [, rows, columns], image }) {
  if (rows.axis === null) return 3.5;
  const natural = (columns.count * columns.step) / (rows.count * rows.step);
  return image ? natural : Math.min(Math.max(natural, 0.8), 6);
}

function scaleLegend(scale) {
  return [scale.lowLabel, html("span.ramp", { style: `background: ${scale.gradient}` }), scale.highLabel];
}

/**
 * @param {(index: number[]) => void} pick called with the element that was clicked
 * @param {(pane: number) => void} choose called with the pane whose title was clicked
 */
export function heatmap(pick, choose) {
  const [picture, legend, readout] = [html("div.panes"), html("div.legend"), html("div.readout")];
  const options = { clip: true, ownScales: false, magnify: false };
  let [heat, panes, offsets, cursor] = [null, [], null, []];
  let [markers, tileGrids] = [[], []];
  const titles = [0, 1, 2].map((pane) =>
    html("button.pane-title", { title: "Show its numbers and statistics below", onclick: () => choose(pane) }),
  );

  /** The element that a point is, counting through all tiles. */
  function indexOf(point) {
    const [, rows, columns] = heat.parts;
    const [cell, offset] = [Math.floor(point / heat.points), offsets?.[point] ?? 0];
    const row = Math.floor(cell / columns.count);
    const places = [Math.floor(row / rows.count), row % rows.count, cell % columns.count];
    const within = [0, Math.floor(offset / columns.step), offset % columns.step];
    const index = [...cursor];
    heat.parts.forEach(({ axis, start, step }, i) => {
      if (axis !== null) index[axis] = start + step * places[i] + within[i];
    });
    return index;
  }

  function describe(point, asColour) {
    const size = panes[0].length / 3;
    const index = asColour ? indexOf(point).with(heat.parts[0].axis, ":") : indexOf(point);
    const spell = (values) =>
      asColour ? [0, 1, 2].map((i) => brief(values[i * size + point])).join(", ") : brief(values[point], 6);
    const [ours, other, difference] = panes.map(spell);
    return `[${index.join(", ")}]  ${other === undefined ? ours : `${ours} − ${other} = ${difference}`}`;
  }

  function tile(values, number, scale) {
    const [tiles, rows, columns] = heat.parts;
    const size = rows.count * columns.count * heat.points;
    const flat = rows.axis === null;
    const own = values.subarray(number * size, (number + (heat.rgb ? 3 : 1)) * size);
    const drawing = flat ? linePlot([own], scale) : html("canvas", { width: columns.count, height: rows.count });
    const colorOf = (cell) => scale.color(heat.rgb ? [own[cell], own[size + cell], own[2 * size + cell]] : own[cell]);
    if (!flat) paint(drawing, colorOf);

    function pointAt({ target, clientX, clientY }) {
      if (target.dataset.point) return Number(target.dataset.point);
      const box = drawing.getBoundingClientRect();
      const [x, y] = [clientX - box.left, clientY - box.top];
      const within = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
      if (!flat) return within(y / box.height, rows.count) * columns.count + within(x / box.width, columns.count);
      // Many points of a long line share a pixel, so the one nearest to the pointer is meant.
      const [first, last] = [x - REACH, x + REACH].map((end) => within(end / box.width, size));
      const height = (value) => (Number.isFinite(value) ? scale.y(value) * box.height : y);
      const away = (point) => Math.hypot(((point + 0.5) / size) * box.width - x, height(own[point]) - y);
      let nearest = within(x / box.width, size);
      for (let point = first; point <= last; point++) if (away(point) < away(nearest)) nearest = point;
      return nearest;
    }
    const handlers = {
      onpointermove(event) {
        const asColour = heat.rgb && !offsets && panes.length === 1 && !event.target.dataset.point;
        put(readout, describe(number * size + pointAt(event), asColour));
      },
      onpointerleave: rest,
      onclick: (event) => pick(indexOf(number * size + pointAt(event))),
    };
    const range =
      options.ownScales && scale.lowLabel ? `Its colours span ${scale.lowLabel} to ${scale.highLabel}` : null;
    return html(
      "div.tile",
      { ...handlers, title: range },
      drawing,
      !flat && Math.max(rows.count, columns.count) > 64 && rings(own, rows.count, columns.count),
      boundaries(heat),
      tiles.axis !== null && !heat.rgb && html("span.tile-number", {}, tiles.start + number),
    );
  }

  function rest() {
    const thinned = heat.parts.filter(({ step }) => step > 1).map(({ axis, step }) => `1 in ${step} of axis ${axis}`);
    const [, rows, columns] = heat.parts;
    if (!thinned.length) put(readout);
    else if (rows.axis === null) put(readout, `Showing the range of each ${columns.step} values`);
    else if (heat.showsLargest) put(readout, `Showing the largest difference of each ${rows.step}×${columns.step}`);
    else put(readout, `Showing ${thinned.join(" and ")}`);
  }

  function checkbox(option, label, title) {
    const onchange = ({ target }) => {
      options[option] = target.checked;
      draw();
      mark();
    };
    return html("label", { title }, html("input", { type: "checkbox", checked: options[option], onchange }), label);
  }

  function scaleOf(arrays, clip) {
    if (heat.parts[1].axis === null) return lineScale(arrays);
    return heat.rgb ? imageScale(joined(arrays)) : colorScale(joined(arrays), clip);
  }

  function draw() {
    const [tiles, rows] = heat.parts;
    const [flat, paired, aspect] = [rows.axis === null, panes.length > 1, aspectOf(heat)];
    const amount = heat.rgb ? 1 : tiles.count;
    const apart = paired && (options.magnify || heat.rgb);
    const size = panes[0].length / amount;
    const part = (number) => (values) => values.subarray(number * size, (number + 1) * size);
    // The tail of a difference is what matters, so a magnified one is never clipped.
    const scalesOf = (arrays) => {
      const shared = scaleOf(apart ? arrays.slice(0, 2) : arrays, options.clip);
      return arrays.map((values, pane) => (apart && pane === 2 ? scaleOf([values], false) : shared));
    };
    const whole = scalesOf(panes);
    const own = options.ownScales && amount > 1;
    const scales = Array.from({ length: amount }, (_, number) => (own ? scalesOf(panes.map(part(number))) : whole));

    const pairedArrangement = aspect > 2 ? "stacked" : "abreast";
    const arrangement = paired ? pairedArrangement : "alone";
    const shape = PANE_SHAPES[arrangement];
    const across = Math.min(Math.max(Math.round(Math.sqrt((shape * amount) / aspect)), 1), amount);
    picture.style = `--os-aspect: ${aspect}; --os-across: ${across}; --os-down: ${Math.ceil(amount / across)}`;
    picture.dataset.arrangement = arrangement;
    picture.toggleAttribute("data-image", heat.image);
    markers = panes.map(() => html("div.marker", { "data-flat": String(flat) }));
    tileGrids = panes.map((values, pane) =>
      html(
        "div.tiles",
        {},
        scales.map((each, number) => tile(values, number, each[pane])),
      ),
    );
    put(
      picture,
      tileGrids.map((grid, pane) => html("div.pane", {}, paired && titles[pane], grid)),
    );
    const special = new Set(whole.flatMap((scale) => scale.special));
    put(
      legend,
      !flat && html("span.scale", {}, own ? "Each tile has its own scale" : scaleLegend(whole[0])),
      !flat && apart && !own && html("span.scale", {}, "difference", scaleLegend(whole[2])),
      [...special].map((name) => [html("span.swatch", { style: `background: rgb(${NON_FINITE[name]})` }), name]),
      paired && !heat.rgb && checkbox("magnify", "Magnify the difference", "Give the difference a scale of its own"),
      amount > 1 && checkbox("ownScales", "Scale each tile", "Give each tile a scale of its own"),
      whole[0].canClip &&
        checkbox(
          "clip",
          "Clip outliers",
          "Let masks and the most extreme 1% saturate, so that the rest can be told apart",
        ),
    );
    rest();
  }

  function mark() {
    const [tile, row, column] = heat.parts.map(({ axis, start, step }) =>
      axis === null ? 0 : Math.floor((cursor[axis] - start) / step),
    );
    const [, rows, columns] = heat.parts;
    markers.forEach((marker, pane) => {
      marker.style.left = `${(100 * (column + 0.5)) / columns.count}%`;
      marker.style.top = `${(100 * (row + 0.5)) / rows.count}%`;
      marker.hidden = !cursor.some(Boolean);
      tileGrids[pane].children[heat.rgb ? 0 : tile]?.append(marker);
    });
  }

  const element = html("div.heatmap", { role: "group", "aria-label": "Heatmap" }, picture, legend, readout);
  return {
    element,
    /**
     * @param {Heat | null} newHeat
     * @param {number[]} newCursor
     * @param {{title: string, value: string, chosen: boolean}[]} captions for three panes, with the cursor's values
     */
    update(newHeat, newCursor, captions) {
      const changed = newHeat !== heat;
      [heat, cursor] = [newHeat, newCursor];
      if (heat && changed) {
        panes = heat.panes.map(({ values, wide }) => decode(values, wide ? Float64Array : Float32Array));
        offsets = heat.offsets && decode(heat.offsets, Uint32Array);
        draw();
      } else if (!heat) {
        picture.dataset.arrangement = "abreast";
        [legend, readout].forEach((part) => put(part));
        put(picture, titles);
      }
      element.hidden = !heat && !captions.length;
      if (heat) mark();
      captions.forEach(({ title, value, chosen }, pane) => {
        titles[pane].setAttribute("aria-current", chosen);
        put(titles[pane], html("b", {}, title), html("span.mono", {}, value));
      });
    },
  };
}
