"""What a repaired model has to meet, and how a model's outputs on some feeds stand to that."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from opstep.analysis.compare.agreement import agree, check_tolerance
from opstep.analysis.repair.feed_store import Arrays
from opstep.runtime.errors import UsageError

Metric = Callable[..., Any]

AIM = 0.75
"""A search stays within this share of what is allowed, since other feeds' errors are a little larger."""


class Mark(NamedTuple):
    """Of one feed."""

    error: float
    agrees: bool
    drop: float


@dataclass(frozen=True)
class Goal:
    tolerance: float | None
    metric: Metric | None
    max_drop: float

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance)
        if self.metric is not None and not callable(self.metric):
            raise UsageError(f"metric must be a function of the outputs and the float model's, not {self.metric!r}.")
        if not isinstance(self.max_drop, Real) or not self.max_drop >= 0:
            raise UsageError(f"max_drop must be a number from 0 up, not {self.max_drop!r}.")

    @property
    def is_set(self) -> bool:
        return self.tolerance is not None or self.metric is not None

    def mark(self, outputs: Arrays, expected: Arrays, label: Hashable) -> Mark:
        # With no tolerance to judge the parts by, the largest one leaves the error of the whole.
        agreement = agree(outputs, expected, math.inf if self.tolerance is None else self.tolerance)
        drop = self._score(expected, expected, label) - self._score(outputs, expected, label)
        return Mark(agreement.error, agreement.ok or self.tolerance is None, drop if drop == drop else math.inf)

    def is_met(self, marks: Sequence[Mark], share: float = 1.0) -> bool:
        """`share` is how much of the tolerance and of the drop may be used."""
        is_near = all(self.is_near(mark, share) for mark in marks)
        return is_near and (self.metric is None or mean_drop(marks) <= share * self.max_drop)

    def is_near(self, mark: Mark, share: float) -> bool:
        return self.tolerance is None or (mark.agrees and mark.error <= share * self.tolerance)

    def describe(self) -> str:
        parts = [] if self.tolerance is None else [f"the tolerance of {self.tolerance:g}"]
        return " and ".join(parts if self.metric is None else [*parts, f"the allowed drop of {self.max_drop:g}"])

    def _score(self, outputs: Arrays, expected: Arrays, label: Hashable) -> float:
        if self.metric is None:
            return 0.0
        arguments = (outputs, expected, label)[: _arity(self.metric)]
        score = self.metric(*arguments)
        try:
            return float(score.item() if hasattr(score, "item") else score)
        except (TypeError, ValueError) as error:
            raise UsageError(f"metric must return one number for a feed, but gave {score!r:.80}.") from error


def worst_error(marks: Sequence[Mark]) -> float:
    return max((mark.error for mark in marks), default=math.inf)


def mean_drop(marks: Sequence[Mark]) -> float:
    return statistics.fmean(mark.drop for mark in marks) if marks else 0.0


def _arity(metric: Metric) -> int:
    """How many of the outputs, the float model's outputs and the feed's label a metric asks for."""
    parameters = inspect.signature(metric).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    count = sum(p.kind in positional and p.default is p.empty for p in parameters)
    if count > 3:
        raise UsageError("metric takes the outputs, the float model's outputs and, if it likes, the feed's label.")
    return count or 2
