// A slice of a tensor as a picture: one tile or many, an image in colour, or a line for a single axis.

import { NON_FINITE, colorScale, imageScale } from "./colors.js";
import { brief, html, put } from "./dom.js";
import { linePlot } from "./plots.js";

/**
 * @typedef {{axis: number | null, start: number, step: number, count: number}} Part
 * @typedef {object} Heat
 * @property {Part[]} parts tiles, rows and columns
 * @property {DataView} values
 * @property {DataView | null} extremes of all that each cell stands for: the least, then the greatest
 * @property {boolean} wide whether those are 64-bit floats
 * @property {boolean} rgb whether the three tiles are one image
 * @property {number[][]} boundaries for each level of sequences, their offsets on axis 0
 */

function decode(values, wide) {
  const bytes = values.buffer.slice(values.byteOffset, values.byteOffset + values.byteLength);
  return wide ? new Float64Array(bytes) : new Float32Array(bytes);
}

/** `shown` is `values`, but for the cells that cover a NaN or an Inf, which show that. */
function unpack(heat) {
  const values = decode(heat.values, heat.wide);
  if (!heat.extremes) return { values, shown: values };
  const extremes = decode(heat.extremes, heat.wide);
  const [least, greatest] = [extremes.subarray(0, values.length), extremes.subarray(values.length)];
  const worst = (value, i) => (!Number.isFinite(greatest[i]) ? greatest[i] : least[i] === -Infinity ? least[i] : value);
  return { values, shown: values.map(worst), least, greatest };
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
function rings(shown, rows, columns) {
  const found = new Map();
  for (let cell = 0; cell < shown.length && found.size <= 40; cell++) {
    if (Number.isFinite(shown[cell])) continue;
    const inTile = cell % (rows * columns);
    const [x, y] = [((inTile % columns) + 0.5) / columns, (Math.floor(inTile / columns) + 0.5) / rows];
    const style = `left: ${100 * x}%; top: ${100 * y}%; border-color: rgb(${NON_FINITE[brief(shown[cell])]})`;
    found.set(`${Math.round(40 * x)} ${Math.round(40 * y)}`, style);
  }
  return found.size <= 40 && [...found.values()].map((style) => html("span.ring", { style }));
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

/** @param {(index: number[]) => void} pick called with the element that was clicked */
export function heatmap(pick) {
  const picture = html("div.tiles");
  const legend = html("div.legend");
  const readout = html("div.readout");
  const marker = html("div.marker");
  let [heat, cursor, clip] = [null, [], true];

  const indexOf = (places) => {
    const index = [...cursor];
    heat.parts.forEach(({ axis, start, step }, i) => axis !== null && (index[axis] = start + step * places[i]));
    return index;
  };

  function tile(cells, number, scale) {
    const [tiles, rows, columns] = heat.parts;
    const [flat, size] = [rows.axis === null, rows.count * columns.count];
    const own = (all) => all.subarray(number * size, (number + (heat.rgb ? 3 : 1)) * size);
    const [values, shown] = [own(cells.values), own(cells.shown)];
    const channels = (all, cell) => (heat.rgb ? [all[cell], all[size + cell], all[2 * size + cell]] : [all[cell]]);
    // A thinned signal goes up and down between its extremes, which fills the band that all its points would.
    const band = () => [...own(cells.least)].flatMap((least, i) => [least, cells.greatest[number * size + i]]);
    const drawing = flat
      ? linePlot([cells.least ? band() : values])
      : html("canvas", { width: columns.count, height: rows.count });
    if (!flat) paint(drawing, (cell) => scale.color(heat.rgb ? channels(shown, cell) : shown[cell]));
    const placesAt = ({ clientX, clientY }) => {
      const box = drawing.getBoundingClientRect();
      const within = (share, { count }) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
      return [
        number,
        within((clientY - box.top) / box.height, rows),
        within((clientX - box.left) / box.width, columns),
      ];
    };
    const onpointermove = (event) => {
      const places = placesAt(event);
      const cell = places[1] * columns.count + places[2];
      const index = heat.rgb ? indexOf(places).with(tiles.axis, ":") : indexOf(places);
      const hidden = channels(shown, cell).find((value, i) => !Object.is(value, channels(values, cell)[i]));
      const text = channels(values, cell).map((value) => brief(value, heat.rgb ? 4 : 6));
      put(readout, `[${index.join(", ")}]  ${text.join(", ")}`, hidden !== undefined && `, near ${brief(hidden)}`);
    };
    return html(
      "div.tile",
      { onpointermove, onpointerleave: rest, onclick: (event) => pick(indexOf(placesAt(event))) },
      drawing,
      !flat && Math.max(rows.count, columns.count) > 64 && rings(shown, rows.count, columns.count),
      boundaries(heat),
      tiles.axis !== null && !heat.rgb && html("span.tile-number", {}, tiles.start + number),
    );
  }

  function rest() {
    const thinned = heat.parts.filter(({ step }) => step > 1).map(({ axis, step }) => `1 in ${step} of axis ${axis}`);
    const [, rows, columns] = heat.parts;
    if (rows.axis === null && columns.step > 1) put(readout, `Showing the range of each ${columns.step} values`);
    else put(readout, thinned.length ? `Showing ${thinned.join(" and ")}` : "");
  }

  function draw() {
    const [tiles, rows, columns] = heat.parts;
    const cells = unpack(heat);
    const scale = heat.rgb ? imageScale(cells.shown) : colorScale(cells.shown, clip);
    const amount = heat.rgb ? 1 : tiles.count;
    const flat = rows.axis === null;
    const natural = (columns.count * columns.step) / (rows.count * rows.step);
    const [tallest, widest] = heat.rgb ? [0.1, 20] : [0.8, 6];
    const aspect = flat ? 3.5 : Math.min(Math.max(natural, tallest), widest);
    const across = Math.min(Math.max(Math.round(Math.sqrt((1.45 * amount) / aspect)), 1), amount);
    picture.style.setProperty("--os-aspect", aspect);
    picture.style.setProperty("--os-across", across);
    picture.style.setProperty("--os-down", Math.ceil(amount / across));
    put(
      picture,
      Array.from({ length: amount }, (_, i) => tile(cells, i, scale)),
    );
    const onchange = (event) => {
      clip = event.target.checked;
      draw();
      mark();
    };
    put(
      legend,
      !flat && [scale.lowLabel, html("span.ramp", { style: `background: ${scale.gradient}` }), scale.highLabel],
      scale.special.map((name) => [html("span.swatch", { style: `background: rgb(${NON_FINITE[name]})` }), name]),
      !flat &&
        scale.canClip &&
        html(
          "label",
          { title: "Let masks and the most extreme 1% saturate, so that the rest can be told apart" },
          html("input", { type: "checkbox", checked: clip, onchange }),
          "Clip outliers",
        ),
    );
    rest();
  }

  function mark() {
    const [tile, row, column] = heat.parts.map(({ axis, start, step }) =>
      axis === null ? 0 : Math.floor((cursor[axis] - start) / step),
    );
    const [, rows, columns] = heat.parts;
    marker.style.left = `${(100 * (column + 0.5)) / columns.count}%`;
    marker.style.top = `${(100 * (row + 0.5)) / rows.count}%`;
    marker.hidden = !cursor.some(Boolean);
    marker.dataset.flat = rows.axis === null;
    picture.children[heat.rgb ? 0 : tile]?.append(marker);
  }

  const element = html("div.heatmap", { role: "group", "aria-label": "Heatmap" }, picture, legend, readout);
  return {
    element,
    /**
     * @param {Heat | null} newHeat
     * @param {number[]} newCursor
     */
    update(newHeat, newCursor) {
      const changed = newHeat !== heat;
      [heat, cursor] = [newHeat, newCursor];
      element.hidden = !heat;
      if (heat && changed) draw();
      if (heat) mark();
    },
  };
}
