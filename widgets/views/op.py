"""One op."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from opstep.inspection import Inspector
from opstep.inspection.blocks import is_loop
from opstep.inspection.own_ops import is_own
from opstep.inspection.source_lines import lines_around
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.dialect import roles_of
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import dtype_name
from opstep.runtime.values.tensor import format_shape
from opstep.widgets.graph.families import family_of
from opstep.widgets.text import duration, shortened, type_text
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.channels import task_label
from opstep.widgets.workspace import Named, Selection

_SHOWN = 24


class OpView(View):
    name = "op"
    _shown: Op | None = None

    def is_slow(self) -> bool:
        """Another op waits for its tensor, so that the inspector changes at one go."""
        return self.workspace.subject(self.seen).op is not self._shown and not self.seen.running

    def render(self) -> Data:
        subject = self.workspace.subject(self.seen)
        self._shown = subject.op
        return self._describe(self.seen.viewing(subject.viewpoint), subject)

    def _describe(self, seen: Inspector, subject: Selection) -> Data:
        chosen = self.workspace.chosen(self.seen) is not None
        if subject.op is None or (block := seen.blocks.of(subject.op)) is None:
            return {}
        op, structure, status = subject.op, structure_of(block), seen.ops.status(subject.op)
        index = structure.indices[op.name]
        reads, writes = ([name for name in names[index] if name] for names in (structure.reads, structure.writes))
        ins, outs = roles_of(op)
        waits = seen.ops.waits_for(op)
        return {
            "name": op.name,
            "type": shortened(f"{op.domain}.{op.type}" if op.domain and not is_own(op) else op.type, 100),
            "family": family_of(op),
            "state": status,
            "standing": _standing(seen, op, block, subject),
            "task": _task(seen, op),
            "chosen": chosen,
            "reachable": _is_reachable(self.seen, op, block, status),
            "runs": _runs(self.seen, block, subject),
            "forgotten": status is None and seen.steps.first_kept > 0 and any(op.outputs),
            "breakpoint": any(breakpoint.enabled for breakpoint in seen.breakpoints.on(op)),
            "loop": is_loop(op),
            "waits": [{"name": other.name, "type": other.type} for other in waits[:_SHOWN]],
            "moreWaits": len(waits) - _SHOWN,
            "inputs": _operands(seen, block, reads, _slots(op.inputs, ins), subject),
            "moreInputs": len(reads) - _SHOWN,
            "outputs": _operands(seen, block, writes, _slots(op.outputs, outs), subject),
            "moreOutputs": len(writes) - _SHOWN,
            "attributes": _attributes(seen.ops.as_edited(op)),
            "blocks": [[role, f"{len(inner.ops):,} ops"] for role, inner in op.blocks.items()],
            "edited": seen.ops.edit_of(op),
            "source": _source(op),
            **_record(seen, op),
        }

    def on_select_operand(self, op: str, name: str) -> None:
        with self.seen.reading():
            found, subject = self.seen.ops.named(op), self.workspace.subject(self.seen)
            exit = (self.workspace.chosen(self.seen) or Selection()).exit
            if block := self.seen.blocks.of(found):
                self.workspace.selection = Selection(
                    found, Named(self.seen.blocks.owner(block, name), name), task=subject.task, exit=exit
                )

    def on_show_run(self, number: int) -> None:
        """Look at the same op and variable in another run of their block, numbered as `_runs` does."""
        with self.seen.reading():
            subject = self.workspace.subject(self.seen)
            block = subject.op and self.seen.blocks.of(subject.op)
            if not block or not (runs := _runs(self.seen, block, subject)):
                return
            if not runs["first"] <= number <= runs["last"]:
                raise UsageError(f"So far, that goes from {runs['first']:,} to {runs['last']:,}.")
            exits, place = self.seen.blocks.exits(block), number - runs["first"]
            exit = exits[place] if place < len(exits) else None
            self.workspace.selection = Selection(subject.op, subject.variable, exit=exit)

    def on_go_to_step(self, position: int) -> None:
        with self.seen.reading():
            self.workspace.selection = replace(self.workspace.subject(self.seen), index=None)
        self.on_seek(position)

    def on_go_to_last_run(self, name: str) -> None:
        """History has let the op's records go, so the run is repeated to find its step."""
        with self.seen.reading():
            output = next(filter(None, self.seen.ops.named(name).outputs))
        self.in_background(lambda: self.session.seek_writer(output))

    def on_show_block(self, name: str, role: str) -> None:
        with self.seen.reading():
            for first in self.seen.ops.named(name).blocks[role].ops[:1]:
                self.workspace.selection = Selection(first, reveal=True)

    def on_deselect(self) -> None:
        self.workspace.selection = None

    def on_run_to(self, name: str) -> None:
        self.in_background(lambda: self.session.run_to(name))

    def on_toggle_breakpoint(self, name: str) -> None:
        with self.seen.reading():
            self.toggle_breakpoint(self.seen.ops.named(name))


def _standing(seen: Inspector, op: Op, block: Block, subject: Selection) -> str:
    status = seen.ops.status(op)
    if status is None and seen.steps.first_kept:
        return f"has not run since step {seen.steps.first_kept:,}"
    if status is None:
        return "its block is not running" if seen.blocks.may_yet_run(block) else "did not run"
    if status == "done" and subject.exit is None and op is seen.ops.last():
        return "just ran"
    return "running its block" if status == "running" else status


def _is_reachable(seen: Inspector, op: Op, block: Block, status: str | None) -> bool:
    """Whether Run to could get there."""
    if seen.blocks.standing(block) == "closed":
        return seen.blocks.may_yet_run(block)
    return status in ("waiting", "ready") and not seen.ops.is_blocked(op)


def _runs(seen: Inspector, block: Block, subject: Selection) -> Data | None:
    """The runs of a block so far, if it has several. Those of one loop go by iteration, and any others from 1."""
    exits = seen.blocks.exits(block) if block is not seen.blocks.open()[0].block and not seen.running else ()
    opened = seen.blocks.run_of(block)
    count = len(exits) + (opened is not None)
    if count < 2:
        return None
    first, last = seen.blocks.left_at(exits[0]), opened or seen.blocks.left_at(exits[-1])
    start = first and first.iteration
    one_loop = start is not None and last is not None and last.iteration == start + count - 1
    place = len(exits) if subject.exit is None else bisect_left(exits, subject.exit)
    lowest = (start or 0) if one_loop else 1
    there = seen.viewing(subject.viewpoint).blocks
    around = [run.iteration for _, outer in seen.blocks.chain(block) if (run := there.run_of(outer))]
    iterations = ", ".join(f"{iteration:,}" for iteration in around if iteration is not None)
    return {
        "term": "Iteration" if one_loop else "Run",
        "first": lowest,
        "last": lowest + count - 1,
        "number": lowest + place,
        "remark": f"in iteration {iterations}" if iterations and not one_loop else "",
    }


def _task(seen: Inspector, op: Op) -> str | None:
    task = seen.ops.task_of(op)
    if task is None or seen.tasks.count == 1:
        return None
    label = task_label(seen, task)
    return f"{label} {shortened(seen.tasks.waits(task), 400)}" if seen.ops.is_blocked(op) else label


def _operands(
    seen: Inspector, block: Block, names: Sequence[str], slots: dict[str, str], subject: Selection
) -> list[Data]:
    rows = []
    for name in names[:_SHOWN]:
        owner = seen.blocks.owner(block, name)
        binding = seen.values.in_block(owner, name)
        text = shortened(type_text(owner.variables.get(name), binding), 100)
        selected = subject.variable == Named(owner, name)
        slot = shortened(slots.get(name, ""), 30)
        rows.append({"name": name, "slot": slot, "type": text, "written": binding is not None, "selected": selected})
    return rows


def _record(seen: Inspector, op: Op) -> Data:
    if (step := seen.ops.step_of(op)) is None:
        return {}
    where = step.note or f"on {step.backend}"
    took = "" if step.has_blocks else f" in {duration(step.seconds)}"
    return {
        "ran": f"at step {step.position + 1:,}{took}, {where}",
        "elsewhere": bool(step.note),
        "step": None if step.position + 1 == seen.position else step.position + 1,
    }


def _slots(names: Sequence[str], slots: Sequence[str]) -> dict[str, str]:
    """A variable may fill several slots, as in x * x."""
    filled: dict[str, dict[str, None]] = {}
    for name, slot in zip(names, slots, strict=False):
        filled.setdefault(name, {})[slot] = None
    return {name: ", ".join(filter(None, each)) for name, each in filled.items()}


def _attributes(op: Op) -> list[list[str]]:
    texts = {name: _attribute(value) for name, value in list(op.attrs.items())[: 2 * _SHOWN]}
    semantics = semantics_of(op)
    name = semantics.roles.get("dtype", "dtype")
    if semantics.result_dtype and isinstance(name, str) and name in texts and isinstance(op.attrs[name], int):
        with suppress(ValueError, LookupError):
            texts[name] += f" ({dtype_name(semantics.result_dtype(op))})"
    return [[shortened(name, 60), shortened(text, 200)] for name, text in texts.items()]


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        kind = dtype_name(value.dtype) + format_shape(value.shape)
        return f"{kind} {_attribute(value.ravel().tolist())}" if value.size <= 8 else kind
    if isinstance(value, tuple | list):
        return "[" + ", ".join(map(_attribute, value[:32])) + (", …]" if len(value) > 32 else "]")
    with np.errstate(all="ignore"):  # Files hold floats in 32 bits, whose digits beyond the eighth are noise.
        return str(np.float32(value) if isinstance(value, float) and float(np.float32(value)) == value else value)


def _source(op: Op) -> Data | None:
    if op.source is None:
        return None
    file = "/".join(PureWindowsPath(op.source.file).parts[-2:])  # This splits at either kind of slash.
    lines = [[number, shortened(text, 400)] for number, text in lines_around(op.source)]
    return {"place": shortened(f"{file}:{op.source.line}", 200), "line": op.source.line, "lines": lines}
