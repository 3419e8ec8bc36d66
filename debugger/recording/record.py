"""A recorded step with its values, and what it would have made of others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from opstep.history.recall import Read
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.precision import PRECISIONS, Precision, converted
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.plan import STORED
from opstep.runtime.ir.program import OWN_DOMAIN, Op
from opstep.runtime.values.tensor import Tensor, Value

_FLOAT64 = PRECISIONS["float64"]


def is_port(op: Op, *types: str) -> bool:
    """Whether this is a feed or a fetch op, or one of `types` if any is given."""
    return op.domain == OWN_DOMAIN and op.type in (types or ("feed", "fetch"))


class Record:
    def __init__(self, step: Step, read: Read) -> None:
        self.step, self.op, self._read = step, step.op, read

    @cached_property
    def inputs(self) -> list[Value]:
        """As they were written."""
        return [ref.pinned if ref.key < 0 else self._read(ref) for ref in self.step.inputs]

    @cached_property
    def operands(self) -> list[Value]:
        """As the op saw them, in its own precision."""
        precision = self.step.setup.precision
        if precision is None or self.step.opener is not None or is_port(self.op, "fetch"):
            return self.inputs
        return precision.operands(self.op, self.inputs)

    @cached_property
    def unrounded(self) -> list[Value]:
        """The inputs, but with the stored constants clamped as the op saw them."""
        pairs = zip(self.inputs, self.operands, strict=True)
        return [seen if isinstance(given, Tensor) and given in STORED else given for given, seen in pairs]

    @cached_property
    def outputs(self) -> list[Value]:
        return [self._read(ref) if ref.name else None for ref in self.step.outputs]

    def again(self, inputs: Sequence[Value], precision: Precision | None = None) -> Sequence[Value] | None:
        """The outputs for other inputs, or None if the op refuses them. Another precision runs on the host."""
        step = self.step
        if precision is not None:
            step = replace(step, setup=step.setup._replace(backend=NumpyBackend(), precision=precision))
        try:
            return repeat(step, inputs)
        except OpError:
            return None

    def in_float64(self, inputs: Sequence[Value]) -> Sequence[Value] | None:
        return self.again([converted(value, _FLOAT64) for value in inputs], Precision(_FLOAT64))
