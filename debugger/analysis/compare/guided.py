"""The session's run, repeated with the reference's value in the place of each value that has a counterpart.

A sound op then equals its counterpart, whatever went wrong before it.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.layouts import AS_IS, Layout
from opstep.analysis.compare.reference import Hint, Item
from opstep.analysis.compare.steps import data_of, slot, stored_values
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod, wrap

_CACHE_BYTES = 256 << 20

Read: TypeAlias = Callable[[Step, Ref], Value]
"""Gives a step one of its operands."""


@dataclass(eq=False)
class Pair:
    """A value of the session and its counterpart. The errors are relative L2."""

    step: Step
    ref: Ref
    item: Item
    how: str
    layout: Layout = AS_IS
    kind: Literal["op", "quantizer", "gap"] = "op"
    """In a "gap", the reference computes the item from the value's counterpart, and the session does nothing."""
    sure: bool = True
    error: float = 0.0
    introduced: float | None = None
    """None where the op cannot run on the reference's inputs."""
    inherited: float | None = None
    result: Callable[[], Value] | None = None
    """What the session makes of the reference's values here, if repeating the step would not tell."""
    readers: list[Step] = field(default_factory=list)
    """For a gap: the steps at its far end, which expect the item."""
    minor: bool = False
    """It gets a row only if it differs."""

    def theirs(self) -> Value:
        """The counterpart, in the session's layout."""
        return self.layout.apply(self.item.load())


class GuidedRun:
    def __init__(self, run: RecordedRun) -> None:
        self.run = run
        self.stored = stored_values(run)
        self.pairs: dict[int, Pair] = {}
        self.gaps: dict[tuple[int, int], Pair] = {}
        """By a reader's position and the key of the value that it reads."""
        self.extras: list[Pair] = []
        """Gaps, and quantizers between values that have no counterpart."""
        self.transparent: dict[Step, bool] = {}
        """The quantize and dequantize steps that are passed over, each with whether it stands for a ReLU too."""
        self.rounded_items: dict[Item, Item] = {}
        """If only the reference is quantized: by each item that it quantizes, what comes back."""
        self.rounded_weights: dict[int, Value] = {}
        """And by the id of each weight of the session, the reference's rounded copy."""
        self._moved: set[int] = set()
        """The keys of the values that may differ from the session's own."""
        self._unknown: set[int] = set()
        """The keys of those that could not be computed, and for which the session's own stand in."""
        self._cache: OrderedDict[Ref, Value] = OrderedDict()
        self._cached_bytes = 0

    def advance(self, step: Step) -> Sequence[Value] | None:
        """A step's outputs from the reference's inputs, if it can run on them. The steps before it come first."""
        keys = [ref.key for ref in step.outputs if ref.key not in self.pairs]
        self._moved.difference_update(keys)
        self._unknown.difference_update(keys)
        values = None if any(ref.key in self._unknown for ref in step.inputs) else self.outputs(step)
        if values is None:
            self._unknown.update(keys)
        elif self._is_moved(step):
            self._moved.update(keys)
        return values

    def pair(self, step: Step, ref: Ref, hint: Hint, values: Sequence[Value] | None) -> Pair:
        """From now on the item stands in for `ref`. `values` is what `advance` gave."""
        pair = Pair(step, ref, hint.item, hint.how, hint.layout, sure=hint.sure, minor=hint.item.minor)
        self.measure(pair, None if values is None else [values[slot(ref, step)]])
        self.add(pair)
        return pair

    def add(self, pair: Pair) -> None:
        self.pairs[pair.ref.key] = pair
        self._unknown.discard(pair.ref.key)
        if pair.error:
            self._moved.add(pair.ref.key)
        else:
            self._moved.discard(pair.ref.key)

    def measure(self, pair: Pair, guided: Sequence[Value] | None) -> None:
        """Fill in a pair's errors. `guided` holds its value from the reference's inputs, if there is one."""
        own, theirs = self.run.value(pair.ref), pair.theirs()
        pair.error, pair.introduced, pair.inherited = distance(own, theirs), None, None
        if guided is not None:
            pair.inherited = distance(own, guided[0])
            pair.introduced = distance(guided[0], theirs) if pair.inherited else pair.error

    def bridge(self, ref: Ref, item: Item, layout: Layout, readers: Iterable[Step]) -> None:
        """Give these readers of a paired value the later item that they expect."""
        gap = next((p for p in self.extras if p.kind == "gap" and p.ref is ref and p.item is item), None)
        if gap is None:
            gap = Pair(self.run.writer(ref), ref, item, "structure", layout, "gap", result=self.pairs[ref.key].theirs)
            self.measure(gap, [self.result(gap)])
            self.extras.append(gap)
        for reader in readers:
            gap.readers.append(reader)
            self.gaps[reader.position, ref.key] = gap

    def outputs(self, step: Step) -> Sequence[Value] | None:
        if not self._is_moved(step):
            return [self.run.value(ref) if ref.name else None for ref in step.outputs]
        values = None
        for each in self.run.behind([step], lambda ref: self._is_computed(ref) and ref not in self._cache):
            if (values := self.rerun(each, self.read)) is None:
                return None
            for ref, value in zip(each.outputs, values, strict=False):
                self._cached_bytes += 0 if ref in self._cache else ref.nbytes
                self._cache[ref] = value
                self._cache.move_to_end(ref)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[0].nbytes
        return values

    def result(self, pair: Pair) -> Value:
        """What the session makes of the reference's inputs at a pair."""
        if pair.result:
            return pair.result()
        values = self.outputs(pair.step)
        return None if values is None else values[slot(pair.ref, pair.step)]

    def value(self, ref: Ref) -> Value:
        """What stands for a value. Raises OverflowError if the reference's does not fit the session's type."""
        if ref.key < 0:
            return self.rounded_weights.get(id(ref.pinned), ref.pinned)
        if ref.key not in self._moved:
            return self.run.value(ref)
        if ref.key in self.pairs:
            return in_place_of(self.run.value(ref), self.pairs[ref.key].theirs())
        if ref in self._cache:
            return self._cache[ref]
        values = self.outputs(writer := self.run.writer(ref))
        return None if values is None else values[slot(ref, writer)]

    def read(self, step: Step, ref: Ref) -> Value:
        if gap := self.gaps.get((step.position, ref.key)):
            return in_place_of(self.run.value(ref), gap.theirs())
        return self.value(ref)

    def region(self, step: Step) -> list[Step]:
        """The step, after those that lead up to it from values that have a counterpart."""
        return self.run.behind([step], lambda ref: ref.key not in self.pairs)

    def is_constant(self, ref: Ref) -> bool:
        return bool(ref.name) and (ref.key < 0 or ref.key in self.stored)

    def rerun(self, step: Step, read: Read) -> Sequence[Value] | None:
        """None if the step fails on these inputs, or if it would take another way through a branch or a loop."""
        try:
            if step in self.transparent:
                data = read(step, data_of(step))
                rectifies = self.transparent[step] and isinstance(data, Tensor)
                return [wrap(np.maximum(np.asarray(data), 0)) if rectifies else data]
            inputs = [read(step, ref) for ref in step.inputs]
            if step.opener is not None and any(map(self._steers_elsewhere, step.inputs, inputs)):
                return None
            return repeat(step, inputs)
        except (OpError, OverflowError):
            return None

    def close(self) -> None:
        self._cache.clear()

    def _is_moved(self, step: Step) -> bool:
        return step in self.transparent or any(
            ref.key in self._moved or (step.position, ref.key) in self.gaps or id(ref.pinned) in self.rounded_weights
            for ref in step.inputs
        )

    def _steers_elsewhere(self, ref: Ref, value: Value) -> bool:
        steers = ref.dtype is not None and ref.dtype.kind in "bi" and ref.nbytes == ref.dtype.itemsize
        return steers and distance(value, self.run.value(ref)) > 0

    def _is_computed(self, ref: Ref) -> bool:
        return ref.key in self._moved and ref.key not in self.pairs


class Trial:
    """The guided run with a few values changed, carried forward one step at a time."""

    def __init__(self, guided: GuidedRun) -> None:
        self._guided = guided
        self.values: dict[int, Value] = {}
        """By key, the values that are not the guided run's."""
        self._operands: dict[tuple[int, int], Value] = {}
        self._waiting: list[int] = []
        self._seen: set[int] = set()

    def change(self, ref: Ref, value: Value) -> None:
        """Give all readers of a value another."""
        self.values[ref.key] = value
        for reader in self._guided.run.readers.get(ref.key, ()):
            self._reach(reader)

    def change_operand(self, reader: Step, ref: Ref, value: Value) -> None:
        self._operands[reader.position, ref.key] = value
        self._reach(reader)

    def __iter__(self) -> Iterator[Step]:
        """The steps that a change has reached, in order. To carry it on, call `outputs` and then `change`."""
        while self._waiting:
            yield self._guided.run.steps[heapq.heappop(self._waiting)]

    def outputs(self, step: Step) -> Sequence[Value] | None:
        return self._guided.rerun(step, self.read)

    def read(self, step: Step, ref: Ref) -> Value:
        if (place := (step.position, ref.key)) in self._operands:
            return self._operands[place]
        if ref.key not in self.values:
            return self._guided.read(step, ref)
        if place in self._guided.gaps:
            return shifted(self._guided.read(step, ref), self._guided.value(ref), self.values[ref.key])
        return self.values[ref.key]

    def _reach(self, step: Step) -> None:
        if step.position not in self._seen:
            self._seen.add(step.position)
            heapq.heappush(self._waiting, step.position)


@np.errstate(all="ignore")
def in_place_of(old: Value, new: Value, *, strict: bool = True) -> Value:
    """`new` with the dtype and sequence offsets of `old`. With `strict`, a number too large raises OverflowError."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or "O" in (old.dtype.kind, new.dtype.kind):
        return new
    if new.dtype != old.dtype:
        array = new.numpy().astype(old.dtype)
        if strict and old.dtype in FLOATS and (np.isfinite(array) != np.isfinite(new.numpy())).any():
            raise OverflowError
        new = wrap(array)
    return with_lod(new, lod_of(old)) if new.shape == old.shape else new


@np.errstate(all="ignore")
def shifted(value: Value, old: Value, new: Value) -> Value:
    """`value` moved as far as `old` is from `new`, so that errors which arrive from earlier ops are kept."""
    if not (isinstance(value, Tensor) and isinstance(old, Tensor) and isinstance(new, Tensor)):
        return new
    if value.dtype not in FLOATS or not value.shape == old.shape == new.shape or not distance(value, old):
        return in_place_of(value, new, strict=False)
    here, before, after = (side.numpy().astype(np.float64) for side in (value, old, new))
    moved, same = (here - before) + after, (before == after) | (np.isnan(before) & np.isnan(after))
    return in_place_of(value, wrap(np.where(np.isfinite(moved), moved, np.where(same, here, after))), strict=False)
