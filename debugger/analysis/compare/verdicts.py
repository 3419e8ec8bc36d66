"""Whether the error that an op introduces is a fault or only rounding, and the evidence either way."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from opstep.analysis.compare.distance import coarsest, distance, epsilon, rounding
from opstep.analysis.compare.guided import GuidedRun, Pair, in_place_of
from opstep.analysis.compare.layouts import layouts
from opstep.analysis.compare.steps import SETTING, are_twins, meaning, slot
from opstep.recording.record import is_port
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.execution.executor import call_op
from opstep.runtime.execution.state import Setup, Step
from opstep.runtime.ops.dialect import dialect_of, kernel_of
from opstep.runtime.values.dtypes import FLOATS, dtype_name
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, describe, lod_of, with_lod, wrap

Verdict = Literal["same", "rounding", "precision", "differs"]
"""With "precision", the op is sound but rounds to another float type than the reference's."""

_FEW_EPSILONS = 4
"""An op that is known to have been changed differs if it is off by more than so many epsilons on another backend."""
_SLACK_SMOOTH, _SLACK_ROUGH = 4, 1.5
"""The factors on what one random shake moves: two kernels' errors may add up, but a large move needs no margin."""
_ROUGH, _SWAMPED = 0.01, 0.5
"""From the first, a move is large. From the second, it would excuse any fault, and so excuses none."""


class Judge:
    def __init__(self, guided: GuidedRun) -> None:
        self._guided = guided

    def verdict(self, pair: Pair) -> Verdict:
        if not pair.introduced:
            return "same"
        if pair.kind != "op":
            return "rounding" if pair.introduced <= rounding(coarsest([pair.ref.dtype])) else "differs"
        region = self._guided.region(pair.step)
        allowance = allowance_for(pair, region)
        if pair.ref.dtype != pair.item.dtype and pair.ref.dtype in FLOATS and pair.item.dtype in FLOATS:
            sound = pair.introduced <= allowance or self._only_rounds_operands(pair, allowance)
            return "precision" if sound else "differs"
        if are_twins(pair.step, other := pair.item.step) and other and changes(pair):
            same_kernels = pair.step.backend_name == other.backend_name
            if same_kernels or pair.introduced > _FEW_EPSILONS * epsilon(coarsest([pair.ref.dtype])):
                return "differs"
        if pair.introduced <= allowance or pair.introduced <= self._slack(pair, region):
            return "rounding"
        return "precision" if self._only_rounds_operands(pair, allowance) else "differs"

    def referee(self, pair: Pair) -> tuple[float, float] | None:
        """How far the session's op and the reference's are from a float64 run, if both were meant to do the same."""
        step, other = pair.step, pair.item.step
        if step.opener or is_port(step.op) or pair.kind != "op" or len(self._guided.region(step)) > 1:
            return None
        if pair.item.kind and not (other and self._is_same_call(pair, other)):
            return None
        if (kernel := kernel_of(step.op)) is None:
            return None
        inputs = [_float64(self._uncast(step, ref)) for ref in step.inputs]
        try:
            outputs = call_op(step.op, kernel, Setup(NumpyBackend(), {}), inputs, step.occurrence)[0]
        except Exception:  # The kernel takes no float64, so there is no referee.
            return None
        truth = outputs[slot(pair.ref, step)]
        if describe(_float64(pair.theirs())) != describe(truth):
            return None
        return distance(self._guided.result(pair), truth), distance(pair.theirs(), truth)

    def _is_same_call(self, pair: Pair, other: Step) -> bool:
        """Whether the reference's op has the same type and settings, and the counterparts as its operands."""
        step, pairs = pair.step, self._guided.pairs
        operands = zip(step.inputs, other.inputs, strict=False)
        alike = all(pairs[ours.key].item.ref is theirs for ours, theirs in operands if ours.key in pairs)
        return alike and other.op.type == step.op.type and not _changed_settings(step, other)

    def _uncast(self, step: Step, ref: Ref) -> Value:
        """An operand as the reference has it, in the reference's own dtype."""
        pair = self._guided.gaps.get((step.position, ref.key)) or self._guided.pairs.get(ref.key)
        return pair.theirs() if pair else self._guided.value(ref)

    def _only_rounds_operands(self, pair: Pair, allowance: float) -> bool:
        """Whether the op is right on the reference's operands until those are rounded to the session's type."""
        step, pairs = pair.step, self._guided.pairs
        narrowed = any(ref.key in pairs and ref.dtype != pairs[ref.key].item.dtype for ref in step.inputs)
        if not narrowed or step.opener or pair.introduced == math.inf:
            return False
        outputs = self._guided.rerun(replace(step, setup=step.setup._replace(precision=None)), self._uncast)
        if outputs is None:
            return False
        rounded = in_place_of(self._guided.run.value(pair.ref), outputs[slot(pair.ref, step)], strict=False)
        return distance(rounded, pair.theirs()) <= allowance

    def _slack(self, pair: Pair, region: Sequence[Step]) -> float:
        """The error that cancellation or a tie can make, told by moving each op's operands by a rounding error."""
        rng = np.random.default_rng(0)
        values: dict[int, Value] = {}

        def read(step: Step, ref: Ref) -> Value:
            value = values[ref.key] if ref.key in values else self._guided.read(step, ref)
            return value if ref.key < 0 and getattr(value, "size", 0) <= SETTING else _shaken(value, rng)

        for step in region:
            if (outputs := self._guided.rerun(step, read)) is None:
                return 0.0
            values.update((ref.key, value) for ref, value in zip(step.outputs, outputs, strict=False))
        moved = distance(values[pair.ref.key], self._guided.result(pair))
        if not moved < _SWAMPED:
            return 0.0
        return moved * (_SLACK_SMOOTH if moved < _ROUGH else _SLACK_ROUGH)


def allowance_for(pair: Pair, region: Sequence[Step]) -> float:
    """The error that the rounding of sound ops leaves in a value. Integers must be equal."""
    refs = (ref for step in region for ref in (*step.inputs, *step.outputs) if ref.key >= 0)
    if pair.ref.dtype is not None and pair.ref.dtype.kind in "biuO":
        return 0.0
    return rounding(coarsest([pair.item.dtype, *(ref.dtype for ref in refs)])) * math.sqrt(len(region))


def changes(pair: Pair) -> list[str]:
    """How an op differs from the one that computes its counterpart, where that is of the same type."""
    ours, theirs = pair.step, pair.item.step
    if theirs is None or (ours.op.type, ours.op.domain) != (theirs.op.type, theirs.op.domain):
        return []
    if is_port(ours.op, "feed"):
        return ["it is fed other values"] if distance(ours.inputs[0].pinned, theirs.inputs[0].pinned) else []
    found = _changed_settings(ours, theirs)
    if ours.kernel is not theirs.kernel:
        if ours.kernel and ours.kernel.user:
            found.append("a user's function runs it")
        elif theirs.kernel and theirs.kernel.user:
            found.append("a user's function runs it in the reference")
    return found


def changed_attributes(ours: Step, theirs: Step) -> list[str]:
    """One side may spell out a default that the other leaves unset."""
    a, b = ({**meaning(step).defaults, **step.op.attrs} for step in (ours, theirs))
    return [
        f"its attribute {name} is {shown(a.get(name))}, not {shown(b.get(name))}"
        for name in {**ours.op.attrs, **theirs.op.attrs}
        if name not in dialect_of(ours.op).circumstances and not np.array_equal(a.get(name, ""), b.get(name, ""))
    ]


def changed_constant(name: str, ours: Value, theirs: Value) -> list[str]:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return []
    arranged = [layout.apply(theirs) for layout in layouts(theirs.shape, ours.shape)[:1]] or [theirs]
    if not (gap := distance(ours, arranged[0])):
        return []
    if max(ours.size, theirs.size) <= SETTING:
        return [f'its constant "{name}" is {shown(ours.numpy())}, not {shown(theirs.numpy())}']
    if ours.shape != theirs.shape:
        return [f'its weight "{name}" is {describe(ours)}, not {describe(theirs)}']
    stored = "" if ours.dtype == theirs.dtype else f", being {dtype_name(ours.dtype)}"
    return [f'its weight "{name}" differs by {gap:.2g}{stored}']


def shown(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and len(value) <= SETTING:
        return "[" + ", ".join(map(shown, value)) + "]"
    if value is None:
        return "unset"
    return f"{value:.7g}" if isinstance(value, float) else reprlib.repr(value)


def _changed_settings(ours: Step, theirs: Step) -> list[str]:
    found = changed_attributes(ours, theirs)
    for ref, other in zip(ours.inputs, theirs.inputs, strict=False):
        if ref.key < 0 and other.key < 0:
            found += changed_constant(ref.name, ref.pinned, other.pinned)
        elif (ref.key < 0 or other.key < 0) and ref.name == other.name and are_twins(ours, theirs):
            where = " in the reference" if other.key < 0 else ""
            found.append(f'its input "{ref.name}" was edited{where}')
    return found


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
