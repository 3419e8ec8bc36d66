"""The ops of a float32 run whose numbers, or whose running sums, come too near the end of float16's range."""

import math
from collections.abc import Sequence

import numpy as np

from opstep.analysis.diagnose.health import FLOAT16_LIMIT, Health, peak_of
from opstep.analysis.diagnose.meaning import meaning
from opstep.analysis.diagnose.sums import largest_sum
from opstep.recording.record import Record
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, tensors_in

_SAME_MASK = 2.0
"""A result within this factor of a large constant that went into it is that constant still, and no feed enlarges it."""
_MASK_END = 1e30
"""Beyond this, a mask has no size: two of them may be added, or one scaled."""


class Margin:
    """Is shown each step in turn."""

    def __init__(self, margin: float) -> None:
        self.reasons: dict[str, str] = {}
        """By an op's name, why it needs float32, as in "it writes numbers of up to 30000"."""
        self._limit = FLOAT16_LIMIT / margin
        self._large: dict[int, float] = {}
        self._masks: dict[int, float] = {}
        """Values that are large only through a constant, which float16 clamps. Both hold peaks, by key."""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, semantics = record.step, meaning(record.step)
        if semantics.measures:
            return
        if read := max((self._large.get(ref.key, 0) for ref in step.inputs), default=0):
            self.reasons.setdefault(step.op.name, f"it reads numbers of up to {read:.3g}")
        mask = max(
            (self._masks.get(ref.key, 0) if ref.key >= 0 else _constant_peak(ref) for ref in step.inputs), default=0
        )
        for ref, value, found in zip(step.outputs, record.outputs, healths, strict=True):
            peak = found.peak if found and not (found.nan or found.inf) else _peak(value)
            if peak < self._limit:
                continue
            is_mask = mask / _SAME_MASK <= peak <= mask * _SAME_MASK or min(mask, peak) >= _MASK_END
            if semantics.fills or (is_mask and not read):
                self._masks[ref.key] = peak
            else:
                self._large[ref.key] = peak
                self.reasons[step.op.name] = f"it writes numbers of up to {peak:.3g}"
        if semantics.accumulates and step.outputs[0].dtype in FLOATS and not any(healths):
            is_open = step.op.name not in self.reasons and not any(ref.key in self._masks for ref in step.inputs)
            if is_open and (total := largest_sum(record)) >= self._limit:
                self.reasons[step.op.name] = f"its running sum reaches {total:.3g}, and a GPU may keep that in float16"


def _constant_peak(ref: Ref) -> float:
    known: tuple[float] = ref.known("peak") or ref.remember("peak", (_peak(ref.pinned),))
    return known[0]


def _peak(value: Value) -> float:
    return max((_finite_peak(tensor) for tensor in tensors_in(value) if tensor.dtype in FLOATS), default=0.0)


def _finite_peak(tensor: Tensor) -> float:
    """An infinity of the float32 run is the same in float16, and so is no reason to keep an op."""
    if math.isfinite(peak := peak_of(tensor)):
        return peak
    array = tensor.numpy()
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
