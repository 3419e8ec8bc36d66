"""Watches, which stop a run after the op that makes a condition true."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opstep.control.gate import call_predicate
from opstep.control.patterns import matcher
from opstep.control.stop import Stop
from opstep.control.traps import Moment, Rule, Steps, Trap
from opstep.history.recall import Read
from opstep.runtime.errors import UsageError, did_you_mean, listed
from opstep.runtime.execution.state import Step
from opstep.runtime.primitives import statistics
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.sequences import tensors_where
from opstep.runtime.values.tensor import Tensor, format_shape, tensors_in

CONDITIONS = ("nan", "inf", "fp16_overflow", "zeros", "range", "shape")
_FP16_MAX = 65504.0

Condition = Callable[[Tensor], str]
"""What is the matter with a tensor, in words that follow its name, or nothing."""


class Watch(Trap):
    """Made by `Session.watch`."""


class WatchRule(Rule[Watch]):
    def __init__(
        self,
        names: Collection[str],
        condition: str | Callable[[Any], Any],
        on: str | Sequence[str] | None,
        share: float | None,
        low: float | None,
        high: float | None,
    ) -> None:
        label, self._condition = _condition(condition, share, low, high, floats_only=on is None)
        patterns: list[Any] = [] if on is None else list(on) if isinstance(on, list | tuple) else [on]
        self._patterns = [matcher(pattern, names, "the name of any variable") for pattern in patterns]
        self._needs_floats = condition in ("nan", "inf", "fp16_overflow")
        super().__init__(f"{label} on {listed(patterns)}" if patterns else label, Watch)
        self.arguments = {
            "condition": condition,
            "on": tuple(patterns) or None,
            "share": share,
            "low": low,
            "high": high,
        }
        self.shapes: dict[tuple[str, str], list[tuple[Moment, tuple[int, ...]]]] = {}
        """For the shape watch, by op and variable: the moments at which the shape changed, and to what."""

    @property
    def sees_every_step(self) -> bool:
        """The shape watch compares a step with earlier ones, so it must see those at which it cannot stop too."""
        return self._condition is None

    def stop(self, call: int, step: Step, read: Read) -> Stop | None:
        for ref in step.outputs:
            if self._needs_floats and ref.dtype in INTS:  # In some models, half the ops work on shapes.
                continue
            try:
                found = self._watches(ref) and self._test(call, step, ref, read)
                if found and not self._inherits(step, read):
                    return Stop("watch", step.op, f'Stopped after {step.op}: "{ref.name}" {found}.')
            except Exception as error:
                message = f'The watch {self} raised {error!r} on "{ref.name}", after {step.op}.'
                return Stop("watch", step.op, message, error)
        return None

    def _watches(self, ref: Ref) -> bool:
        return bool(ref.name) and (not self._patterns or any(matches(ref.name) for matches in self._patterns))

    def _test(self, call: int, step: Step, ref: Ref, read: Read) -> str:
        found = self._new_shape((call, step.position), step, ref) if self._condition is None else self._find(ref, read)
        if found or ref.known(self._key):
            ref.remember(self._key, found)
        return found

    def _find(self, ref: Ref, read: Read) -> str:
        if self._condition is not None:
            value = read(ref)
            if type(value) is Tensor:
                return self._condition(value)
            # A user's function may change its mind, so only a built-in condition's answers are used again.
            is_built_in = isinstance(self.arguments["condition"], str)
            for tensor in tensors_where(value, self._condition) if is_built_in else tensors_in(value):
                if found := self._condition(tensor):
                    return found
        return ""

    def _inherits(self, step: Step, read: Read) -> bool:
        """No step made a weight, a feed or an edit, so the first op to pass on its fault is the one to stop at."""
        inputs = [ref for ref in step.inputs if ref.key >= 0 and self._watches(ref)]
        return any(ref.known(self._key) for ref in inputs) or any(self._find(ref, read) for ref in inputs)

    @property
    def _key(self) -> object:
        return self._condition or "new shape"

    def _new_shape(self, moment: Moment, step: Step, ref: Ref) -> str:
        if ref.shape is None:
            return ""
        changes = self.shapes.setdefault((step.op.name, ref.name), [])
        earlier = bisect_left(changes, (moment,))
        before = changes[earlier - 1][1] if earlier else None
        if before != ref.shape and changes[earlier : earlier + 1] != [(moment, ref.shape)]:
            changes.insert(earlier, (moment, ref.shape))
        if before is None or before == ref.shape:
            return ""
        return f"changed shape from {format_shape(before)} to {format_shape(ref.shape)}"

    def learn(self, start: Moment, stop: Moment, steps: Steps) -> None:
        """The shape watch needs to know the steps that it did not see."""
        if self._condition is None:
            for call, step, read in steps(start, stop):
                for ref in filter(self._watches, step.outputs):
                    self._test(call, step, ref, read)

    def forget_from(self, moment: Moment) -> None:
        self.shapes = {key: changes[: bisect_left(changes, (moment,))] for key, changes in self.shapes.items()}

    def begin_next_call(self, end: Moment, steps: Steps) -> None:
        """The watch has seen the call that ends."""

    def jump_to_call(self, call: int, steps: Steps) -> None:
        self.learn((call - 1, 0), (call, 0), steps)

    def begin_first_call(self) -> None:
        self.shapes = {}

    def copy(self) -> WatchRule:
        twin = super().copy()
        twin.shapes = {key: changes.copy() for key, changes in self.shapes.items()}
        return twin


def _condition(
    condition: object, share: float | None, low: float | None, high: float | None, floats_only: bool
) -> tuple[str, Condition | None]:
    """A label and the test. The shape watch has no test of a tensor alone."""
    if not callable(condition) and condition not in CONDITIONS:
        hint = did_you_mean(str(condition), CONDITIONS)
        raise UsageError(f"A watch is a function of an array, or one of {listed(CONDITIONS, 6)}.{hint}")
    if share is not None and (condition != "zeros" or not isinstance(share, int | float) or not 0 < share <= 1):
        raise UsageError('share goes with the watch "zeros", and is above 0 and at most 1.')
    if (condition == "range") != (low is not None or high is not None):
        raise UsageError('low and high go with the watch "range", which needs at least one of them.')
    if callable(condition):
        label = getattr(condition, "__name__", "a predicate")
        return label, lambda x: f"satisfies {label}" if call_predicate(condition, x.numpy()) else ""
    match condition:
        case "nan":
            return "nan", lambda x: _counted(x, "NaN", statistics.statistics(x).nans) if statistics.has_nan(x) else ""
        case "inf":
            return "inf", _infinities
        case "fp16_overflow":
            return "fp16_overflow", _outside(-_FP16_MAX, _FP16_MAX, "float16's range", floats_only=True)
        case "zeros":
            return f"zeros, {share or 1:.0%}", _zeros(share or 1, floats_only)
        case "range":
            bottom, top = float("-inf" if low is None else low), float("inf" if high is None else high)
            if not bottom <= top:
                raise UsageError(f"low must not be above high, got {low} and {high}.")
            return f"outside [{bottom:g}, {top:g}]", _outside(bottom, top, f"[{bottom:g}, {top:g}]", floats_only)
    return "shape", None


def _counted(x: Tensor, what: str, count: int) -> str:
    return f"has {what} in {count:,} of its {x.size:,} elements"


def _infinities(x: Tensor) -> str:
    if not statistics.has_inf(x):
        return ""
    summary = statistics.statistics(x)
    return _counted(x, "Inf", summary.pos_infs + summary.neg_infs)


def _outside(low: float, high: float, label: str, floats_only: bool) -> Condition:
    def find(x: Tensor) -> str:
        bounds = statistics.value_range(x) if x.dtype in FLOATS or not floats_only else None
        if bounds is None or (low <= bounds[0] and bounds[1] <= high):
            return ""
        return f"reaches {bounds[1] if bounds[1] > high else bounds[0]:.6g}, outside {label}"

    return find


def _zeros(share: float, floats_only: bool) -> Condition:
    def find(x: Tensor) -> str:
        if not x.size or (floats_only and x.dtype not in FLOATS):
            return ""
        zeros = statistics.count_zeros(x)
        if zeros == x.size:
            return "is all zeros"
        return _counted(x, "0", zeros) if zeros / x.size >= share else ""

    return find
