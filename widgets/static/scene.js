// One layout of the graph on the page, and the restyling that follows each step.

import { SIGNS, put, set, svg } from "./dom.js";
import { clusterShape, edgeShape, nodeShape, textWidth } from "./shapes.js";

const SHEET = 16;
const SELDOM = ["findings", "compared", "heat", "legend", "paired", "selected", "lit", "breakpoints", "badges"];

function write(element, text) {
  put(element, text || null);
}

/** The browser lays out and paints an `svg` as a whole, so a step is quicker when each holds only a few shapes. */
function sheets(shapes) {
  return Array.from({ length: Math.ceil(shapes.length / SHEET) }, (_, i) =>
    svg("svg", { role: "none", width: 1, height: 1 }, shapes.slice(i * SHEET, (i + 1) * SHEET)),
  );
}

function overlap(a, b) {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}

export class Scene {
  #look = null;
  #rest = "";
  #badges = [];

  /**
   * @param {{nodes: object[], clusters: object[], edges: object[], size: number[]}} drawing
   * @param {(action: string, id: string | number) => void} act
   */
  constructor(drawing, act) {
    this.drawing = drawing;
    this.whole = { x: 0, y: 0, width: drawing.size[0], height: drawing.size[1] };
    this.boxes = new Map([...drawing.nodes, ...drawing.clusters].map(({ id, box }) => [id, box]));
    this.nodes = drawing.nodes.map((node) => nodeShape(node, act));
    this.edges = drawing.edges.map((edge, i) => edgeShape(edge, () => act("pick_edge", i)));
    const clusters = drawing.clusters.map((cluster) => clusterShape(cluster, act));
    this.sheets = [
      clusters.map(({ frame }) => frame),
      this.edges.map(({ element }) => element),
      clusters.map(({ title }) => title),
      this.edges.map(({ text }) => text),
      this.nodes.map(({ element }) => element),
    ].flatMap(sheets);
  }

  /** @param {object} look for each node and edge, what the run has made of it */
  restyle(look) {
    const before = this.#look;
    this.#look = look;
    // A step changes little but a few states and labels, so the rest is compared as a whole.
    const rest = JSON.stringify(SELDOM.map((key) => look[key]));
    const all = rest !== this.#rest;
    this.#rest = rest;
    this.drawing.nodes.forEach(({ id }, i) => {
      if (all || look.states[i] !== before.states[i] || look.progress[id] !== before.progress[id]) this.#restyleNode(i);
    });
    const lit = new Set(look.lit?.edges);
    const reselected = new Set([...look.selectedEdges, ...(before?.selectedEdges ?? [])]);
    this.edges.forEach(({ element }, i) => {
      if (!all && look.written[i] === before.written[i] && !reselected.has(i)) return;
      set(element, "data-written", look.written[i]);
      set(element, "data-selected", look.selectedEdges.includes(i));
      set(element, "data-lit", look.lit ? lit.has(i) : "");
    });
    if (all || look.labels.some((label, i) => label !== before.labels[i])) this.#placeLabels(look.labels);
  }

  #restyleNode(i) {
    const look = this.#look;
    const { element, body, sign, progress, badge, reason, dot } = this.nodes[i];
    const { id, box, kind } = this.drawing.nodes[i];
    const state = look.states[i] ?? "";
    set(element, "data-state", state);
    const finding = look.findings[id];
    const compared = look.compared[id];
    const [share, figure] = look.heat[id] ?? [];
    set(body, "aria-description", [state, finding?.message, compared, figure].filter(Boolean).join(". "));
    set(element, "data-finding", finding?.severity ?? "");
    set(element, "data-compared", compared ?? "");
    set(element, "data-paired", look.paired.includes(id));
    set(element, "data-heat", !look.legend ? "" : share > 0.6 ? "dark" : "pale");
    set(element, "style", look.legend ? `--os-share: ${100 * (share ?? 0)}%` : null);
    set(element, "data-selected", id === look.selected);
    set(element, "data-lit", look.lit?.nodes.includes(id) ?? "");
    set(element, "data-breakpoint", look.breakpoints[id] ?? "");
    if (kind === "op") set(dot, "aria-pressed", id in look.breakpoints);
    if (kind === "group") set(progress, "width", (look.progress[id] ?? 0) * (box.width - 16));
    write(sign, state === "blocked" ? "‖" : SIGNS[state]);
    this.#badges[i] = [finding?.badge, compared, look.badges[id], figure].filter(Boolean).join(" · ");
    write(badge, this.#badges[i]);
    write(reason, finding?.message);
  }

  /** Graphviz leaves no room for labels, which come and go with the run. One that would cover another is left out. */
  #placeLabels(labels) {
    const taken = this.drawing.nodes.flatMap(({ box }, i) => {
      const width = this.#badges[i] && textWidth(this.#badges[i], "700 10px");
      return width ? [box, { x: box.x + box.width / 2 - 7 - width, y: box.y - 15, width, height: 11 }] : box;
    });
    const named = new Set();
    this.edges.forEach(({ text, anchors }, i) => {
      const { name } = this.drawing.edges[i];
      let place = null;
      if (labels[i] && !named.has(name)) {
        const width = textWidth(labels[i], "10px");
        const places = anchors.flatMap(([x, y]) =>
          [x + 6, x - 6 - width].map((x) => ({ x, y: y - 5, width, height: 11 })),
        );
        place = places.find((box) => !taken.some((other) => overlap(box, other)));
      }
      write(text, place ? labels[i] : "");
      if (!place) return;
      taken.push(place);
      named.add(name);
      set(text, "x", place.x);
      set(text, "y", place.y + 9);
    });
  }
}
