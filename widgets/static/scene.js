// One layout of the graph on the page, and the restyling that follows each step.

import { SIGNS, svg } from "./dom.js";
import { clusterShape, edgeShape, nodeShape, textWidth } from "./shapes.js";

function set(element, name, value) {
  if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function overlap(a, b) {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}

export class Scene {
  #labels = "";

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
    this.element = svg(
      "g",
      {},
      clusters.map(({ frame }) => frame),
      this.edges.map(({ element }) => element),
      clusters.map(({ title }) => title),
      this.edges.map(({ text }) => text),
      this.nodes.map(({ element }) => element),
    );
  }

  /** @param {object} look for each node and edge, what the run has made of it */
  restyle(look) {
    this.nodes.forEach(({ element, body, sign, progress, badge, reason, dot }, i) => {
      const { id, box, kind } = this.drawing.nodes[i];
      const state = look.states[i] ?? "";
      set(element, "data-state", state);
      const finding = look.findings[id];
      const [share, figure] = look.heat[id] ?? [];
      set(body, "aria-description", [state, finding?.message, figure].filter(Boolean).join(". "));
      set(element, "data-finding", finding?.severity ?? "");
      set(element, "data-paired", look.paired.includes(id));
      set(element, "data-heat", !look.legend ? "" : share > 0.6 ? "dark" : "pale");
      set(element, "style", look.legend ? `--os-share: ${100 * (share ?? 0)}%` : "");
      set(element, "data-selected", id === look.selected);
      set(element, "data-lit", look.lit?.nodes.includes(id) ?? "");
      set(element, "data-breakpoint", look.breakpoints[id] ?? "");
      if (kind === "op") set(dot, "aria-pressed", id in look.breakpoints);
      if (kind === "group") set(progress, "width", (look.progress[id] ?? 0) * (box.width - 16));
      write(sign, state === "blocked" ? "‖" : (SIGNS[state] ?? ""));
      write(badge, [finding?.badge, look.badges[id], figure].filter(Boolean).join(" · "));
      write(reason, finding?.message ?? "");
    });
    const [lit, selected] = [new Set(look.lit?.edges), new Set(look.selectedEdges)];
    this.edges.forEach(({ element }, i) => {
      set(element, "data-written", look.written[i]);
      set(element, "data-selected", selected.has(i));
      set(element, "data-lit", look.lit ? lit.has(i) : "");
    });
    const badges = this.nodes.map(({ badge }) => badge.textContent);
    const labels = [...look.labels, ...badges].join("\n");
    if (this.#labels !== labels) this.#placeLabels(look.labels, badges);
    this.#labels = labels;
  }

  /** Graphviz leaves no room for labels, which come and go with the run. One that would cover another is left out. */
  #placeLabels(labels, badges) {
    const taken = this.drawing.nodes.flatMap(({ box }, i) => {
      const width = badges[i] && textWidth(badges[i], "700 10px");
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
