// The run as a line that can be dragged, with marks where something happened.

import { count, drag, html, put, redraw } from "./dom.js";

/** @type {import("./link.js").Panel} */
export function timeline(link) {
  const recorded = html("div.recorded");
  const elapsed = html("div.elapsed");
  const thumb = html("div.thumb");
  const marks = html("div.marks");
  const counter = html("span.counter");
  let data = { position: 0, extent: 1 };
  /** While the thumb is held it follows the hand, on a scale that stays put, however far behind the session is. */
  let held = null;

  const percent = (position, extent) => `${(100 * position) / Math.max(extent, 1)}%`;
  function place() {
    const { position, extent } = held ?? data;
    elapsed.style.width = thumb.style.left = percent(position, extent);
    put(counter, `${count(position)} / ${count(extent)}${data.open ? "+" : ""}`);
  }

  function onpointerdown(down) {
    if (down.button !== 0) return;
    const { extent } = data;
    const follow = ({ clientX }) => {
      const { left, width } = track.getBoundingClientRect();
      const position = Math.round(extent * Math.min(Math.max((clientX - left) / width, 0), 1));
      if (position !== held?.position) link.sendLatest("seek", { position });
      held = { position, extent };
      place();
    };
    follow(down);
    drag(down, follow, () => {
      held = null;
      setTimeout(place, 500); // The session may have stopped short of where the thumb was let go.
    });
  }

  /** Where the last key asked to go, until that is answered. The next key counts from there. */
  let asked = null;

  async function onkeydown(event) {
    const [position, { extent }] = [asked ?? data.position, data];
    const wanted = { ArrowLeft: position - 1, ArrowRight: position + 1, Home: 0, End: extent }[event.key];
    if (wanted === undefined) return;
    event.preventDefault();
    asked = Math.min(Math.max(wanted, 0), data.open ? Infinity : extent);
    await link.sendLatest("seek", { position: asked });
    asked = null;
  }

  const slider = { role: "slider", tabindex: 0, "aria-label": "Timeline", "aria-valuemin": 0 };
  const track = html("div.track", { ...slider, onpointerdown, onkeydown }, recorded, elapsed, thumb);
  return {
    element: html("div.timeline", {}, html("div.line-of-time", {}, marks, track), counter),
    update(newData) {
      data = newData;
      track.setAttribute("aria-valuenow", data.position);
      track.setAttribute("aria-valuemax", data.extent);
      recorded.style.width = percent(data.recorded, data.extent);
      place();
      redraw(marks, [data.marks, data.extent], ([items, extent]) =>
        items.map(({ position, kind, text }) =>
          html("button.mark", {
            "data-kind": kind,
            title: text,
            "aria-label": text,
            style: `left: ${percent(position, extent)}`,
            onclick: () => link.send("seek", { position }),
          }),
        ),
      );
    },
  };
}
