// One op: where it stands, what it reads and writes, its attributes and where it came from.

import { SIGNS, button, field, html, nameLink, patch, tail } from "./dom.js";

function section(title, ...rows) {
  const filled = rows.flat().filter(Boolean);
  return filled.length > 0 && [html("div.term", {}, title), html("div.detail-rows", {}, filled)];
}

function sourceLines({ line, lines }) {
  return lines.map(([number, text]) =>
    html("code", { "aria-current": String(number === line), title: text }, html("span.line", {}, String(number)), text),
  );
}

function describe(link, op) {
  const { name } = op;
  const operand = (variable) =>
    html(
      "div.operand",
      {
        "aria-current": String(variable.selected),
        "data-written": String(variable.written),
        onclick: () => link.send("select_operand", { op: name, name: variable.name }),
      },
      variable.slot && html("span.chip", { title: "Its role" }, variable.slot),
      nameLink(variable.name, () => link.send("select_operand", { op: name, name: variable.name })),
      html("span.mono", {}, variable.type),
    );
  const other = (each) =>
    html(
      "div.operand",
      {},
      nameLink(each.name, () => link.send("select_op", { name: each.name })),
      each.type,
    );
  const more = (amount) => amount > 0 && html("div.muted", {}, `and ${amount} more`);
  const breakpoint = button("Break", () => link.send("toggle_breakpoint", { name }), { title: "Stop before this op" });
  breakpoint.setAttribute("aria-pressed", op.breakpoint);
  return [
    html(
      "div.heading",
      {},
      html("span.type", { "data-family": op.family }, op.type),
      html("span.state", { "data-state": op.state }, `${SIGNS[op.state] ?? ""} ${op.standing}`),
      html(
        "span.actions",
        {},
        op.reachable && button("Run to", () => link.send("run_to", { name }), { title: "Run until this op is next" }),
        breakpoint,
        op.chosen && button("Follow the run again", () => link.send("deselect"), { icon: "close", bare: true }),
      ),
    ),
    html("div.full-name", {}, tail(name)),
    html(
      "div.facts",
      {},
      section("Task", op.task && html("span", {}, op.task)),
      section("Waits for", op.waits.map(other), more(op.moreWaits)),
      section("Inputs", op.inputs.map(operand), more(op.moreInputs)),
      section("Outputs", op.outputs.map(operand), more(op.moreOutputs)),
      section(
        "Attributes",
        op.attributes.map(([key, value]) => html("span.attribute", {}, html("span.muted", {}, key), " ", value)),
      ),
      section(
        "Blocks",
        op.blocks.map(([role, size]) =>
          html(
            "div.operand",
            {},
            nameLink(role, () => link.send("show_block", { name, role })),
            size,
          ),
        ),
      ),
      section(
        "Iteration",
        op.loop &&
          field("Go to iteration", (text) => link.send("iteration", { name, iteration: Number(text) }), {
            type: "number",
            min: 0,
            placeholder: "go to",
          }),
      ),
      section("Ran", op.ran && html("span", { "data-elsewhere": op.elsewhere }, op.ran)),
      section("Edited", op.edited && html("span", {}, op.edited)),
      section("Source", op.source && [tail(op.source.place), ...sourceLines(op.source)]),
    ),
  ];
}

/** @type {import("./link.js").Panel} */
export function op(link) {
  const element = html("section.op", { "aria-label": "Op" });
  return { element, update: (data) => patch(element, data, () => data.name !== undefined && describe(link, data)) };
}
