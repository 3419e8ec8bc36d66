"""Following one element back through the steps that passed it on.

For an elementwise op the source is at the same index. For any other, the op is run again with some suspect inputs
replaced by harmless numbers, to see which of them the element depends on. So no op needs a rule of its own.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstep.analysis.elements import Element, arrays, is_inf, is_nan, mapped, non_finite
from opstep.recording.record import Record, is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, tensors_in

BROADCASTING = frozenset(
    [
        *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "PRelu"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
    ]
)
_ELEMENTWISE = BROADCASTING | {
    *("Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Sinh", "Cosh"),
    *("Tanh", "Acosh", "Atanh", "Floor", "Ceil", "Round", "Clip", "Cast", "Identity", "Relu", "LeakyRelu", "Gelu"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus"),
}
_PADDLE_ELEMENTWISE = frozenset(["sqrt", "rsqrt", "log", "exp", "square", "reciprocal", "cast"])


@dataclass(frozen=True)
class Link:
    element: Element
    value: Any
    step: Step | None
    """The step that wrote the element. None wrote a constant, a feed's column or an edit."""

    @property
    def is_nan(self) -> bool:
        return bool(self.value != self.value)

    @property
    def is_finite(self) -> bool:
        return not isinstance(self.value, float) or math.isfinite(self.value)


def lineage(run: RecordedRun, element: Element) -> list[Link]:
    """The elements through which a NaN, an infinity, a zero or a copied number came, from its origin on."""
    links = []
    source: Element | None = element
    while source is not None:
        element, source = source, None
        if element.ref.position is None:
            links.append(Link(element, element.of(element.ref.pinned), None))
        else:
            record = run.at(element.ref.position)
            links.append(Link(element, element.of(record.outputs[element.slot]), record.step))
            source = _source(record, links[-1])
    return links[::-1]


def path_of(links: Sequence[Link]) -> tuple[Op, ...]:
    return tuple({link.step.op.name: link.step.op for link in links if link.step}.values())


def operands_at(record: Record, element: Element) -> list[tuple[Element, Any]] | None:
    """What an elementwise op made an element from. None for any other op."""
    op, kernel = record.op, record.step.kernel
    known = (
        op.type in (_PADDLE_ELEMENTWISE if op.slots else _ELEMENTWISE) or is_port(op, "feed") or is_port(op, "fetch")
    )
    if not known or (kernel and kernel.user) or element.ref.shape is None or record.step.opener:
        return None
    found = []
    for ref, value in zip(record.step.inputs, record.unrounded, strict=True):
        if isinstance(value, Tensor):
            index = (*[0] * len(value.shape), *element.index)[len(element.index) :]
            operand = Element(ref, tuple(min(i, size - 1) for i, size in zip(index, value.shape, strict=True)))
            found.append((operand, operand.of(value)))
    return found


def _source(record: Record, link: Link) -> Element | None:
    operands = operands_at(record, link.element)
    if operands is None:
        return next(filter(None, _by_experiment(record, link)), None)
    value, op = link.value, record.op
    if op.type == "Where":
        operands = [operands[1 if operands[0][1] else 2]]
    candidates = [Link(element, number, None) for element, number in sorted(operands, key=lambda o: o[0].ref.key < 0)]
    if link.is_nan:
        wanted = [c for c in candidates if c.is_nan] or [c for c in candidates if not c.is_finite]
    elif not link.is_finite:
        wanted = [c for c in candidates if not c.is_finite]
    elif op.type.lower() == "cast" or op.type == "Where" or is_port(op, "feed"):
        wanted = candidates if value or not candidates[0].value or not isinstance(value, float) else []
    elif isinstance(value, float):
        computed = [c for c in candidates if not c.is_finite and c.element.ref.key >= 0] if value == 0 else []
        wanted = computed or [c for c in candidates if c.value == value]
    else:  # An index with an offset added is still that index.
        numbers = [c for c in candidates if type(c.value) is int and type(value) is int]
        wanted = sorted(numbers, key=lambda c: (c.element.ref.key < 0, -abs(c.value)))
    return wanted[0].element if wanted else None


def _by_experiment(record: Record, link: Link) -> Iterator[Element | None]:
    value, every = link.value, range(len(record.inputs))
    if record.op.type.lower() in ("shape", "size"):
        return
    if link.is_nan:
        yield _Experiment(record, link.element, every, is_nan, 1).blame(math.isnan)
        yield _Experiment(record, link.element, every, non_finite, 1).blame(math.isnan)
    elif not link.is_finite:
        yield _Experiment(record, link.element, every, is_inf, 1).blame(math.isinf)
    elif isinstance(value, float) and value == 0:
        yield _Experiment(record, link.element, every, non_finite, 1).blame(lambda number: number == 0)
        zeros = _Experiment(record, link.element, every, lambda x: (x == 0) & (x.dtype in FLOATS), 1)
        yield zeros.blame(lambda number: number == 0)
    elif type(value) in (int, float):
        dtype = list(tensors_in(record.outputs[link.element.slot]))[link.element.item].dtype
        other = value ^ 1 if isinstance(value, int) else -value
        for position in every:
            copies = _Experiment(record, link.element, [position], lambda x: x.dtype == dtype and x == value, other)
            yield copies.blame(lambda number: number != other)


class _Experiment:
    """The suspects among a step's inputs, in a row. Any stretch of them can be kept while the rest are replaced."""

    def __init__(
        self, record: Record, element: Element, positions: Sequence[int], suspect: Callable[[HostArray], Any], by: Any
    ) -> None:
        self._record, self._element, self._filler = record, element, by
        self._groups: dict[tuple[int, int], tuple[int, HostArray, tuple[int, ...]]] = {}
        self._count = 0
        # Where it takes all suspects together, the last one is blamed, and that should be a computed one.
        for position in sorted(positions, key=lambda position: record.step.inputs[position].key >= 0):
            for item, array in enumerate(arrays(record.unrounded[position])):
                if (found := np.flatnonzero(suspect(array))).size:
                    self._groups[position, item] = self._count, found, array.shape
                    self._count += found.size

    def blame(self, holds: Callable[[Any], bool]) -> Element | None:
        """A suspect without which the element would not be what it is."""
        if not self._count or self._keeping(0, 0, holds) is not False:
            return None
        number = self._guess()
        if number is None or not self._keeping(number, number + 1, holds):
            number = bisect_left(range(1, self._count), True, key=lambda n: self._keeping(0, n, holds) is not False)
        (position, item), (start, found, shape) = next(g for g in reversed(self._groups.items()) if g[1][0] <= number)
        index = tuple(map(int, np.unravel_index(found[number - start], shape)))
        return Element(self._record.step.inputs[position], index, item)

    def _guess(self) -> int | None:
        """The suspect at the same place as the element, or the next one."""
        index = self._element.index
        sizes = self._element.ref.shape or ()
        start, found, shape = next(reversed(self._groups.values()))
        if len(sizes) != len(shape) or not shape:
            flat = np.ravel_multi_index(index, sizes) if math.prod(sizes) == math.prod(shape) and sizes else 0
        else:
            flat = np.ravel_multi_index(
                [i * new // old for i, old, new in zip(index, sizes, shape, strict=True)], shape
            )
        place = int(np.searchsorted(found, flat))
        return start + place if place < found.size else None

    def _keeping(self, first: int, stop: int, holds: Callable[[Any], bool]) -> bool | None:
        """None if the op then fails, or has no such element."""
        inputs = list(self._record.unrounded)
        for position in {position for position, _ in self._groups}:

            def replaced(item: int, array: HostArray, position: int = position) -> HostArray:
                if (position, item) not in self._groups:
                    return array
                start, found, _ = self._groups[position, item]
                array = np.array(array, order="C")
                array.reshape(-1)[found[: max(first - start, 0)]] = self._filler
                array.reshape(-1)[found[max(stop - start, 0) :]] = self._filler
                return array

            inputs[position] = mapped(inputs[position], replaced)
        outputs = self._record.again(inputs)
        try:
            return None if outputs is None else bool(holds(self._element.of(outputs[self._element.slot])))
        except IndexError:
            return None
