// A slice of a tensor as a picture: one tile or many, or a line for a single axis.

import { NON_FINITE, colorScale } from "./colors.js";
import { brief, html, put } from "./dom.js";
import { linePlot } from "./plots.js";

/**
 * @typedef {{axis: number | null, start: number, step: number, count: number}} Part
 * @typedef {{values: DataView, wide: boolean, parts: Part[]}} Heat the parts are tiles, rows and columns
 */

function decode({ values, wide }) {
  const bytes = values.buffer.slice(values.byteOffset, values.byteOffset + values.byteLength);
  return wide ? new Float64Array(bytes) : new Float32Array(bytes);
}

function paint(canvas, values, color) {
  const image = new ImageData(canvas.width, canvas.height);
  const pixels = image.data.fill(255);
  values.forEach((value, i) => {
    const rgb = color(value);
    for (let channel = 0; channel < 3; channel++) pixels[4 * i + channel] = rgb[channel];
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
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

  function tile(values, number, scale) {
    const [tiles, rows, columns] = heat.parts;
    const flat = rows.axis === null;
    const drawing = flat ? linePlot([values]) : html("canvas", { width: columns.count, height: rows.count });
    if (!flat) paint(drawing, values, scale.color);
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
      put(readout, `[${indexOf(places).join(", ")}]  ${brief(values[places[1] * columns.count + places[2]], 6)}`);
    };
    return html(
      "div.tile",
      { onpointermove, onpointerleave: rest, onclick: (event) => pick(indexOf(placesAt(event))) },
      drawing,
      tiles.axis !== null && html("span.tile-number", {}, tiles.start + number),
    );
  }

  function rest() {
    const thinned = heat.parts.filter(({ step }) => step > 1).map(({ axis, step }) => `1 in ${step} of axis ${axis}`);
    put(readout, thinned.length ? `Showing ${thinned.join(" and ")}` : "");
  }

  function draw() {
    const [tiles, rows, columns] = heat.parts;
    const values = decode(heat);
    const scale = colorScale(values, clip);
    const size = rows.count * columns.count;
    const flat = rows.axis === null;
    const aspect = flat ? 3.5 : Math.min(Math.max((columns.count * columns.step) / (rows.count * rows.step), 0.8), 6);
    const across = Math.min(Math.max(Math.round(Math.sqrt((1.45 * tiles.count) / aspect)), 1), tiles.count);
    picture.style.setProperty("--os-aspect", aspect);
    picture.style.setProperty("--os-across", across);
    picture.style.setProperty("--os-down", Math.ceil(tiles.count / across));
    put(
      picture,
      Array.from({ length: tiles.count }, (_, i) => tile(values.subarray(i * size, (i + 1) * size), i, scale)),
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
        values.length >= 400 &&
        html(
          "label",
          { title: "Let the most extreme 1% saturate, so that the rest can be told apart" },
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
    picture.children[tile]?.append(marker);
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
