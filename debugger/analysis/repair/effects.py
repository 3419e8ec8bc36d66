"""The effect of each quantizer: how far the outputs move when it is the only one in the model.

Taking one quantizer out of the quantized model would show nothing where a second one ruins the outputs too.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opstep.analysis.compare.distance import array_distance
from opstep.analysis.repair.feed_store import MEMORY_BYTES, Arrays
from opstep.analysis.workers import Portable, program_of
from opstep.runtime.dialects.onnx.rewriting.grids import extremes_of
from opstep.runtime.dialects.onnx.rewriting.quantized import Choice, QuantizedModel
from opstep.runtime.dialects.onnx.rewriting.sites import Change
from opstep.runtime.dialects.onnx.rewriting.stages import Stages
from opstep.runtime.values.device import HostArray

_RUINED = 2.0
"""A larger error says no more than this one does, and a NaN counts as this."""
_SAMPLE, _SAMPLED_FEEDS = 2048, 16
"""So many numbers of an activation are kept from so many feeds, to choose its scale by."""

Experiment: TypeAlias = tuple[int, Change | None]
"""A site as it is or with a change, while all the others are in float."""


class Effect(NamedTuple):
    """Relative L2 errors, as the root of their mean square over the feeds."""

    outputs: float
    scores: float
    """Before a softmax or a sigmoid that ends the model."""

    @property
    def harm(self) -> float:
        """A square, since the errors of several quantizers add up as squares."""
        return self.outputs**2 + self.scores**2

    def pooled(self, other: Effect, share: float) -> Effect:
        """Over the feeds of both, of which the other's are this share."""
        return Effect(*(math.sqrt((1 - share) * a**2 + share * b**2) for a, b in zip(self, other, strict=True)))


class Bench:
    """Runs a quantized model with any changes, op for op as it is written."""

    def __init__(self, model: QuantizedModel) -> None:
        self.model, self._scores = model, model.scores()
        self._extra = [name for site in model.sites for name in site.extra_reads]
        self._stages = Stages(model.wiring, self._extra, self._scores)
        self.all_float = {number: site.to_float for number, site in enumerate(model.sites)}

    def effects(self, experiments: Iterable[Experiment], feeds: Sequence[Arrays]) -> Iterator[Effect]:
        def alone(number: int, change: Change | None) -> Choice:
            choice = {other: floated for other, floated in self.all_float.items() if other != number}
            return choice if change is None else {**choice, number: change}

        return self.errors((alone(*experiment) for experiment in experiments), feeds)

    def errors(self, choices: Iterable[Choice], feeds: Sequence[Arrays]) -> Iterator[Effect]:
        """Against the model with every site in float, on as many of the feeds as fit in memory."""
        stages, outputs = self._stages, self.model.wiring.outputs
        base = stages.plan(self.model.patches(self.all_float))
        earlier, held = [], 0
        for feed in feeds:
            earlier.append(stages.run(base, feed))
            held += sum(getattr(value, "nbytes", 0) for value in earlier[-1].values())
            if held > MEMORY_BYTES:
                break
        for choice in choices:
            plan = stages.plan(self.model.patches(choice))
            squares = np.zeros(2)
            for before in earlier:
                after = stages.run(plan, {}, (base, before))
                squares += [_error(after, before, names) ** 2 for names in (outputs, self._scores)]
            yield Effect(*np.sqrt(squares / len(earlier)).tolist())

    def float_values(self, names: Collection[str], feed: Arrays) -> Arrays:
        """With every site in float."""
        stages = Stages(self.model.wiring, self._extra, names)
        values = stages.run(stages.plan(self.model.patches(self.all_float)), feed)
        return {name: values[name] for name in names if name in values}

    def samples(self, numbers: Sequence[int], feeds: Iterable[Arrays]) -> dict[int, tuple[HostArray, HostArray]]:
        """For the sites that watch an activation: some of its numbers in the float model, and its extremes."""
        watched = {number: name for number in numbers if (name := self.model.sites[number].watched)}
        stages = Stages(self.model.wiring, self._extra, set(watched.values()))
        plan, random = stages.plan(self.model.patches(self.all_float)), np.random.default_rng(0)
        drawn: dict[int, list[tuple[HostArray, HostArray]]] = {number: [] for number in watched}
        for count, feed in enumerate(feeds if watched else ()):
            values = stages.run(plan, feed)
            for number, name in watched.items():
                data = values[name].astype(np.float32).ravel()
                sample = random.choice(data, _SAMPLE) if data.size > _SAMPLE else data
                drawn[number].append((sample if count < _SAMPLED_FEEDS else np.empty(0, np.float32), extremes_of(data)))
        return {
            n: (np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts]))
            for n, parts in drawn.items()
        }


@dataclass(frozen=True)
class Job:
    """The experiments that one worker makes."""

    models: tuple[Portable, Portable]
    feeds: Sequence[Arrays]

    def __call__(self, experiments: Sequence[Experiment]) -> list[Effect]:
        return list(Bench(QuantizedModel(*map(program_of, self.models))).effects(experiments, self.feeds))


def _error(after: Arrays, before: Arrays, names: Sequence[str]) -> float:
    errors = (_distance(after[name], before[name]) for name in names)
    return min(max(errors, default=0.0), _RUINED)


def _distance(a: Any, b: Any) -> float:
    if isinstance(a, np.ndarray):
        return 0.0 if a is b else array_distance(a, b)
    if isinstance(a, dict):
        return array_distance(np.array([a.get(key, math.inf) for key in b]), np.array(list(b.values())))
    return max(map(_distance, a, b), default=0.0) if len(a) == len(b) else math.inf
