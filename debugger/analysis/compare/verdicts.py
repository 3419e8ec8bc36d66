"""Whether the error that an op introduces is a fault or only rounding, and the evidence either way."""

import reprlib
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from opstep.analysis.compare.distance import coarsest, distance, epsilon, rounding
from opstep.analysis.compare.guided import GuidedRun, Pair, in_place_of
from opstep.analysis.compare.reference import Reference, are_twins, reshaped
from opstep.recording.record import is_port
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.execution.executor import call_op
from opstep.runtime.execution.state import Setup, Step
from opstep.runtime.ops.dialect import kernel_of
from opstep.runtime.values.dtypes import FLOATS, dtype_name
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, describe, lod_of, with_lod, wrap

Verdict = Literal["same", "rounding", "precision", "differs"]
"""With "precision", the op is sound but rounds to another float type than the reference's."""

_USER_KERNEL = "a user's function runs it"
_SMALL = 8
"""A constant of up to so many elements is a setting, like an attribute, rather than a weight."""
_FEW_EPSILONS = 4
"""An op that is known to have been changed differs if it is off by more than so many epsilons on another backend."""
_SLACK_SMOOTH, _SLACK_ROUGH = 4, 1.5
"""The factors on what one random shake moves: two kernels' errors may add up, but a large move needs no margin."""
_ROUGH, _SWAMPED = 0.01, 0.5
"""From the first, a move is large. From the second, it would excuse any fault, and so excuses none."""


class Judge:
    def __init__(self, run: GuidedRun, reference: Reference) -> None:
        self._run, self._reference = run, reference
        self._counts = Counter(step.op.type for step in run.trace.steps)
        self._sums: dict[Tensor, float] = {}

    def verdict(self, pair: Pair) -> Verdict:
        if not pair.introduced:
            return "same"
        region = self._run.region(pair.step)
        dtype = coarsest([pair.item.dtype, *(ref.dtype for step in region for ref in step.outputs)])
        allowance = rounding(dtype) * len(region) ** 0.5
        if pair.ref.dtype != pair.item.dtype and pair.ref.dtype in FLOATS and pair.item.dtype in FLOATS:
            return "differs" if pair.introduced > allowance else "precision"
        if are_twins(pair.step, other := pair.item.step) and other and self.changes(pair):
            same_kernels = pair.step.setup.backend.name == other.setup.backend.name
            if same_kernels or pair.introduced > _FEW_EPSILONS * epsilon(dtype):
                return "differs"
        if pair.introduced <= allowance or pair.introduced <= self._slack(pair, region):
            return "rounding"
        return "differs"

    def changes(self, pair: Pair) -> list[str]:
        """How the op differs from the one that computes its counterpart, where that is of the same type."""
        ours, theirs = pair.step, pair.item.step
        if theirs is None or (ours.op.type, ours.op.domain) != (theirs.op.type, theirs.op.domain):
            return []
        if is_port(ours.op, "feed"):
            return ["it is fed other values"] if distance(ours.inputs[0].pinned, theirs.inputs[0].pinned) else []
        a, b = ours.op.attrs, theirs.op.attrs
        changes = [
            f"its attribute {name} is {_shown(a.get(name))}, not {_shown(b.get(name))}"
            for name in {**a, **b}
            if not np.array_equal(a.get(name, ""), b.get(name, ""))
        ]
        users = [step.kernel for step in (ours, theirs) if step.kernel and step.kernel.user]
        if users and ours.kernel is not theirs.kernel:
            changes.append(_USER_KERNEL + " in the reference" * (ours.kernel not in users))
        for ref, other in zip(ours.inputs, theirs.inputs, strict=False):
            if ref.key < 0 and other.key < 0:
                changes += _constant_change(ref, other)
            elif (ref.key < 0 or other.key < 0) and ref.name == other.name and are_twins(ours, theirs):
                changes.append(f'its input "{ref.name}" was edited{" in the reference" * (other.key < 0)}')
        return changes

    def referee(self, pair: Pair) -> tuple[float, float] | None:
        """How far the session's op and the reference's are from a float64 run, if both were meant to do the same."""
        step, other = pair.step, pair.item.step
        if step.opener or is_port(step.op) or len(self._run.region(step)) > 1:
            return None
        if other and (other.op.type != step.op.type or any(_USER_KERNEL not in c for c in self.changes(pair))):
            return None
        if (kernel := kernel_of(step.op)) is None:
            return None
        pairs = self._run.pairs
        inputs = [_float64(pairs[r.key].theirs() if r.key in pairs else r.pinned) for r in step.inputs]
        try:
            outputs = call_op(step.op, kernel, Setup(NumpyBackend(), {}), inputs, step.occurrence)[0]
        except Exception:  # The kernel takes no float64, so there is no referee.
            return None
        truth = outputs[pair.ref.key - step.outputs[0].key]
        return distance(self._run.output(pair), truth), distance(pair.theirs(), truth)

    def likeliest(self, pair: Pair, region: Sequence[Step]) -> Step:
        """Of the ops that share one counterpart, the likeliest to be at fault.

        That is the one with the largest weight that the reference lacks, else one whose like is right nowhere else,
        else the one of the rarest type, which is the Erf of a GELU rather than its Mul.
        """

        # A value that is computed from weights alone, as by dequantizing one, counts as those weights.
        stored: dict[int, list[Tensor]] = {}

        def weights_of(step: Step) -> list[Tensor]:
            own = [ref.pinned for ref in step.inputs if isinstance(ref.pinned, Tensor) and not is_port(step.op)]
            return own + [weight for ref in step.inputs for weight in stored.get(ref.key, ())]

        for step in region[:-1]:
            if not is_port(step.op) and all(ref.key < 0 or ref.key in stored for ref in step.inputs):
                stored.update(dict.fromkeys((ref.key for ref in step.outputs), weights_of(step)))

        def suspicion(step: Step) -> tuple[int, bool, bool, int, int]:
            weights = [] if any(ref.key in stored for ref in step.outputs) else weights_of(step)
            foreign = [weight.size for weight in weights if weight.size > _SMALL and self._is_foreign(weight)]
            computes = any(ref.dtype in FLOATS for ref in step.outputs)
            unproven = _signature(step) not in self._cleared
            return max(foreign, default=0), unproven, computes, -self._counts[step.op.type], step.position

        if len(region) == 1 or (are_twins(pair.step, pair.item.step) and self.changes(pair)):
            return pair.step
        return max(region, key=suspicion)

    @cached_property
    def _cleared(self) -> set[Hashable]:
        """The signatures of the ops that help to compute some value that is right."""
        pairs = self._run.pairs
        right = [p.step for p in pairs.values() if p.ref.dtype in FLOATS and _is_right(p)]
        return set(map(_signature, self._run.trace.behind(right, lambda r: r.key not in pairs and r.dtype in FLOATS)))

    def _is_foreign(self, weight: Tensor) -> bool:
        """Sums are compared, since a converter may transpose a weight."""
        alike = (other for other in self._reference.weights if other.size == weight.size)
        return not any(abs(self._sum(other) - self._sum(weight)) <= 1e-9 * self._sum(weight) for other in alike)

    def _sum(self, weight: Tensor) -> float:
        if weight not in self._sums:
            numeric = weight.dtype.kind != "O"
            self._sums[weight] = float(np.abs(weight.numpy()).astype(np.float64).sum()) if numeric else 0.0
        return self._sums[weight]

    def _slack(self, pair: Pair, region: Sequence[Step]) -> float:
        """The error that cancellation or a tie can make, told by moving each op's operands by a rounding error."""
        rng = np.random.default_rng(0)
        values: dict[int, Value] = {}

        def read(ref: Ref) -> Value:
            value = values[ref.key] if ref.key in values else self._run.value(ref)
            return value if ref.key < 0 and getattr(value, "size", 0) <= _SMALL else _shaken(value, rng)

        for step in region:
            if (outputs := self._run.rerun(step, read)) is None:
                return 0.0
            values.update((ref.key, value) for ref, value in zip(step.outputs, outputs, strict=False))
        moved = distance(values[pair.ref.key], self._run.output(pair))
        if not moved < _SWAMPED:
            return 0.0
        return moved * (_SLACK_SMOOTH if moved < _ROUGH else _SLACK_ROUGH)


def _is_right(pair: Pair) -> bool:
    return pair.introduced is not None and pair.introduced <= rounding(coarsest([pair.ref.dtype, pair.item.dtype]))


def _signature(step: Step) -> Hashable:
    constants = [ref.pinned for ref in step.inputs if isinstance(ref.pinned, Tensor)]
    settings = [c.numpy().tobytes() if c.size <= _SMALL else c.shape for c in constants]
    return step.op.type, repr(step.op.attrs), step.kernel, *settings


def _constant_change(ref: Ref, other: Ref) -> list[str]:
    a, b = ref.pinned, other.pinned
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and (gap := distance(a, reshaped(b, a.shape)))):
        return []
    if max(a.size, b.size) <= _SMALL:
        return [f'its constant "{ref.name}" is {_shown(a.numpy())}, not {_shown(b.numpy())}']
    if a.shape != b.shape:
        return [f'its weight "{ref.name}" is {describe(a)}, not {describe(b)}']
    stored = "" if a.dtype == b.dtype else f", being {dtype_name(a.dtype)}"
    return [f'its weight "{ref.name}" differs by {gap:.2g}{stored}']


def _shown(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and len(value) <= _SMALL:
        return "[" + ", ".join(map(_shown, value)) + "]"
    return "unset" if value is None else f"{value:.7g}" if isinstance(value, float) else reprlib.repr(value)


def _float64(value: Value) -> Value:
    if isinstance(value, Tensor) and value.dtype in FLOATS:
        return with_lod(wrap(value.numpy().astype(np.float64)), lod_of(value))
    return value


def _shaken(value: Value, rng: np.random.Generator) -> Value:
    """Whole numbers stay as they are: no rounding made them, and they may be sizes or exponents."""
    if not (isinstance(value, Tensor) and value.dtype in FLOATS):
        return value
    array = value.numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        shaken = array * (1 + rng.choice([-2, 2], array.shape) * epsilon(value.dtype))
    return in_place_of(value, wrap(np.where(array == np.round(array), array, shaken)), strict=False)
