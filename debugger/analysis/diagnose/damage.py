"""What the finite results that a NaN or an overflow decided do to the outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opstep.analysis.diagnose.nonfinite import Damage
from opstep.analysis.diagnose.results import Result, results_if
from opstep.analysis.elements import arrays, non_finite
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.precision import Precision
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod, wrap

FAULT = 1e-2
"""A hidden NaN or overflow is a fault if it moves a result by this share of its greatest element.

That is about ten times what rounding to float16 does to a healthy model.
"""
WARNING = 1e-3
"""Below this share, it does no more than that rounding."""
_FEW_OPS = 16
"""Damage that fades at all mostly does so at once, in a mask or a clamp. So many ops are run to see if it does."""


def effect(run: RecordedRun, results: list[Result], damage: Sequence[Damage], precision: Precision) -> float | None:
    """How far the damage moves a result, as a share of its greatest element. None if that cannot be told.

    The program runs twice in a type that is wide enough for no later overflow to hide the difference.
    """
    healed = {one.ref: partial(_forced, one.other, one.mask) for one in damage}
    broken = {one.ref: partial(_forced, one.actual, one.mask) for one in damage}
    try:
        sound = results_if(run, results, healed, precision)
    except OpError:
        return None
    try:
        damaged = results_if(run, results, broken, precision)
    except OpError as error:
        # An op that fails is the damage's doing, unless it only ran out of memory in the wider type.
        return None if isinstance(error.__cause__, MemoryError) else np.inf
    pairs = [(a, b) for a, b in zip(sound, damaged, strict=True) if a is not None and b is not None]
    worst = _largest_change(pairs)
    is_complete = len(pairs) == sum(run.value(result.ref) is not None for result in results)
    return worst if is_complete or worst > FAULT else None


def _largest_change(pairs: Sequence[tuple[Value, Value]]) -> float:
    worst = 0.0
    for first, second in ((arrays(sound), arrays(damaged)) for sound, damaged in pairs):
        if [x.shape for x in first] != [x.shape for x in second]:
            return np.inf
        for a, b in zip(first, second, strict=True):
            # A comparison that NaN decides may be the very guard that keeps it from the output.
            finite = ~non_finite(a)
            a, b = a[finite], b[finite]
            if (a != b).any():
                if a.dtype.kind in "biuO" or non_finite(b).any():
                    return np.inf
                a, b = a.astype(np.complex128), b.astype(np.complex128)
                worst = max(worst, float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max())))
    return worst


def fades(run: RecordedRun, results: list[Result], damage: Sequence[Damage]) -> bool:
    """Whether the damage is gone within a few ops, which spares running the program again."""
    allowed = (_FEW_OPS + 1) * len(damage)
    last_steps = {result.ref.position for result in results}
    try:
        rerun = run.rerun({one.ref: partial(_forced, one.other, None) for one in damage})
        return all(count < allowed and step.position not in last_steps for count, (step, _) in enumerate(rerun))
    except OpError:
        return False


@np.errstate(all="ignore")
def _forced(source: Tensor, mask: HostArray | None, value: Value) -> Value:
    """`value` with the elements of `source` where `mask` is set, or everywhere if there is no mask."""
    if not isinstance(value, Tensor) or (mask is not None and mask.shape != value.shape):
        return value
    forced = source.numpy().astype(value.dtype)
    return with_lod(wrap(forced if mask is None else np.where(mask, forced, value)), lod_of(value))
