"""The session's run, repeated with the reference's value in the place of each value that has a counterpart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.reference import Item, are_twins, reshaped
from opstep.history.cache import ValueCache
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod, wrap

_CACHE_BYTES = 256 << 20


@dataclass(eq=False)
class Pair:
    """A value of the session and its counterpart. The errors are relative L2."""

    step: Step
    ref: Ref
    item: Item
    how: str
    error: float = 0.0
    introduced: float | None = None
    """None where the op cannot run on the reference's inputs."""
    inherited: float | None = None

    def theirs(self) -> Value:
        return self.item.load() if are_twins(self.step, self.item.step) else reshaped(self.item.load(), self.ref.shape)


class GuidedRun:
    def __init__(self, trace: RecordedRun) -> None:
        self.trace = trace
        self.pairs: dict[int, Pair] = {}
        self._moved: set[int] = set()
        """The keys of the values that may differ from the session's own."""
        self._unknown: set[int] = set()
        """The keys of those that could not be computed, and for which the session's own stand in."""
        self._cache = ValueCache()

    def advance(self, step: Step) -> Sequence[Value] | None:
        """A step's outputs from the reference's inputs, if it can run on them. The steps before it come first."""
        keys = [ref.key for ref in step.outputs if ref.key not in self.pairs]
        self._moved.difference_update(keys)
        self._unknown.difference_update(keys)
        values = None if any(ref.key in self._unknown for ref in step.inputs) else self.outputs(step)
        if values is None:
            self._unknown.update(keys)
        elif any(ref.key in self._moved for ref in step.inputs):
            self._moved.update(keys)
        return values

    def pair(self, step: Step, ref: Ref, item: Item, how: str, values: Sequence[Value] | None) -> None:
        """From now on the item stands in for `ref`. `values` is what `advance` gave."""
        pair = Pair(step, ref, item, how)
        own, theirs = self.trace.value(ref), pair.theirs()
        pair.error = distance(own, theirs)
        if values is not None:
            guided = values[ref.key - step.outputs[0].key]
            pair.inherited = distance(own, guided) if ref.key in self._moved else 0.0
            pair.introduced = distance(guided, theirs) if pair.inherited else pair.error
        self.pairs[ref.key] = pair
        self._unknown.discard(ref.key)
        (self._moved.add if pair.error else self._moved.discard)(ref.key)

    def forget_after(self, ref: Ref) -> None:
        self._cache.drop_from(ref.key)

    def outputs(self, step: Step) -> Sequence[Value] | None:
        if not any(ref.key in self._moved for ref in step.inputs):
            return [self.trace.value(ref) if ref.name else None for ref in step.outputs]
        steps = self.trace.behind([step], lambda ref: self._is_computed(ref) and ref.key not in self._cache)
        for each in steps:
            if (values := self.rerun(each, self.value)) is None:
                return None
            for ref, value in zip(each.outputs, values, strict=False):
                self._cache.put(ref, value, repeatable=True)
        self._cache.shrink_to(_CACHE_BYTES)
        return values

    def output(self, pair: Pair) -> Value:
        """What a pair's op gives on the reference's inputs."""
        values = self.outputs(pair.step)
        return None if values is None else values[pair.ref.key - pair.step.outputs[0].key]

    def value(self, ref: Ref) -> Value:
        """What the readers of `ref` get. Raises OverflowError if the reference's value does not fit their type."""
        if ref.key not in self._moved:
            return self.trace.value(ref)
        if ref.key in self.pairs:
            return in_place_of(self.trace.value(ref), self.pairs[ref.key].theirs())
        if ref.key in self._cache:
            return self._cache[ref.key]
        values = self.outputs(writer := self.trace.writer(ref))
        return None if values is None else values[ref.key - writer.outputs[0].key]

    def region(self, step: Step) -> list[Step]:
        """The step, after those that lead up to it from values that have a counterpart."""
        return self.trace.behind([step], lambda ref: ref.key not in self.pairs)

    def rerun(self, step: Step, read: Callable[[Ref], Value]) -> Sequence[Value] | None:
        """None if the step fails on these inputs, or if it would take another way through a branch or a loop."""
        try:
            inputs = [read(ref) for ref in step.inputs]
            if step.opener is not None and any(map(self._steers_elsewhere, step.inputs, inputs)):
                return None
            return repeat(step, inputs)
        except (OpError, OverflowError):
            return None

    def _steers_elsewhere(self, ref: Ref, value: Value) -> bool:
        steers = ref.dtype is not None and ref.dtype.kind in "bi" and ref.nbytes == ref.dtype.itemsize
        return steers and distance(value, self.trace.value(ref)) > 0

    def _is_computed(self, ref: Ref) -> bool:
        return ref.key in self._moved and ref.key not in self.pairs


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
