// The entry point: arranges the panels that a widget has.

import { callsPlot } from "./calls.js";
import { channels } from "./channels.js";
import { comparison } from "./comparison.js";
import { html, put } from "./dom.js";
import { feedFetch } from "./feed_fetch.js";
import { findings } from "./findings.js";
import { frame } from "./frame.js";
import { graph } from "./graph.js";
import { Kernel } from "./kernel.js";
import { connect } from "./link.js";
import { op } from "./op.js";
import { split, tabs } from "./panes.js";
import { profile } from "./profile.js";
import { queue } from "./queue.js";
import { scope } from "./scope.js";
import { search } from "./search.js";
import { status } from "./status.js";
import { stops } from "./stops.js";
import { tensor } from "./tensor.js";
import { toolbar } from "./toolbar.js";

const PANELS = {
  toolbar,
  status,
  graph,
  search,
  queue,
  scope,
  feed_fetch: feedFetch,
  stops,
  profile,
  findings,
  comparison,
  channels,
  op,
  calls_plot: callsPlot,
  tensor,
};
const TABS = {
  queue: "Ready queue",
  scope: "Scope",
  feed_fetch: "Feed/fetch",
  stops: "Breakpoints",
  profile: "Profile",
  findings: "Findings",
  comparison: "Comparison",
  channels: "Channels",
};
/** These need more of the height than a list of short rows does. */
const TALL_TABS = ["findings", "comparison", "feed_fetch"];

export function render({ model, el }) {
  const shown = new AbortController();
  const kind = model.get("_kind");
  const { root, banner, showSilence } = frame(kind, `opstep ${TABS[kind] ?? kind}`, shown.signal);
  const mount = connect(model, new Kernel(model, shown.signal, showSilence), root);
  const panel = (view) => mount(view, PANELS[view]);
  const inspector = () => html("div.inspector", {}, panel("op"), panel("calls_plot"), panel("tensor"));
  const drawing = () => html("div.drawing", {}, panel("graph"), panel("search"));
  const arrangements = {
    debugger: () => {
      const pages = Object.entries(TABS).map(([view, label]) => ({ view, label, element: panel(view) }));
      const lists = mount(
        "tabs",
        tabs(pages, (view) => left.use(TALL_TABS.includes(view) ? "tall" : "usual")),
      );
      const left = split("column", drawing(), lists, { usual: 0.7, tall: 0.42 });
      return [panel("toolbar"), split("row", left.element, inspector(), { usual: 0.58 }).element];
    },
    graph: drawing,
    inspector,
  };
  el.append(put(root, banner, arrangements[kind]?.() ?? panel(kind), panel("status")));
  return () => {
    shown.abort();
    root.remove();
  };
}
