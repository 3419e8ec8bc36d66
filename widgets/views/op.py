"""One op."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from opstep.inspection import Inspector
from opstep.inspection.blocks import is_loop
from opstep.inspection.own_ops import is_own
from opstep.inspection.source_lines import lines_around
from opstep.inspection.structure import structure_of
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
_STANDINGS = {None: "its block is not running", "running": "running its block"}


class OpView(View):
    name = "op"
    _shown: Op | None = None

    def is_slow(self) -> bool:
        """Another op waits for its tensor, so that the inspector changes at one go."""
        return self.workspace.subject(self.seen).op is not self._shown and not self.seen.running

    def render(self) -> Data:
        subject = self.workspace.subject(self.seen)
        self._shown = subject.op
        return self._describe(self.seen.in_task(subject.task), subject)

    def _describe(self, seen: Inspector, subject: Selection) -> Data:
        chosen = self.workspace.chosen(seen) is not None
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
            "standing": "just ran" if status == "done" and op is seen.ops.last() else _STANDINGS.get(status, status),
            "task": _task(seen, op),
            "chosen": chosen,
            "reachable": status in (None, "waiting", "ready") and not seen.ops.is_blocked(op),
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
            found, task = self.seen.ops.named(op), self.workspace.subject(self.seen).task
            if block := self.seen.blocks.of(found):
                self.workspace.selection = Selection(found, Named(self.seen.blocks.owner(block, name), name), task=task)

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
    return {"ran": f"at step {step.position + 1:,}{took}, {where}", "elsewhere": bool(step.note)}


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
