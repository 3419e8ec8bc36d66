"""What a recorded step means, as far as its op declares it."""

from collections.abc import Sequence
from typing import Any

from opstep.recording.record import is_port
from opstep.runtime.execution.state import Step
from opstep.runtime.ops.declarations import CAST, IDENTITY, NEUTRAL, Semantics
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.semantics import semantics_of


def meaning(step: Step) -> Semantics:
    """A step that enters or leaves a block only hands values over, whatever its op means as a whole."""
    if step.opener is not None:
        return NEUTRAL
    if step.kernel is None and is_port(step.op):
        return CAST if is_port(step.op, "feed") else IDENTITY
    return semantics_of(step.op, step.kernel)


def operands_of(step: Step, inputs: Sequence[Any] | None = None) -> Operands:
    """The step's operands by role. Without `inputs`, only their shapes are known."""
    return meaning(step).operands(step.op, step.inputs if inputs is None else inputs)


def is_feed(step: Step | None) -> bool:
    return step is not None and is_port(step.op, "feed")
