"""One op."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.dialect import control_of, roles_of
from opstep.runtime.values.dtypes import dtype_name, onnx_dtype
from opstep.runtime.values.tensor import format_shape
from opstep.widgets.graph.families import family_of
from opstep.widgets.text import duration, shortened, type_text
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.channels import task_label, waiting_text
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
        with self.seen.in_task(subject.task):
            return self._describe(subject)

    def _describe(self, subject: Selection) -> Data:
        seen = self.seen
        chosen = self.workspace.chosen(seen) is not None
        if subject.op is None or (block := seen.block_of(subject.op)) is None:
            return {}
        op, plan, status = subject.op, plan_of(block), seen.status(subject.op)
        index = plan.indices[op.name]
        reads, writes = ([name for name in names[index] if name] for names in (plan.reads, plan.writes))
        ins, outs = roles_of(op)
        waits = seen.waits_for(op)
        blocked, task = seen.blocked_at(op), seen.task_of(op) if len(seen.tasks) > 1 else None
        control = control_of(op) if op.blocks else None
        return {
            "name": op.name,
            "type": shortened(f"{op.domain}.{op.type}" if op.domain not in ("", "opstep") else op.type, 100),
            "family": family_of(op),
            "state": status,
            "standing": "just ran" if status == "done" and op is seen.last_op() else _STANDINGS.get(status, status),
            "task": None if task is None else task_label(seen, task) + (f" {waiting_text(blocked)}" if blocked else ""),
            "chosen": chosen,
            "reachable": status in (None, "waiting", "ready") and not blocked,
            "breakpoint": any(breakpoint.enabled for breakpoint in seen.breakpoints_on(op)),
            "loop": control is not None and control.repeats,
            "waits": [{"name": other.name, "type": other.type} for other in waits[:_SHOWN]],
            "moreWaits": len(waits) - _SHOWN,
            "inputs": self._operands(block, reads, _slots(op.inputs, ins), subject),
            "moreInputs": len(reads) - _SHOWN,
            "outputs": self._operands(block, writes, _slots(op.outputs, outs), subject),
            "moreOutputs": len(writes) - _SHOWN,
            "attributes": _attributes(seen.as_edited(op)),
            "blocks": [[role, f"{len(inner.ops):,} ops"] for role, inner in op.blocks.items()],
            "edited": seen.edit_of(op),
            "source": _source(op),
            **self._record(op),
        }

    def on_select_operand(self, op: str, name: str) -> None:
        with self.seen.reading():
            found, task = self.seen.op(op), self.workspace.subject(self.seen).task
            if block := self.seen.block_of(found):
                self.workspace.selection = Selection(found, Named(self.seen.owner(block, name), name), task=task)

    def on_show_block(self, name: str, role: str) -> None:
        with self.seen.reading():
            for first in self.seen.op(name).blocks[role].ops[:1]:
                self.workspace.selection = Selection(first, reveal=True)

    def on_deselect(self) -> None:
        self.workspace.selection = None

    def on_run_to(self, name: str) -> None:
        self.in_background(lambda: self.session.run_to(name))

    def on_toggle_breakpoint(self, name: str) -> None:
        with self.seen.reading():
            self.toggle_breakpoint(self.seen.op(name))

    def _operands(self, block: Block, names: Sequence[str], slots: dict[str, str], subject: Selection) -> list[Data]:
        rows = []
        for name in names[:_SHOWN]:
            owner = self.seen.owner(block, name)
            ref = self.seen.ref_in(owner, name)
            text = shortened(type_text(owner.variables.get(name), ref), 100)
            selected = subject.variable == Named(owner, name)
            slot = shortened(slots.get(name, ""), 30)
            rows.append({"name": name, "slot": slot, "type": text, "written": ref is not None, "selected": selected})
        return rows

    def _record(self, op: Op) -> Data:
        if (step := self.seen.step_of(op)) is None:
            return {}
        where = step.note or f"on {step.setup.backend.name}"
        took = "" if step.opener else f" in {duration(float(step.seconds))}"
        return {"ran": f"at step {step.position + 1:,}{took}, {where}", "elsewhere": bool(step.note)}


def _slots(names: Sequence[str], slots: Sequence[str]) -> dict[str, str]:
    """A variable may fill several slots, as in x * x."""
    filled: dict[str, dict[str, None]] = {}
    for name, slot in zip(names, slots, strict=False):
        filled.setdefault(name, {})[slot] = None
    return {name: ", ".join(filter(None, each)) for name, each in filled.items()}


def _attributes(op: Op) -> list[list[str]]:
    texts = {name: _attribute(value) for name, value in list(op.attrs.items())[: 2 * _SHOWN]}
    if op.type == "Cast" and isinstance(code := op.attrs.get("to"), int):
        with suppress(ValueError):
            texts["to"] = f"{code} ({dtype_name(onnx_dtype(code))})"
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
    return {"place": shortened(f"{file}:{op.source.line}", 200), "code": shortened(op.source.code, 400)}
