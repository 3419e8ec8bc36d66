// What lies over the graph: the filters and offers, the legend, and the menu of colours and exports.

import { button, choice, html, onEscape, redraw } from "./dom.js";

const MEASURES = [
  ["", "op type"],
  ["time", "time"],
  ["memory", "memory"],
  ["range", "range"],
  ["error", "error"],
  ["introduced", "error introduced"],
];
const MAX_SIDE = 16000;
const MAX_PIXELS = 16e6;

/** VS Code saves a file only from a link that is in the document. */
function save(blob, name) {
  const href = URL.createObjectURL(blob);
  const anchor = document.body.appendChild(html("a", { href, download: name, hidden: true }));
  anchor.click();
  anchor.remove();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** At twice the size, or as large as browsers let a canvas be. */
async function toPng(text) {
  const image = html("img", { src: `data:image/svg+xml;charset=utf-8,${encodeURIComponent(text)}` });
  await image.decode();
  const { naturalWidth: width, naturalHeight: height } = image;
  const scale = Math.min(2, MAX_SIDE / Math.max(width, height), Math.sqrt(MAX_PIXELS / (width * height)));
  const canvas = html("canvas", { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

/** @param {import("./link.js").Link} link */
export function graphControls(link) {
  const chips = html("div.graph-chips");
  const legend = html("div.graph-legend", { role: "group", "aria-label": "Legend" });
  const options = html("div.menu", { hidden: true });
  /** The exports that this page has asked for. Another page, or this one after a reload, must not save them. */
  const asked = new Map();

  const show = (shown) => {
    options.hidden = !shown;
    opener.setAttribute("aria-expanded", shown);
  };
  const opener = button("View", () => show(options.hidden), { icon: "up", title: "Colours, filters and export" });
  const menu = html("div.graph-options", { onkeydown: onEscape(options, () => show(false)) }, opener, options);
  const closeFromOutside = (event) => event.composedPath().includes(menu) || show(false);
  document.addEventListener("pointerdown", closeFromOutside, { signal: link.signal, capture: true });
  show(false);

  const exporter = (format) =>
    button(format.toUpperCase(), () => {
      const ticket = Math.random();
      asked.set(ticket, format);
      link.send("export", { format, ticket });
      show(false);
    });

  async function receive({ text, ticket }) {
    const format = asked.get(ticket);
    asked.delete(ticket);
    link.send("saved");
    save(format === "png" ? await toPng(text) : new Blob([text]), `graph.${format}`);
  }

  function update(look) {
    redraw(chips, [look.filters, look.offers], ([filters, offers]) => [
      filters.map(({ label, action, args }) => button(label, () => link.send(action, args), { icon: "close" })),
      offers.map(({ label, action, args }) => button(label, () => link.send(action, args))),
    ]);
    redraw(legend, look.legend, (data) => {
      if (!data) return null;
      const ends = html("div.graph-ends", {}, html("span", {}, data.low), html("span", {}, data.high));
      const scale = data.high !== "" && [html("div.graph-ramp", { title: "A logarithmic scale" }), ends];
      return [html("b", {}, data.title), scale, html("div.muted", {}, data.note)];
    });
    redraw(options, look.options, ({ measure, withoutShapes }) => [
      html(
        "div.controls",
        {},
        html("span", {}, "Colour by"),
        choice("Colour by", MEASURES, measure, (measure) => link.send("colour_by", { measure })),
      ),
      html(
        "label.controls",
        {},
        html("span", {}, "Hide shape arithmetic"),
        html("input", {
          type: "checkbox",
          checked: withoutShapes,
          onchange: ({ target }) => link.send("hide_shapes", { hidden: target.checked }),
        }),
      ),
      html("div.controls", {}, html("span", {}, "Export as"), ["svg", "png", "dot"].map(exporter)),
    ]);
    if (asked.has(look.file?.ticket)) receive(look.file);
  }
  return { overlay: html("div.overlay", {}, chips, legend), menu, update };
}
