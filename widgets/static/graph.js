// The graph panel: breadcrumbs, the drawing, and the buttons that move it.

import { button, html, put, redraw } from "./dom.js";
import { graphControls } from "./graph_controls.js";
import { Scene } from "./scene.js";
import { Viewport } from "./viewport.js";

/** @type {import("./link.js").Panel} */
export function graph(link) {
  const content = html("div.content");
  const frame = html(
    "div.canvas",
    { tabindex: 0, role: "group", "aria-label": "Graph" },
    html("div.sliding", {}, content),
  );
  const crumbs = html("nav.crumbs", { "aria-label": "Where the graph is" });
  const crumbBar = html("div.crumb-bar", {}, crumbs);
  const remark = html("div.remark");
  const viewport = new Viewport(frame, content, link.signal);
  const controls = graphControls(link);
  let scene = null;
  let attention = null;

  const tool = (label, icon, action) => button(label, action, { icon, bare: true });
  const tools = html(
    "div.graph-tools",
    {},
    tool("Show the next op", "target", () => link.send("follow")),
    tool("Fold everything", "fold", () => link.send("overview")),
    tool("Fit to the pane", "fit", () => scene && viewport.fit(scene.whole)),
    tool("Zoom out", "minus", () => viewport.zoom(0.8)),
    tool("Zoom in", "plus", () => viewport.zoom(1.25)),
    controls.menu,
  );

  function replaceScene(drawing, look) {
    const before = scene;
    const focused = frame.matches(":focus-within");
    scene = new Scene(drawing, (action, id) => link.send(action, { id, drawing: drawing.serial }));
    put(content, scene.sheets);
    if (focused) frame.focus({ preventScroll: true });
    const shared = (id) => before?.drawing.block === drawing.block && before.boxes.has(id) && scene.boxes.has(id);
    const anchor = look.anchors.find(shared);
    if (anchor) viewport.keep(before.boxes.get(anchor), scene.boxes.get(anchor));
    else viewport.open(scene.whole, scene.boxes.get(look.focus));
  }

  function update(look, drawing) {
    redraw(crumbs, look.crumbs, (items) =>
      items.map(({ label, to }) => html("button.crumb", { title: label, onclick: () => link.send("go", to) }, label)),
    );
    put(remark, look.remark);
    if (!drawing.nodes || look.drawing !== drawing.serial) return;
    if (scene?.drawing.serial !== drawing.serial) replaceScene(drawing, look);
    scene.restyle(look);
    controls.update(look);
    const key = `${look.attention} ${look.focus} ${drawing.serial}`;
    const box = scene.boxes.get(look.focus);
    if (key !== attention && box && !look.held) viewport.reveal(scene.whole, box);
    attention = key;
  }
  return {
    element: html("div.fill", {}, crumbBar, html("div.stage", {}, frame, controls.overlay, remark, tools)),
    update,
  };
}
