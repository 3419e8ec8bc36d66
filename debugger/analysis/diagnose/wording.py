"""The phrases and the findings that several parts of `diagnose` make alike."""

from collections.abc import Sequence
from typing import Any

from opstep.analysis.elements import Element, spelled
from opstep.analysis.findings import Finding, Severity
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.plan import STORED
from opstep.runtime.ir.program import Op
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor

OPERANDS_QUOTED = 4


def finding_at(
    element: Element,
    step: Step | None,
    severity: Severity,
    kind: str,
    message: str,
    advice: str,
    path: Sequence[Op] = (),
) -> Finding:
    """A finding about the op of `step`, to be seen in `element` just after that step."""
    op, position = (None, None) if step is None else (step.op, step.position + 1)
    item = element.item if element.ref.shape is None else None
    return Finding(
        severity, kind, op, message, position, element.ref.name, element.index, tuple(path), advice, item=item
    )


def origin_note(ref: Ref, message: str, advice: str, path: Sequence[Op]) -> Finding:
    """A note about a whole value that the first op of the path wrote, or read if no op wrote it."""
    position = None if ref.position is None else ref.position + 1
    return Finding("note", "origin", path[0], message, position, ref.name, None, tuple(path), advice)


def is_stored(ref: Ref) -> bool:
    return isinstance(ref.pinned, Tensor) and ref.pinned in STORED


def given_as(ref: Ref) -> str:
    """What to call a value that no step wrote."""
    return "stored constant" if is_stored(ref) else "edited value"


def from_operands(operands: Sequence[tuple[Element, Any]] | None) -> str:
    """A clause such as ', from "x"[0] = 2 and "y" = 3', or nothing if the operands are not known."""
    quoted = [f"{element} = {spelled(number)}" for element, number in (operands or ())[:OPERANDS_QUOTED]]
    return f", from {' and '.join(quoted)}" if quoted else ""


def keep_in_float32(op: Op) -> str:
    """The advice for an op whose numbers are beyond float16."""
    return f"Keep {op} in float32, or scale its operands. `opstep.keep_float32` finds all the ops that need it."
