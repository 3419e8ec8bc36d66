"""Following one element back through the steps that passed it on.

For an elementwise op the source is at the same index. For any other, the op is run again with some suspect inputs
replaced by harmless numbers, to see which of them the element depends on. So no op needs a rule of its own.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.elements import Element, arrays, is_inf, is_nan, mapped, non_finite
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, tensors_in

_HARMLESS = 1
"""What an experiment puts in place of a NaN, an infinity or a zero. Hardly any op makes one of those from it."""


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

    @property
    def is_computed(self) -> bool:
        return self.element.ref.position is not None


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


def start_of(links: Sequence[Link]) -> Link:
    """The first link. For a fed element it is the feed op's, since the feed's own column has no name."""
    return links[1] if len(links) > 1 and is_feed(links[1].step) else links[0]


def is_constant(link: Link) -> bool:
    """Whether the element was given with the model or by an edit, in a tensor or by an op that fills one."""
    return link.step is None or meaning(link.step).fills


def in_float64(record: Record, element: Element) -> float:
    """What the element would be, had its step computed in float64. NaN if the step cannot."""
    exact = record.in_float64(record.unrounded)
    return math.nan if exact is None else float(element.of(exact[element.slot]))


def operands_at(record: Record, element: Element) -> list[tuple[Element, Any]] | None:
    """What an elementwise op made an element from. None for any other op."""
    by_position = _operands_by_position(record, element)
    return None if by_position is None else [(link.element, link.value) for link in by_position.values()]


def _operands_by_position(record: Record, element: Element) -> dict[int, Link] | None:
    semantics = meaning(record.step)
    if not (semantics.elementwise or semantics.casts) or element.ref.shape is None or element.slot != 0:
        return None
    operands = operands_of(record.step, record.unrounded)
    found = {}
    for position, (ref, value) in enumerate(zip(record.step.inputs, record.unrounded, strict=True)):
        if isinstance(value, Tensor) and position not in operands.positions("like"):
            operand = Element(ref, operands.broadcast_index(position, element.index))
            found[position] = Link(operand, operand.of(value), None)
    return found


def _source(record: Record, link: Link) -> Element | None:
    """The element of an input that the step passed on as `link`, if there is one."""
    by_position = _operands_by_position(record, link.element)
    if by_position is None:
        return next(filter(None, _by_experiment(record, link)), None)
    semantics = meaning(record.step)
    if semantics.selects:
        roles = operands_of(record.step)
        condition = by_position[roles.positions("condition")[0]]
        operands = [by_position[roles.positions("if_true" if condition.value else "if_false")[0]]]
    else:
        operands = sorted(by_position.values(), key=lambda operand: not operand.is_computed)
    sources = _passed_on(link, operands, hands_over=semantics.selects or semantics.casts)
    return sources[0].element if sources else None


def _passed_on(result: Link, operands: list[Link], hands_over: bool) -> list[Link]:
    """Those of an elementwise op's operands that may have become its result, the likeliest first."""
    not_finite = [operand for operand in operands if not operand.is_finite]
    if result.is_nan:
        return [operand for operand in operands if operand.is_nan] or not_finite
    if not result.is_finite:
        return not_finite
    if hands_over:
        underflowed = isinstance(result.value, float) and result.value == 0 and operands[0].value != 0
        return [] if underflowed else operands
    if isinstance(result.value, float):
        # A zero may be what is left of an infinity, as in 1 / inf.
        infinities = [operand for operand in not_finite if operand.is_computed and result.value == 0]
        return infinities or [operand for operand in operands if operand.value == result.value]
    # An index with an offset added is still that index, and the offset is the smaller number.
    integers = [operand for operand in operands if type(operand.value) is int and type(result.value) is int]
    return sorted(integers, key=lambda operand: (not operand.is_computed, -abs(operand.value)))


def _by_experiment(record: Record, link: Link) -> Iterator[Element | None]:
    """The outcome of one experiment after another, each with other suspects."""
    value, every = link.value, range(len(record.inputs))
    if meaning(record.step).measures:
        return
    if link.is_nan:
        yield _Experiment(record, link.element, every, is_nan, _HARMLESS).blame(math.isnan)
        yield _Experiment(record, link.element, every, non_finite, _HARMLESS).blame(math.isnan)
    elif not link.is_finite:
        yield _Experiment(record, link.element, every, is_inf, _HARMLESS).blame(math.isinf)
    elif isinstance(value, float) and value == 0:
        yield _Experiment(record, link.element, every, non_finite, _HARMLESS).blame(lambda number: number == 0)
        yield _Experiment(record, link.element, every, _is_float_zero, _HARMLESS).blame(lambda number: number == 0)
    elif type(value) in (int, float):
        dtype = list(tensors_in(record.outputs[link.element.slot]))[link.element.item].dtype
        other = value ^ 1 if isinstance(value, int) else -value
        for position in every:
            copies = _Experiment(record, link.element, [position], lambda x: x.dtype == dtype and x == value, other)
            yield copies.blame(lambda number: number != other)


def _is_float_zero(array: HostArray) -> HostArray:
    return np.asarray(array == 0) if array.dtype in FLOATS else np.zeros(array.shape, bool)


class _Group(NamedTuple):
    """The suspects in one tensor."""

    first: int
    """How many suspects come before them in the row."""
    offsets: HostArray
    shape: tuple[int, ...]


class _Experiment:
    """The suspects among a step's inputs, in a row. Any stretch of them can be kept while the rest are replaced."""

    def __init__(
        self, record: Record, element: Element, positions: Sequence[int], suspect: Callable[[HostArray], Any], by: Any
    ) -> None:
        self._record, self._element, self._filler = record, element, by
        self._groups: dict[tuple[int, int], _Group] = {}
        """By the position of the input and, in a sequence, of the tensor."""
        self._count = 0
        # Where it takes all suspects together, the last one is blamed, and that should be a computed one.
        for position in sorted(positions, key=lambda position: record.step.inputs[position].key >= 0):
            for item, array in enumerate(arrays(record.unrounded[position])):
                if (found := np.flatnonzero(suspect(array))).size:
                    self._groups[position, item] = _Group(self._count, found, array.shape)
                    self._count += found.size

    def blame(self, holds: Callable[[Any], bool]) -> Element | None:
        """A suspect without which the element would not be what it is."""
        if not self._count or self._keeping(0, 0, holds) is not False:
            return None
        number = self._guess()
        if number is None or not self._keeping(number, number + 1, holds):
            number = bisect_left(range(1, self._count), True, key=lambda n: self._keeping(0, n, holds) is not False)
        position, item = next(place for place in reversed(self._groups) if self._groups[place].first <= number)
        group = self._groups[position, item]
        index = tuple(map(int, np.unravel_index(group.offsets[number - group.first], group.shape)))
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
        """Whether `holds` is true of the element if only these suspects are kept. None if there is then no element."""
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
