// Pan and zoom.

import { drag, onResize } from "./dom.js";

const MARGIN = 36;

/** @typedef {{x: number, y: number, width: number, height: number}} Box in the drawing's own units */

export class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  #width = 0;
  #height = 0;
  /** What to do once the frame has a size, which it lacks while it is off the page. */
  #pending = null;
  /** What was last brought into sight, unless the user has moved on since. It stays in sight if the frame shrinks. */
  #revealed = null;

  /**
   * @param {HTMLElement} frame
   * @param {HTMLElement} content
   * @param {AbortSignal} signal
   */
  constructor(frame, content, signal) {
    this.frame = frame;
    this.content = content;
    frame.addEventListener("pointerdown", (event) => this.#pan(event));
    frame.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    frame.addEventListener("keydown", (event) => this.#key(event));
    // Focus on a node that is out of sight would scroll the frame, behind the back of the transform.
    frame.addEventListener("scroll", () => frame.scrollTo(0, 0));
    onResize(frame, signal, ([{ contentRect }]) => {
      if (!contentRect.width) return;
      if (this.#width) this.moveTo(this.x + (contentRect.width - this.#width) / 2, this.y, this.scale);
      const shrunk = contentRect.height < this.#height;
      [this.#width, this.#height] = [contentRect.width, contentRect.height];
      if (shrunk && this.#revealed) this.reveal(...this.#revealed, false);
      this.#pending?.();
      this.#pending = null;
    });
  }

  moveTo(x, y, scale, smooth = false) {
    Object.assign(this, { x, y, scale });
    // While it slides, the parent is a layer that is not painted again. Scaling that would blur it.
    const { style } = this.content.parentElement;
    style.transition = smooth ? "" : "none";
    style.transform = `translate(${[x, y].map((offset) => `${Math.round(offset * devicePixelRatio) / devicePixelRatio}px`)})`;
    this.content.style.transform = `scale(${scale})`;
  }

  zoom(factor, x = this.#width / 2, y = this.#height / 2) {
    const scale = Math.min(Math.max(this.scale * factor, 0.04), 3);
    const change = scale / this.scale;
    this.moveTo(x - (x - this.x) * change, y - (y - this.y) * change, scale);
  }

  /** @param {Box} whole */
  fit(whole) {
    const scale = Math.min((this.#width - MARGIN) / whole.width, (this.#height - MARGIN) / whole.height, 1.2);
    this.moveTo((this.#width - whole.width * scale) / 2, (this.#height - whole.height * scale) / 2, scale);
  }

  /**
   * Open a drawing at a size that can be read, with `box` in sight.
   * @param {Box} whole
   * @param {Box | undefined} box
   */
  open(whole, box) {
    if (!this.#width) return void (this.#pending = () => this.open(whole, box));
    const scale = Math.min(Math.max((this.#width - MARGIN) / whole.width, 0.85), 1);
    const top = Math.max((this.#height - whole.height * scale) / 2, MARGIN / 2);
    this.moveTo((this.#width - whole.width * scale) / 2, top, scale);
    if (box) this.reveal(whole, box, false);
  }

  /** Move only if `box` is near the border or beyond it, and then leave most room below, where the run goes on. */
  reveal(whole, box, smooth = true) {
    if (!this.#width) return this.open(whole, box);
    this.#revealed = [whole, box];
    const { scale } = this;
    const along = (offset, start, size, extent, room, share) => {
      const [low, high] = [offset + start * scale, offset + (start + size) * scale];
      if (low >= MARGIN / 2 && high <= room - MARGIN) return offset;
      const wanted = Math.max((room - size * scale) * share, MARGIN / 2) - start * scale;
      const slack = room - extent * scale;
      return slack > MARGIN ? slack / 2 : Math.min(Math.max(wanted, slack - MARGIN), MARGIN / 2);
    };
    const x = along(this.x, box.x, box.width, whole.width, this.#width, 0.5);
    const y = along(this.y, box.y, box.height, whole.height, this.#height, 0.4);
    if (x !== this.x || y !== this.y) this.moveTo(x, y, scale, smooth);
  }

  /** After a new layout, put the top of `now` where the top of `before` was. */
  keep(before, now) {
    const shift = before.x + before.width / 2 - now.x - now.width / 2;
    this.moveTo(this.x + shift * this.scale, this.y + (before.y - now.y) * this.scale, this.scale);
  }

  #pan(down) {
    if (down.button !== 0) return;
    this.#revealed = null;
    const [x, y] = [this.x - down.clientX, this.y - down.clientY];
    const move = ({ clientX, clientY }) => {
      // While the class is set the drawing takes no pointer events, so a drag never ends as a click on a node.
      if (Math.hypot(clientX - down.clientX, clientY - down.clientY) > 4) this.frame.classList.add("os-panning");
      if (this.frame.classList.contains("os-panning")) this.moveTo(x + clientX, y + clientY, this.scale);
    };
    drag(down, move, () => setTimeout(() => this.frame.classList.remove("os-panning")));
  }

  #wheel(event) {
    const zooming = event.ctrlKey || event.metaKey;
    // Until the graph has been clicked, the wheel scrolls the notebook.
    if (!zooming && !this.frame.matches(":focus-within")) return;
    event.preventDefault();
    const unit = event.deltaMode ? 16 : 1;
    if (!zooming) return this.moveTo(this.x - event.deltaX * unit, this.y - event.deltaY * unit, this.scale);
    const { left, top } = this.frame.getBoundingClientRect();
    const amount = Math.min(Math.max(event.deltaY * unit, -25), 25);
    this.zoom(Math.exp(-amount / 120), event.clientX - left, event.clientY - top);
  }

  #key(event) {
    const move = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
    if (!move) return;
    event.preventDefault();
    this.moveTo(this.x + move[0], this.y + move[1], this.scale, true);
  }
}
