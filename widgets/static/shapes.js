// The SVG of a laid-out graph. It is built once for each layout; graph.js then only restyles it.
// No shape has a transform: the browser goes through all those that do for every frame of the page.

import { svg } from "./dom.js";

const HEAD = 26;
const ROW = 16;
const FONT = '-apple-system, BlinkMacSystemFont, "Segoe UI", "Liberation Sans", Arial, sans-serif';
const ruler = document.createElement("canvas").getContext("2d");

const widths = new Map();

/** @param {string} font a weight and a size */
export function textWidth(text, font) {
  const key = `${font} ${text}`;
  if (!widths.has(key)) {
    if (widths.size > 10000) widths.clear();
    ruler.font = `${font} ${FONT}`;
    widths.set(key, ruler.measureText(text).width);
  }
  return widths.get(key);
}

function label(selector, text, font, room, attributes) {
  let fitted = text;
  for (let keep = text.length - 1; keep > 0 && textWidth(fitted, font) > room; keep--) {
    fitted = `${text.slice(0, keep)}…`;
  }
  return svg(selector, { style: `font: ${font} ${FONT}`, ...attributes }, fitted);
}

/** The attributes of a shape that acts as a button. */
function pressable(name, action) {
  const press = (event) => {
    event.stopPropagation();
    event.preventDefault();
    action();
  };
  const onkeydown = (event) => ["Enter", " "].includes(event.key) && press(event);
  return { role: "button", tabindex: 0, "aria-label": name, onclick: press, onkeydown };
}

/**
 * @param {{id: string, kind: string, title: string, name: string, rows: string[][], family: string, box: object}} node
 * @param {(action: string, id: string) => void} act
 */
export function nodeShape(node, act) {
  const { x, y, width, height } = node.box;
  const { kind, rows, name } = node;
  const at = (across, down) => ({ x: x + across, y: y + down });
  const sign = svg("text.sign", at(width - 8, 17.5));
  const progress = svg("rect.progress", { ...at(8, height - 5), height: 2, rx: 1 });
  const inset = kind === "group" ? 22 : 10;
  const title =
    kind === "port"
      ? label("text.title", node.title, "11px", width - 12, at(width / 2, 17))
      : label("text.title", node.title, "600 12px", width - inset - 21, at(inset, 17.5));
  const corner = rows.length ? 0 : 6;
  const head = `M${x} ${y + 6}q0-6 6-6h${width - 12}q6 0 6 6V${y + HEAD - corner}q0 ${corner} ${-corner} ${corner}H${x + corner}q${-corner} 0 ${-corner} ${-corner}z`;
  const description = { op: `${node.title} ${name}`, group: `Unfold ${name}`, port: `Variable ${name}` }[kind];
  const card = { ...node.box, rx: kind === "port" ? 13 : 6 };
  const body = svg(
    "g.body",
    pressable(description, () => act(kind === "group" ? "unfold" : "pick", node.id)),
    svg("title", {}, kind === "group" ? `${name}\nClick to unfold` : name),
    svg("rect.halo", { ...at(-4, -4), width: width + 8, height: height + 8, rx: card.rx + 4 }),
    kind === "group" && svg("rect.stack", { ...card, ...at(3, 3) }),
    svg("rect.card", card),
    kind !== "port" && svg("path.cap", { d: head }),
    kind === "group" && [svg("path.chevron", { d: `M${x + 10} ${y + 9}l4 4-4 4` }), progress],
    svg("rect.outline", card),
    title,
    sign,
    rows.map(([left, right], i) => {
      const down = HEAD + ROW * i + (kind === "group" ? 12 : 14.5);
      const room = width - 24 - textWidth(right, "10.5px");
      return [
        label("text.detail", left, "10.5px", room, at(10, down)),
        label("text.detail.end", right, "10.5px", width - 20, at(width - 8, down)),
      ];
    }),
  );
  const dot = svg(
    "g.stop-dot",
    kind === "op" ? pressable(`Breakpoint on ${name}`, () => act("toggle_breakpoint", node.id)) : {},
    svg("title", {}, kind === "op" ? "Set or remove a breakpoint" : "There is a breakpoint inside"),
    svg("circle.disc", { cx: x - 3, cy: y + 13, r: 5.5 }),
    svg("circle.reach", { cx: x - 3, cy: y + 13, r: 10 }),
  );
  const badge = svg("text.badge", at(width / 2 - 7, -6));
  const reason = svg("title");
  const element = svg(
    "g.node",
    { "data-kind": kind, "data-family": node.family, "data-name": name },
    body,
    kind !== "port" && dot,
    svg("g", {}, reason, badge),
  );
  return { element, body, sign, progress, badge, reason, dot };
}

/** An unfolded group: its frame lies under the edges, and its title over them. */
export function clusterShape({ id, title, box }, act) {
  const { x, y } = box;
  const width = Math.min(textWidth(title, "600 11px") + 28, box.width);
  return {
    frame: svg("rect.cluster", { ...box, rx: 9 }),
    title: svg(
      "g.cluster-title",
      pressable(`Fold ${title}`, () => act("fold", id)),
      svg("title", {}, "Click to fold"),
      svg("rect", { x, y, width, height: 22, rx: 9 }),
      svg("path.chevron", { d: `M${x + 8} ${y + 10}l4 4 4-4` }),
      label("text", title, "600 11px", width - 24, { x: x + 21, y: y + 15.5 }),
    ),
  };
}

/** @param {{points: number[][], name: string}} edge a Bézier curve's points, and then the arrow's tip */
export function edgeShape({ points, name }, pick) {
  const [[baseX, baseY], [tipX, tipY]] = points.slice(-2);
  const d = `M${points[0]}C${points.slice(1, -1).join(" ")}`;
  const angle = Math.atan2(tipY - baseY, tipX - baseX);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  const barbs = [3, -3].map((side) => [tipX - 7 * cos - side * sin, tipY - 7 * sin + side * cos]);
  const element = svg(
    "g.edge",
    { "data-name": name, "data-long": Math.abs(tipY - points[0][1]) > 600, onclick: pick },
    svg("title", {}, name),
    svg("path.reach", { d }),
    svg("path.line", { d }),
    svg("path.arrow", { d: `M${tipX} ${tipY}L${barbs.join(" ")}z` }),
  );
  const text = svg("text.edge-label", { style: `font: 10px ${FONT}`, onclick: pick });
  return { element, text, anchors: anchors(points) };
}

/** Places along the start of an edge where its label might go, best first. */
function anchors(points) {
  const found = [];
  let travelled = 0;
  let last = points[0];
  for (let i = 0; i + 4 < points.length && found.length < 4; i += 3) {
    for (let step = 1; step <= 24; step++) {
      const [t, u] = [step / 24, 1 - step / 24];
      const weights = [u * u * u, 3 * u * u * t, 3 * u * t * t, t * t * t];
      const point = [0, 1].map((axis) => weights.reduce((sum, w, k) => sum + w * points[i + k][axis], 0));
      travelled += Math.abs(point[1] - last[1]);
      last = point;
      if (travelled >= 12 + 18 * found.length) found.push(point);
    }
  }
  return found.length ? found.slice(0, 4) : [last];
}
