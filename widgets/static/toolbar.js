// The buttons that move a run, the backend menu, the timeline, and the iteration of each loop around the next op.

import { callsStrip } from "./calls.js";
import { button, html, icon, numberField, onEscape, put, redraw, set } from "./dom.js";
import { fillWindowButton } from "./frame.js";
import { timeline } from "./timeline.js";

const GROUPS = [
  [
    ["reverse", "Reverse", "reverse", "Go back to the previous breakpoint"],
    ["back", "Back", "back", "Go back one step"],
  ],
  [
    ["step", "Step", "step", "Run the next op, or enter its block"],
    ["over", "Over", "over", "Run the next op with all of its blocks"],
    ["out", "Out", "out", "Finish this block"],
  ],
  [
    ["continue", "Continue", "play", "Run until something stops the run"],
    ["pause", "Pause", "pause", "Stop after the op that is running"],
  ],
  [
    ["restart", "Restart", "restart", "Start again, keeping breakpoints"],
    ["feed_back", "Feed back", "repeat", "Start again with outputs as inputs"],
    ["undo", "Undo", "undo", "Take back the last edit, or bring back a recorded future that was dropped"],
  ],
];
const OCCASIONAL = ["feed_back", "undo"];
/** Most are pdb's letters. With Shift, Continue goes backwards. */
const KEYS = { s: "step", n: "over", o: "out", b: "back", c: "continue", C: "reverse", p: "pause" };

/** Keys count only while the focus is inside the widget, and then the notebook does not get them. */
function listenToKeys(link, buttons) {
  for (const [key, command] of Object.entries(KEYS)) {
    const name = key === key.toLowerCase() ? key.toUpperCase() : `Shift+${key}`;
    buttons[command].title += ` (${name})`;
    buttons[command].setAttribute("aria-keyshortcuts", name);
  }
  link.root.addEventListener("keydown", (event) => {
    const command = KEYS[event.shiftKey ? event.key?.toUpperCase() : event.key?.toLowerCase()];
    const typing = event.target.matches("input:not([type=checkbox]), select, textarea");
    if (!command || typing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    // A key that is held down must not run on after it is let go.
    if (!buttons[command].disabled) (event.repeat ? link.sendLatest : link.send)("command", { command });
  });
}

function backendMenu(link) {
  const name = html("span");
  const menu = html("div.menu", { role: "menu", "aria-label": "Backends", hidden: true });
  const open = (wanted) => {
    menu.hidden = !wanted;
    opener.setAttribute("aria-expanded", wanted);
    if (wanted) link.send("list_backends");
  };
  const opener = html(
    "button.button",
    { "aria-label": "Backend", "aria-haspopup": "menu", title: "What runs the ops", onclick: () => open(menu.hidden) },
    html("span.muted", {}, "on"),
    name,
    icon("down"),
  );
  const element = html("div.backend", { onkeydown: onEscape(menu, () => open(false)) }, opener, menu);
  document.addEventListener("pointerdown", (event) => event.composedPath().includes(element) || open(false), link);
  const option = (backend, chosen) => {
    const onclick = () => {
      open(false);
      link.send("switch_backend", { name: backend });
    };
    return html("button.option", { role: "menuitemradio", "aria-checked": String(chosen), onclick }, backend);
  };
  return {
    element,
    update({ backend, backends }) {
      put(name, backend);
      redraw(menu, [backend, backends], () =>
        backends ? backends.map((each) => option(each, each === backend)) : html("div.empty", {}, "Looking…"),
      );
    },
  };
}

function loopControl(link, { name, label }) {
  const go = (iteration) => link.sendLatest("iteration", { name, iteration });
  const number = numberField("Iteration", go);
  const nudge = (change) => () => {
    number.element.stepUp(change);
    number.element.dispatchEvent(new Event("change"));
  };
  const earlier = button("Previous iteration", nudge(-1), { icon: "back", bare: true });
  const later = button("Next iteration", nudge(1), { icon: "step", bare: true });
  const title = html("span.muted", { title: label }, label);
  return {
    element: html("div.loop", {}, title, "iteration", earlier, number.element, later),
    update({ iteration }) {
      number.show(iteration);
      if (!iteration && earlier.matches(":focus")) later.focus();
      earlier.disabled = !iteration;
    },
  };
}

/** One control for each loop around the next op. A control lasts as long as its loop, and so keeps what is typed. */
function loopControls(link) {
  const element = html("div.loops");
  let controls = [];
  return {
    element,
    update(loops) {
      redraw(
        element,
        loops.map(({ name }) => name),
        () => {
          controls = loops.map((loop) => loopControl(link, loop));
          return controls.map((control) => control.element);
        },
      );
      loops.forEach((loop, i) => controls[i].update(loop));
    },
  };
}

/** @type {import("./link.js").Panel} */
export function toolbar(link) {
  const buttons = {};
  const groups = GROUPS.map((group) =>
    html(
      "div.group",
      {},
      group.map(([command, label, icon, title]) => {
        buttons[command] = button(label, () => link.send("command", { command }), { icon, title });
        buttons[command].dataset.command = command;
        return buttons[command];
      }),
    ),
  );
  listenToKeys(link, buttons);
  const [backend, calls, line, loops] = [backendMenu(link), callsStrip(link), timeline(link), loopControls(link)];
  const fill = link.root.dataset.kind === "debugger" && fillWindowButton(link.root);
  const bar = html("div.buttons", { role: "toolbar", "aria-label": "Run" }, groups, backend.element, fill);
  return {
    element: html("div.toolbar", {}, bar, calls.element, line.element, loops.element),
    update(data, strip) {
      for (const [command, each] of Object.entries(buttons)) {
        const enabled = data.enabled.includes(command);
        if (each.disabled !== enabled) continue;
        // A disabled button loses the focus, and the next key would go to the notebook.
        if (!enabled && each.matches(":focus")) link.root.focus({ preventScroll: true });
        each.disabled = !enabled;
        each.hidden = each.disabled && OCCASIONAL.includes(command);
      }
      set(buttons.feed_back, "title", data.feedBack);
      backend.update(data);
      calls.update(data.call, strip);
      line.update(data);
      loops.update(data.loops);
    },
  };
}
