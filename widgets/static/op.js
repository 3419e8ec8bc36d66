// One op: where it stands, what it reads and writes, its attributes and where it came from.

import { SIGNS, button, count, html, nameLink, numberField, patch, put, set, tail } from "./dom.js";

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
        "Ran",
        op.ran && html("span", { "data-elsewhere": op.elsewhere }, op.ran),
        op.step && button(`Go to step ${count(op.step)}`, () => link.send("go_to_step", { position: op.step })),
        op.forgotten && button("Find its last run", () => link.send("go_to_last_run", { name })),
      ),
      section("Edited", op.edited && html("span", {}, op.edited)),
      section("Source", op.source && [tail(op.source.place), ...sourceLines(op.source)]),
    ),
  ];
}

/** A row with a number to choose. It is never drawn again, and so keeps what is being typed. */
function chooser(label, apply) {
  const [term, remark, number] = [html("div.term"), html("span.muted"), numberField(label, apply)];
  const element = html("div.facts", {}, term, html("div.chooser", {}, number.element, remark));
  return {
    element,
    /** @param {{term: string, number: number | "", remark: string, first?: number, last?: number} | null} data */
    update(data) {
      element.hidden = !data;
      if (!data) return;
      put(term, data.term);
      put(remark, data.remark);
      set(number.element, "min", data.first ?? 0);
      set(number.element, "max", data.last ?? null);
      number.show(data.number);
    },
  };
}

/** @type {import("./link.js").Panel} */
export function op(link) {
  let name;
  const facts = html("div.op-facts");
  const runs = chooser("Run of this op to look at", (number) => link.sendLatest("show_run", { number }));
  const jump = chooser("Go to iteration", (iteration) => link.sendLatest("iteration", { name, iteration }));
  const element = html("section.op", { "aria-label": "Op" }, facts, runs.element, jump.element);
  return {
    element,
    update(data) {
      name = data.name;
      set(element, "hidden", name === undefined ? "" : null);
      patch(facts, data, () => name !== undefined && describe(link, data));
      runs.update(data.runs && { ...data.runs, remark: `of ${count(data.runs.last)} ${data.runs.remark}` });
      jump.update(data.loop && { term: "Go to", number: "", remark: "an iteration of this loop" });
    },
  };
}
