"""What the error that an op introduces does to the outputs, measured by running the rest of the model."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair, in_place_of
from opstep.analysis.compare.reference import Reference, reshaped
from opstep.recording.rerun import Change
from opstep.runtime.errors import OpError
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

ONE_BY_ONE = 64
"""So many ops are measured singly. The rest are measured in groups, and a group is split while it could win."""


class Effects:
    """A reference that can run is given an op's error and nothing else. Otherwise the session is rid of that error."""

    def __init__(self, run: GuidedRun, reference: Reference, targets: Sequence[Pair]) -> None:
        self._run, self._targets, self._injects = run, targets, reference.trace is not None
        self._trace = reference.trace or run.trace
        self._wanted = [self._ref(pair) for pair in targets]
        if reference.trace and run.trace.failure:
            self._wanted = list(reference.trace.outputs.values())

    def of(self, pairs: Sequence[Pair]) -> float | None:
        """How far the outputs move. None if that cannot be measured."""
        if not self._injects and self._run.trace.failure:
            return None
        changes: dict[Ref, Change] = {self._ref(pair): partial(self._change, pair) for pair in pairs}
        try:
            outputs = self._trace.what_if(changes, self._wanted)
        except OverflowError:
            return None
        except OpError:
            return math.inf
        before = list(map(self._trace.value, self._wanted))
        if self._injects:
            return max(map(distance, outputs, before))
        right = [pair.theirs() for pair in self._targets]
        return max(map(distance, map(_shifted, right, outputs, before), right))

    def search(self, groups: Sequence[Sequence[Pair]], found: Callable[[int, float | None], None]) -> None:
        """Measure enough of `groups`, which are in order of suspicion, to find the one with the largest effect."""
        best = 0.0
        pending: list[tuple[float, list[int]]] = []

        def measure(indices: list[int]) -> None:
            nonlocal best
            effect = self.of([pair for index in indices for pair in groups[index]])
            if len(indices) == 1:
                best = max(best, effect or 0.0)
                found(indices[0], effect)
            else:
                heapq.heappush(pending, (-math.inf if effect is None else -effect, indices))

        singles = len(groups) if len(groups) <= ONE_BY_ONE else ONE_BY_ONE // 4
        for index in range(singles):
            measure([index])
        if rest := sorted(range(singles, len(groups)), key=lambda index: groups[index][0].step.position):
            measure(rest)
        for _ in range(ONE_BY_ONE // 2):
            if not pending or -pending[0][0] <= best:
                break
            _, indices = heapq.heappop(pending)
            measure(indices[: len(indices) // 2])
            measure(indices[len(indices) // 2 :])

    def _ref(self, pair: Pair) -> Ref:
        return pair.item.ref or pair.ref

    def _change(self, pair: Pair, value: Value) -> Value:
        ours, theirs = self._run.output(pair), pair.theirs()
        old, new = (theirs, ours) if self._injects else (ours, theirs)
        if pair.item.shape != pair.ref.shape and getattr(theirs, "shape", None) == pair.ref.shape:
            old, new = (reshaped(side, self._ref(pair).shape) for side in (old, new))
        return in_place_of(value, _shifted(value, old, new), strict=not self._injects)


@np.errstate(all="ignore")
def _shifted(value: Value, old: Value, new: Value) -> Value:
    """`value` moved as far as `old` is from `new`, so that errors which arrive from earlier ops are kept."""
    if not (isinstance(value, Tensor) and isinstance(old, Tensor) and isinstance(new, Tensor)):
        return new
    if value.dtype not in FLOATS or not value.shape == old.shape == new.shape or not distance(value, old):
        return new
    here, before, after = (side.numpy().astype(np.float64) for side in (value, old, new))
    shifted, same = (here - before) + after, (before == after) | (np.isnan(before) & np.isnan(after))
    return wrap(np.where(np.isfinite(shifted), shifted, np.where(same, here, after)))
