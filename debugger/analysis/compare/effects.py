"""What the error that an op introduces does to the outputs, measured by running the rest of the model."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair, Trial, in_place_of, shifted
from opstep.analysis.compare.matching import allowance
from opstep.analysis.compare.outputs import Target
from opstep.analysis.compare.reference import Reference
from opstep.analysis.compare.steps import quantizes
from opstep.recording.record import is_port
from opstep.recording.rerun import Change
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

ONE_BY_ONE = 64
"""So many ops are measured singly. Of more, the rest are measured in groups, which keeps the time linear."""
QUANTIZERS_ONE_BY_ONE = 512
"""Quantizers all do some harm, and users pick from their ranking, so more of them are measured singly."""
_CANCELS_WITHIN = 32
"""So many steps after an op are searched for another difference that cancels its own."""


class Effects:
    """The reference is run again with one op's error added, and nothing else.

    Recorded tensors and torch modules cannot be run so, and a quantized reference would amplify any change. Then the
    error is added to the guided run, which is the session with all its other errors taken out.
    """

    def __init__(self, guided: GuidedRun, reference: Reference, targets: Sequence[Target]) -> None:
        self._guided, self._targets = guided, targets
        other = reference.run
        is_rougher = other is not None and quantizes(other) and not quantizes(guided.run) and bool(targets)
        self._other = None if is_rougher else other

    @property
    def reruns_reference(self) -> bool:
        return self._other is not None

    def of(self, pairs: Sequence[Pair], share: float = 1.0) -> float | None:
        """How far the outputs move, with a share of these errors. None if that cannot be measured."""
        at_the_end = [pair for pair in pairs if pair.kind == "gap" and not pair.readers]
        effects = [
            target.difference.measure(self._guided.result(pair), target.expected)
            for pair in at_the_end
            for target in self._targets
            if target.item is pair.item
        ]
        if inside := [pair for pair in pairs if pair not in at_the_end]:
            try:
                effect = self._in_reference(self._other, inside, share) if self._other else self._in_session(inside)
            except OverflowError:
                return None
            except OpError:
                return math.inf
            if effect is None:
                return None
            effects.append(effect)
        return max(effects, default=0.0)

    def search(
        self, groups: Sequence[Sequence[Pair]], singles: int, found: Callable[[int, float | None], None]
    ) -> bool:
        """Measure enough of `groups`, which are in order of suspicion, to find the one with the largest effect.

        Up to `singles` are measured one by one. Says whether none that was left could have the largest effect.
        """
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

        singles = len(groups) if len(groups) <= singles else singles // 4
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
        return not pending or -pending[0][0] <= best

    def _in_reference(self, other: RecordedRun, pairs: Sequence[Pair], share: float) -> float:
        moves: dict[Ref, list[Change]] = {}
        for pair in pairs:
            for landed, old, new in self._landings(pair):
                assert landed.item.ref is not None
                whole = landed.item.load()
                new = new if share == 1 else _between(old, new, share)
                move = partial(shifted, old=landed.layout.undo(old, whole), new=landed.layout.undo(new, whole))
                moves.setdefault(landed.item.ref, []).append(move)
        changes: dict[Ref, Change] = {
            ref: partial(reduce, lambda value, move: move(value), each) for ref, each in moves.items()
        }
        if not changes:
            return 0.0
        if not self._targets:  # The session fails, so all of the reference's outputs count.
            wanted = list(other.outputs.values())
            return max(map(distance, other.what_if(changes, wanted), map(other.value, wanted)))
        targets = [target for target in self._targets if target.item.ref]
        values = other.what_if(changes, [target.item.ref for target in targets if target.item.ref])
        moved = (t.difference.measure(value, t.item.load()) for t, value in zip(targets, values, strict=True))
        return max(moved, default=0.0)

    def _landings(self, pair: Pair) -> Iterator[tuple[Pair, Value, Value]]:
        """Where an error reaches the reference's values: each pair, with its value without the error and with it."""
        if pair.item.ref is not None:
            yield pair, pair.theirs(), self._guided.result(pair)
            return
        trial = self._begun([pair])
        for step in trial:
            if (values := trial.outputs(step)) is None:
                raise OpError("The session cannot go on with this error.")
            for index, (ref, value) in enumerate(zip(step.outputs, values, strict=False)):
                landed = self._guided.pairs.get(ref.key)
                if landed is None or landed.item.ref is None:
                    trial.change(ref, value)
                elif before := self._guided.outputs(step):
                    yield landed, before[index], value

    def _in_session(self, pairs: Sequence[Pair]) -> float | None:
        if not self._targets:
            return None
        guided, trial = self._guided, self._begun(pairs)
        faulty = {pair.ref.key for pair in pairs if pair.kind == "op"}
        for step in trial:
            if (values := trial.outputs(step)) is None:
                return math.inf
            for index, (ref, value) in enumerate(zip(step.outputs, values, strict=False)):
                pair = guided.pairs.get(ref.key)
                if ref.key in trial.values and ref.key not in faulty:
                    value = shifted(value, guided.value(ref), trial.values[ref.key])
                elif pair and pair.introduced and ref.key not in faulty and (before := guided.outputs(step)):
                    value = shifted(in_place_of(value, pair.theirs(), strict=False), before[index], value)
                trial.change(ref, value)
        moved = ((t.difference, t.pair) for t in self._targets if t.pair and t.pair.ref.key in trial.values)
        return max((each.measure(trial.values[pair.ref.key], pair.theirs()) for each, pair in moved), default=0.0)

    def _begun(self, pairs: Sequence[Pair]) -> Trial:
        """The guided run with these errors in it."""
        trial = Trial(self._guided)
        for pair in pairs:
            result = self._guided.result(pair)
            for reader in pair.readers:
                trial.change_operand(reader, pair.ref, result)
            if pair.kind != "gap":
                trial.change(pair.ref, result)
        return trial


def cancelling(guided: GuidedRun, pair: Pair) -> list[Pair]:
    """The later pairs whose errors undo this one's exactly, as where a converter moved a scale to the next layer."""
    trial, passed = Trial(guided), []
    trial.change(pair.ref, guided.result(pair))
    for count, step in enumerate(trial):
        if count == _CANCELS_WITHIN or is_port(step.op) or (values := trial.outputs(step)) is None:
            return []
        for ref, value in zip(step.outputs, values, strict=False):
            if later := guided.pairs.get(ref.key):
                limit = allowance(step, later.item.dtype)
                if (later.introduced or 0) > limit and later.kind == "op":
                    passed.append(later)
                if distance(value, later.theirs()) <= limit:
                    continue
            trial.change(ref, value)
    return passed


@np.errstate(all="ignore")
def _between(old: Value, new: Value, share: float) -> Value:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape and old.dtype in FLOATS):
        return new
    a, b = old.numpy().astype(np.float64), new.numpy().astype(np.float64)
    return wrap(np.where(np.isfinite(a) & np.isfinite(b), a + share * (b - a), a))
