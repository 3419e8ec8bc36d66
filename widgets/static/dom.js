// Building elements. Strings always become text nodes, so a model's names can never be taken for markup.

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */

const ICONS = {
  back: "M10.5 3 5.5 8l5 5",
  step: "M5.5 3l5 5-5 5",
  over: "M2 9.5a6 6 0 0 1 11.5-1.5M14 4v4.3H9.7M8 12.5v.1",
  out: "M8 10V2.5M4.8 5.5 8 2.3l3.2 3.2M8 13.5v.1",
  play: "M4.5 3v10l8.5-5z",
  reverse: "M11.5 3v10L3 8z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  restart: "M3.2 6.5A5 5 0 1 1 3.5 10.3M2.8 2.8v3.9h3.9",
  repeat: "M2.5 8V7a2.5 2.5 0 0 1 2.5-2.5h8M11 2.5l2 2-2 2M13.5 8v1a2.5 2.5 0 0 1-2.5 2.5H3M5 9.5l-2 2 2 2",
  undo: "M5.5 3 2.5 6l3 3M3 6h7a3.5 3.5 0 0 1 0 7H7",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  target: "M8 1.5v3M8 11.5v3M1.5 8h3M11.5 8h3M8 3.5a4.5 4.5 0 1 0 .01 0",
  fold: "M4.5 2.5 8 6l3.5-3.5M4.5 13.5 8 10l3.5 3.5",
  expand: "M9.5 2.5h4v4M13.5 2.5 9 7M6.5 13.5h-4v-4M2.5 13.5 7 9",
  close: "M4 4l8 8M12 4l-8 8",
  down: "M4 6l4 4 4-4",
  up: "M4 10l4-4 4 4",
};

/** The sign of each state of an op, so that none is told by colour alone. */
export const SIGNS = { done: "✓", next: "▶", ready: "▷", waiting: "", failed: "✕", running: "↳" };

/** By element, its listeners by event type. They are kept apart so that `patch` can hand them to another element. */
const listeners = new WeakMap();

function dispatch(event) {
  listeners.get(event.currentTarget)?.[event.type]?.(event);
}

function listen(element, handlers) {
  listeners.set(element, handlers);
  for (const type in handlers) element.addEventListener(type, dispatch);
}

function nodes(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

function fill(element, attributes, children) {
  let handlers;
  for (const name in attributes) {
    const value = attributes[name];
    if (name.startsWith("on")) (handlers ??= {})[name.slice(2)] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (handlers) listen(element, handlers);
  if (children.length) element.append(...nodes(children));
  return element;
}

/**
 * Replace an element's children.
 * @param {Element} element
 * @param {...Child} children
 */
export function put(element, ...children) {
  const wanted = nodes(children);
  const { length } = element.childNodes;
  const same = length === wanted.length && wanted.every((child, i) => child === element.childNodes[i].nodeValue);
  if (same) return element;
  const isText = length === 1 && wanted.length === 1 && typeof wanted[0] === "string";
  if (isText && element.firstChild.nodeType === Node.TEXT_NODE) element.firstChild.data = wanted[0];
  else element.replaceChildren(...wanted);
  return element;
}

/** Set an attribute, or with null remove it. Writing even the same value again would cost the browser some work. */
export function set(element, name, value) {
  if (value === null) element.removeAttribute(name);
  else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

/**
 * @param {string} selector a tag and its classes, such as "div.row.wide"
 * @param {object} attributes where "onclick" and the like are listeners
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function html(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: prefixed(classes), ...attributes }, children);
}

/** As `html`, for SVG. */
export function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(element, { class: prefixed(classes), ...attributes }, children);
}

function prefixed(classes) {
  return classes.map((name) => `os-${name}`).join(" ") || null;
}

/** @param {keyof ICONS} name */
export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));
}

/**
 * @param {string} label the accessible name, which is also shown unless `bare`
 * @param {() => void} action
 * @param {{icon?: string, title?: string, bare?: boolean}} options
 */
export function button(label, action, options = {}) {
  return html(
    "button.button",
    { type: "button", title: options.title ?? label, "aria-label": label, onclick: only(action) },
    options.icon && icon(options.icon),
    !options.bare && html("span", {}, label),
  );
}

/** A name that can be clicked. When it is too long, its end shows, since that is where names differ. */
export function nameLink(name, action, label = name) {
  return html("button.link.tail", { type: "button", title: name, onclick: only(action) }, html("bdi", {}, label));
}

/** A name that shows its end when it is too long. */
export function tail(name) {
  return html("span.tail", { title: name }, html("bdi", {}, name));
}

/** A listener that keeps the event from the row around it. */
function only(action) {
  return (event) => {
    event.stopPropagation();
    action();
  };
}

/** A key listener that closes a menu, if it is open, and then leaves nothing else for Escape to do. */
export function onEscape(menu, close) {
  return (event) => event.key === "Escape" && !menu.hidden && only(close)(event);
}

/**
 * A text field that calls `submit` on Enter.
 * @param {string} label
 * @param {(text: string) => void} submit
 */
export function field(label, submit, attributes = {}) {
  const onkeydown = (event) => event.key === "Enter" && submit(event.target.value);
  return html("input.field", { "aria-label": label, spellcheck: "false", onkeydown, ...attributes });
}

/**
 * A field for a whole number of the session's. Enter, its arrows and leaving it all apply the number, and once that
 * is answered the field shows what the session has, which `show` tells it.
 * @param {string} label
 * @param {(value: number) => Promise} apply
 */
export function numberField(label, apply, attributes = {}) {
  let [actual, typing, unanswered] = ["", false, 0];
  const show = (value) => {
    actual = value;
    if (!typing && !unanswered && element.value !== String(value)) element.value = value;
  };
  async function onchange() {
    typing = false;
    unanswered += 1;
    if (Number.isSafeInteger(element.valueAsNumber)) await apply(element.valueAsNumber);
    unanswered -= 1;
    show(actual);
  }
  const onblur = () => {
    typing = false;
    show(actual);
  };
  const handlers = { oninput: () => (typing = true), onchange, onblur };
  const element = html("input.field", { type: "number", min: 0, "aria-label": label, ...handlers, ...attributes });
  return { element, show };
}

/**
 * @param {string} label
 * @param {[string, string][]} options values and their labels
 * @param {string} chosen
 * @param {(value: string) => void} change
 */
export function choice(label, options, chosen, change) {
  return html(
    "select.field",
    { "aria-label": label, onchange: (event) => change(event.target.value) },
    options.map(([value, text]) => html("option", { value, selected: value === chosen }, text)),
  );
}

const drawn = new WeakMap();

/**
 * Fill `element` from `data`, unless it shows that already. The keyboard's focus stays where it was.
 * @param {Element} element
 * @param {*} data
 * @param {(data: *) => Child} build
 * @param {(element: Element, children: Child) => void} place
 * @returns {boolean} whether anything was drawn
 */
export function redraw(element, data, build, place = put) {
  const key = JSON.stringify(data);
  if (drawn.get(element) === key) return false;
  drawn.set(element, key);
  keepingFocus(element, () => place(element, build(data)));
  return true;
}

function keepingFocus(element, change) {
  const { activeElement } = element.getRootNode();
  const focusable = () => [...element.querySelectorAll("button, input, select, [tabindex]")];
  const focused = element.contains(activeElement) ? focusable().indexOf(activeElement) : -1;
  change();
  if (focused >= 0) (focusable()[focused] ?? element.closest(".opstep")).focus({ preventScroll: true });
}

/**
 * As `redraw`, for what changes at every step. The elements on the page are made to look like the new ones, which
 * spares the browser most of its styling and layout. So listeners must not refer to the elements that `build` made.
 * @type {(element: Element, data: *, build: (data: *) => Child) => void}
 */
export function patch(element, data, build) {
  redraw(element, data, build, (_, children) => adopt(element, html("div", {}, children)));
}

/**
 * As `patch`, with a child for each item. When the items have only moved up, as a queue's do, so do the children.
 * @param {Element} element
 * @param {object[]} items
 * @param {(item: object) => Element} build
 */
export function patchRows(element, items, build) {
  const keys = items.map((item) => JSON.stringify(item));
  keepingFocus(element, () => {
    const old = [...element.children];
    const shift = old.findIndex((child) => drawn.get(child) === keys[1]) - 1;
    for (const child of [...old.splice(0, shift), ...old.splice(items.length)]) child.remove();
    items.forEach((item, i) => {
      if (drawn.get(old[i]) === keys[i]) return;
      const fresh = build(item);
      if (!old[i]) element.append(fresh);
      else if (isReusable(old[i], fresh)) resemble(old[i], fresh);
      else old[i].replaceWith(fresh);
      drawn.set(element.children[i], keys[i]);
    });
  });
}

/** A field holds what the user did to it, so it and the element around it are never used again. */
function isReusable(old, fresh) {
  const isField = (node) => ["INPUT", "SELECT"].includes(node?.nodeName);
  return old.nodeName === fresh.nodeName && !isField(old) && !isField(old.firstChild);
}

function adopt(element, model) {
  let old = element.firstChild;
  for (const fresh of [...model.childNodes]) {
    const next = old?.nextSibling;
    if (!old) element.append(fresh);
    else if (!isReusable(old, fresh)) old.replaceWith(fresh);
    else if (old.nodeType !== Node.TEXT_NODE) resemble(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
    old = next;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

function resemble(element, model) {
  for (const name of element.getAttributeNames()) if (!model.hasAttribute(name)) element.removeAttribute(name);
  for (const name of model.getAttributeNames()) set(element, name, model.getAttribute(name));
  listen(element, listeners.get(model));
  adopt(element, model);
}

/**
 * Follow the pointer from `down` until it is released.
 * @param {PointerEvent} down
 * @param {(event: PointerEvent) => void} move
 * @param {() => void} [end]
 */
export function drag(down, move, end) {
  const listening = new AbortController();
  const page = down.target.ownerDocument;
  const finish = () => {
    listening.abort();
    end?.();
  };
  page.addEventListener("pointermove", move, listening);
  page.addEventListener("pointerup", finish, listening);
  page.addEventListener("pointercancel", finish, listening);
}

/** Call `action` whenever the element's size changes, until `signal` aborts. */
export function onResize(element, signal, action) {
  const observer = new ResizeObserver(action);
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
}

/** @type {(value: number) => string} */
export const count = new Intl.NumberFormat("en-US").format;

/** A number to a few significant digits, or in full if it is whole. */
export function brief(value, digits = 4) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  if (Number.isSafeInteger(value) && Math.abs(value) < 1e9) return String(value);
  const size = Math.abs(value);
  return size >= 1e6 || size < 1e-4 ? value.toExponential(digits - 1) : String(Number(value.toPrecision(digits)));
}
