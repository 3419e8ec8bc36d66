// How values get into the program and out of it, with what was expected beside what was given.

import { cards } from "./cards.js";
import { button, choice, field, html, nameLink } from "./dom.js";

const HOW = "A file (.npy, .npz, .pb), a list such as [[1, 2]], or a variable of the notebook";

function card(link, port, feeds, drafts) {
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
  const oninput = ({ target }) => drafts.set(name, target.value);
  const input = field(`New value for ${name}`, correct, {
    placeholder: HOW,
    title: HOW,
    oninput,
    value: drafts.get(name),
  });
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
        port.remedy !== "" && button(port.remedy, () => link.send("remedy", { col })),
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
  /** What has been typed on each card, which setting another card must not wipe. */
  const drafts = new Map();
  const { element, update } = cards(link, "Feeds and fetches", (port, { feeds }) => card(link, port, feeds, drafts));
  return { element, update: ({ ports, ...data }) => update({ rows: ports, ...data }) };
}
