// How values get into the program and out of it, with what was expected beside what was given.

import { button, choice, field, html, nameLink, redraw } from "./dom.js";

const HOW = "A file (.npy, .npz, .pb), a list such as [[1, 2]], or a variable of the notebook";

function card(link, port, feeds) {
  const { side, col, name, holder, ops, more, expected, given, problem, note, selected, into, conversion } = port;
  const parts = [
    html("span.mono", {}, holder),
    html("span.chip", {}, `col ${col}`),
    html(
      "b",
      {},
      nameLink(name, () => link.send("select", { side, col })),
    ),
    [
      ops.map((op, i) => [
        i > 0 && html("span.muted", {}, "·"),
        nameLink(op.name, () => link.send("select_op", { name: op.name }), op.type),
      ]),
      more > 0 && html("span.muted", {}, `+${more}`),
      !ops.length && html("span.muted", {}, "no op"),
    ],
  ];
  const route = (side === "feed" ? parts : parts.reverse()).map((part, i) => [i > 0 && "→", part]);
  const correct = (text) => link.send("correct", { col, text });
  const input = field(`New value for ${name}`, correct, { placeholder: HOW, title: HOW });
  const targets = [["", "nothing"], ...feeds.map((feed) => [feed, feed])];
  return html(
    "div.port",
    {
      role: "listitem",
      "data-bad": problem !== "",
      "aria-current": String(selected),
      onclick: (event) => event.target.closest("input, select") || link.send("select", { side, col }),
    },
    html("div.route", {}, route),
    html(
      "div.fit",
      {},
      html("span.muted", {}, "expected"),
      html("span.mono", {}, expected),
      html("span.muted", {}, side === "feed" ? "given" : "got"),
      html("span.mono", {}, given),
    ),
    conversion !== "" && html("div.fit", {}, html("span.muted", {}, "converts"), html("span.mono", {}, conversion)),
    (problem || note) !== "" && html("div.problem", {}, problem || note),
    side === "feed" &&
      (problem !== "" || selected) &&
      html(
        "div.controls",
        {},
        input,
        button("Set", () => correct(input.value)),
      ),
    side === "fetch" &&
      (selected || into !== "") &&
      html(
        "label.controls",
        {},
        html("span.muted", {}, "Feed back sends it to"),
        choice(`Feed ${name} back into`, targets, into, (feed) => link.send("pair", { fetch: name, feed })),
      ),
  );
}

/** @type {import("./link.js").Panel} */
export function feedFetch(link) {
  const element = html("div.ports", { role: "list", "aria-label": "Feeds and fetches" });
  const turn = (label, start) => button(label, () => link.send("scroll", { start }));
  return {
    element,
    update: (data) =>
      redraw(element, data, ({ ports, feeds, earlier, later }) => [
        earlier !== null && turn("Show earlier ones", earlier),
        ports.map((port) => card(link, port, feeds)),
        later !== null && turn("Show more", later),
      ]),
  };
}
