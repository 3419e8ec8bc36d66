"""A recorded step with its values, and what it would have made of others."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opstep.control.stepper import Stepper
from opstep.history.recall import Read
from opstep.recording.run import is_port
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.precision import PRECISIONS, Precision, converted
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.plan import STORED
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of, tensors_in, with_lod, wrap

_FLOAT64 = PRECISIONS["float64"]
_WINDOW_STEPS, _WINDOW_BYTES = 8192, 256 << 20


@dataclass(frozen=True)
class Element:
    ref: Ref
    index: tuple[int, ...]
    item: int = 0
    """Which tensor, if the value is a sequence."""

    def of(self, value: Value) -> Any:
        number = list(tensors_in(value))[self.item][self.index]
        return float(number) if getattr(number, "dtype", None) in FLOATS else np.asarray(number).item()

    def __str__(self) -> str:
        item = "" if self.ref.shape is not None else f"[{self.item}]"
        return f'"{self.ref.name}"{item}' + (str(list(self.index)) if self.index else "")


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

    def slot(self, element: Element) -> int:
        """Which output holds an element."""
        return element.ref.key - self.step.outputs[0].key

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


class Records:
    """The steps of a session's recorded run.

    Recomputing each value that history has lost would take time in the square of the run's length. So the run is
    repeated in one go, and a walk backwards holds on to a window of the steps before the one that it is at.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._history, self._recaller, self._poll = stepper.history, stepper.recaller, stepper._poll
        self._window: OrderedDict[int, Record] = OrderedDict()

    def __iter__(self) -> Iterator[Record]:
        history = self._history
        if len(history.journal) == history.horizon and all(map(self._is_kept, history.journal)):
            return (Record(*pair) for pair in self._recaller.steps(0, history.horizon))
        return self._replay(0, history.horizon)

    def at(self, position: int) -> Record:
        self._poll()
        if position in self._window:
            return self._window[position]
        if (step := self._history.recorded(position)) and self._is_kept(step):
            return Record(step, self._recaller.value)
        self._window.clear()
        held = 0
        for record in self._replay(max(position - _WINDOW_STEPS, 0), position + 1):
            refs = (*record.step.inputs, *record.step.outputs)
            values = dict(zip(refs, (*record.inputs, *record.outputs), strict=True))
            self._window[record.step.position] = Record(record.step, values.__getitem__)
            held += sum(ref.nbytes for ref in record.step.outputs)
            while held > _WINDOW_BYTES and len(self._window) > 1:
                held -= sum(ref.nbytes for ref in self._window.popitem(last=False)[1].step.outputs)
        return self._window[position]

    def value(self, ref: Ref) -> Value:
        return self._recaller.values([ref])[0]

    def _is_kept(self, step: Step) -> bool:
        return all(map(self._recaller.is_kept, (*step.inputs, *step.outputs)))

    def _replay(self, start: int, stop: int) -> Iterator[Record]:
        return (Record(*pair) for pair in self._history.replay(start, stop, self._recaller.values, self._poll))


def mapped(value: Value, change: Callable[[int, HostArray], HostArray]) -> Value:
    """`value` with each tensor changed, given its number in the sequence."""
    count = iter(range(1 << 62))

    def visit(part: Value) -> Value:
        if isinstance(part, Tensor):
            return with_lod(wrap(np.asarray(change(next(count), part.numpy()))), lod_of(part))
        return tuple(map(visit, part)) if isinstance(part, tuple) else part

    return visit(value)


def arrays(value: Value) -> list[HostArray]:
    return [tensor.numpy() for tensor in tensors_in(value)]


def first_element(ref: Ref, masks: Sequence[HostArray]) -> Element | None:
    """The first element that the masks, one for each tensor of the value, select."""
    for item, mask in enumerate(masks):
        if mask.any():
            return Element(ref, tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))), item)
    return None


def is_nan(array: HostArray) -> HostArray:
    return np.asarray(np.isnan(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def is_inf(array: HostArray) -> HostArray:
    return np.asarray(np.isinf(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def non_finite(array: HostArray) -> HostArray:
    return np.asarray(~np.isfinite(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def spelled(number: Any) -> str:
    return f"{number:.6g}".replace("nan", "NaN") if isinstance(number, float) else repr(number)
