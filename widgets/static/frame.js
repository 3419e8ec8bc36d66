// The box around a widget's panels: it keeps its keys, can fill the window, and says when the kernel is silent.

import { button, html, put, set } from "./dom.js";

const SILENCES = {
  "": null,
  slow: "The kernel has not answered. It is busy, or it has been restarted and the cell must be run again.",
  gone: "The kernel has restarted or stopped, so this is only a picture. Run the cell again.",
};

/** Only the key that saves the notebook gets out. */
function keepKeys(root, signal) {
  const saves = (event) => (event.ctrlKey || event.metaKey) && event.key === "s";
  // Jupyter sees a key first, and takes it unless the very element that has the focus says no.
  const claim = (event) => {
    const path = event.composedPath();
    if (path.includes(root)) set(path[0], "data-lm-suppress-shortcuts", saves(event) ? null : "true");
  };
  window.addEventListener("keydown", claim, { capture: true, signal });
  // VS Code and marimo act on every key that propagates.
  for (const type of ["keydown", "keyup"]) {
    root.addEventListener(type, (event) => saves(event) || event.stopPropagation());
  }
}

/**
 * @param {string} kind
 * @param {string} name
 * @param {AbortSignal} signal
 */
export function frame(kind, name, signal) {
  const root = html("div", { class: "opstep", "data-kind": kind, tabindex: -1, role: "group", "aria-label": name });
  const banner = html("div.silence", { role: "alert" });
  keepKeys(root, signal);
  function showSilence(silence) {
    if (silence === "slow" && root.dataset.silence === "gone") return;
    set(root, "data-silence", silence || null);
    put(banner, SILENCES[silence]);
    for (const part of root.children) part.inert = silence === "gone" && part !== banner;
    if (silence === "gone") root.removeAttribute("popover");
  }
  return { root, banner, showSilence };
}

/**
 * A popover lies above the whole page, whatever clips or contains the cell.
 * @param {HTMLElement} root
 */
export function fillWindowButton(root) {
  const fill = (wanted) => {
    root.parentElement.style.minHeight = wanted ? `${root.offsetHeight}px` : "";
    set(root, "popover", wanted ? "manual" : null);
    if (wanted) root.showPopover();
    set(element, "aria-pressed", wanted);
  };
  const options = { icon: "expand", bare: true, title: "Fill the window (Esc goes back)" };
  const element = button("Fill the window", () => fill(!root.popover), options);
  root.addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape" && root.popover && !target.matches("input")) fill(false);
  });
  return element;
}
