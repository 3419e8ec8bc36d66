"""What a quantizer did to its input: its scale, what it clipped and flattened, and what stretched its range.

facts = quantizer_facts(run, step)  # None unless the step quantizes
if facts and facts.destroys:
    print(facts.describe(), facts.advice)
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opstep.analysis.compare.distance import array_distance, shared_mask
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import limits
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor

STRETCHED = 8.0
"""A range that is so many times what most of the numbers need costs them three of their bits."""
MASK_REACH = 9e3
"""The smallest mask in common use is -10,000, with a score added. A smaller number is an outlier and no mask."""
FEW_CHANNELS = 0.1
"""Channels are outliers if no more than this share of them is large."""
BULK = 99.0
"""The percentile of magnitudes that stands for most of the numbers."""
DESTROYED = 0.9
"""A quantizer that is off by this much, in relative L2, passes on next to nothing. All zeros are off by 1."""
WORTH_MENTION = 0.001
"""The share of clipped numbers from which clipping, rather than the step's width, may be the trouble."""

Cause = Literal["mask", "concat", "channel", "outliers", "calibration"]

_ADVICE: dict[Cause, str] = {
    "mask": "Leave the ops between the mask and the softmax in float, or use a mask of about -20.",
    "concat": "Leave the join in float, or bring its parts to one range before it.",
    "channel": "Give each channel a scale of its own, even the channels out, or leave this tensor in float.",
    "outliers": "Calibrate by percentile or entropy, use 16 bits here, or leave this tensor in float.",
    "calibration": "Calibrate on inputs like this one, with the same preprocessing.",
}


@dataclass(frozen=True)
class Stretch:
    """What makes a range wider than most of the numbers need."""

    cause: Cause
    message: str
    """It completes "The range is stretched by"."""
    lost: str | None = None
    """A part that is flattened whole, though the tensor as a whole survives: the name of a joined input."""


@dataclass(frozen=True)
class QuantizerFacts:
    scale: float
    """The width of one step. Where each channel or block has its own, this is the widest, and so is the range."""
    low: float
    high: float
    clipped: float
    """The share of numbers beyond the range. Those below a range that starts at 0 stand for a ReLU, and don't count."""
    flattened: float
    """The share that become 0, of the numbers that are neither 0, clipped nor a mask."""
    error: float
    """Relative L2, of what comes back against what went in. A mask and such a ReLU are left out."""
    stretch: Stretch | None

    @property
    def destroys(self) -> bool:
        """Whether next to nothing is left of the input, or of one of the tensors that were joined to make it."""
        return self.error >= DESTROYED or bool(self.stretch and self.stretch.lost)

    def describe(self) -> str:
        sentences = (
            f"Its scale is {self.scale:.3g}, for a range of {self.low:.3g} to {self.high:.3g}: "
            f"it clips {_share(self.clipped)} of the numbers and flattens {_share(self.flattened)} to zero."
        )
        return f"{sentences} The range is stretched by {self.stretch.message}." if self.stretch else sentences

    @property
    def advice(self) -> str:
        if self.stretch:
            return _ADVICE[self.stretch.cause]
        if self.clipped >= WORTH_MENTION:
            return "The range is too narrow. " + _ADVICE["calibration"]
        return "Use 16 bits here, or leave this tensor in float."


def quantizer_facts(run: RecordedRun, step: Step, original: HostArray | None = None) -> QuantizerFacts | None:
    """The facts about a step that quantizes, or None if it is no such step or has no finite number to work on.

    For a step that dequantizes a stored weight, pass the `original` weight, which the model no longer has.
    """
    semantics = _meaning(step)
    if not (semantics.quantizes or (semantics.dequantizes and original is not None)):
        return None
    operands = semantics.operands(step.op, [run.value(ref) for ref in step.inputs])
    scale, zero = operands.array("scale"), operands.array("zero_point")
    if semantics.quantizes:
        data = operands.array("data")
        codes, *chosen = (np.asarray(run.value(ref)) if ref.name else None for ref in step.outputs)
        if scale is None and len(chosen) == 2:
            scale, zero = chosen
    else:
        data, codes = original, operands.array("data")
    if data is None or codes is None or scale is None or data.shape != codes.shape:
        return None
    zero = np.zeros(()) if zero is None else zero
    return _measure(run, step, data, codes, spread(scale, operands, data.shape), spread(zero, operands, data.shape))


def spread(parameter: HostArray, operands: Operands, shape: tuple[int, ...]) -> HostArray:
    """A scale or a zero point, whether for the tensor, an axis or blocks, in a shape that broadcasts to `shape`."""
    parameter = parameter.astype(np.float64)
    if parameter.size == 1:
        return parameter.reshape(())
    axis = (operands.number("axis") or 0) % len(shape)
    if block := operands.number("block_size"):
        return np.asarray(parameter.take(np.arange(shape[axis]) // block, axis))
    return parameter.reshape([-1 if each == axis else 1 for each in range(len(shape))])


@np.errstate(all="ignore")
def _measure(
    run: RecordedRun, step: Step, data: HostArray, codes: HostArray, scale: HostArray, zero: HostArray
) -> QuantizerFacts | None:
    data, ends = data.astype(np.float64), limits(codes.dtype)
    ordinary = np.isfinite(data) & ~(shared_mask(data, data) & (np.abs(data) >= MASK_REACH))
    if not ordinary.any():
        return None
    back = (codes.astype(np.float64) - zero) * scale
    low, high = (float(ends.min) - zero) * scale, (float(ends.max) - zero) * scale
    meant = np.where(low == 0, np.maximum(data, 0), data)
    clipped = ordinary & ((meant < low - scale / 2) | (meant > high + scale / 2))
    alive = ordinary & ~clipped & (meant != 0)
    reach = float(low.min()), float(high.max())
    return QuantizerFacts(
        float(np.abs(scale).max()),
        *reach,
        clipped=float(clipped.sum() / ordinary.sum()),
        flattened=float((alive & (back == 0)).sum() / max(alive.sum(), 1)),
        error=array_distance(back[ordinary], meant[ordinary]),
        stretch=_stretch(run, step, meant, ordinary, reach, float(scale)) if scale.size == 1 else None,
    )


def _stretch(
    run: RecordedRun, step: Step, data: HostArray, ordinary: HostArray, reach: tuple[float, float], scale: float
) -> Stretch | None:
    sizes = np.where(ordinary, np.abs(data), 0)
    largest, widest = float(sizes.max()), max(map(abs, reach))
    if largest and widest >= STRETCHED * largest:
        if not ordinary.all() and np.isfinite(data).all():
            mask = data.flat[np.abs(data).argmax()]
            return Stretch("mask", f"a mask of {mask:.3g}, beside numbers of up to {largest:.3g}")
        if reach[0] <= -MASK_REACH and reach[1] <= STRETCHED * largest + scale:
            return Stretch("mask", f"what looks like a mask in the calibration data: this input ends at {largest:.3g}")
        if partner := _joined_partner(run, step, scale):
            message = f'a scale shared with "{partner}", which is joined to this input of up to {largest:.3g}'
            return Stretch("concat", message)
        return Stretch("calibration", f"the calibration data: this input reaches only {largest:.3g}")
    return _joined_parts(run, step, scale) or _outlier_channel(sizes) or _outliers(sizes)


def _joined_parts(run: RecordedRun, step: Step, scale: float) -> Stretch | None:
    """Whether the input was joined from tensors of which one is far smaller than another."""
    ref = _data(step)[0]
    while ref.key >= 0 and _meaning(run.writer(ref)).rearranges and len(_data(run.writer(ref))) == 1:
        ref = _data(run.writer(ref))[0]
    if ref.key < 0 or not _joins(join := run.writer(ref)):
        return None
    peaks = {part.name: peak for part in _data(join) if (peak := _peak(run, part))}
    small, large = min(peaks, key=peaks.__getitem__, default=""), max(peaks, key=peaks.__getitem__, default="")
    if not peaks or peaks[large] < STRETCHED * peaks[small]:
        return None
    message = (
        f'a scale shared across {join.op}: "{large}" reaches {peaks[large]:.3g} and "{small}" only {peaks[small]:.3g}'
    )
    return Stretch("concat", message, lost=small if peaks[small] <= scale / 2 else None)


def _joined_partner(run: RecordedRun, step: Step, scale: float) -> str | None:
    """The name of a much larger tensor that has this scale too, and is joined to this one afterwards."""
    restored = run.ahead([step], lambda later: _meaning(later).dequantizes)
    readers = (reader for each in restored for reader in run.readers.get(each.outputs[0].key, ()))
    for join in filter(_joins, readers):
        for part in _data(join):
            if part.key < 0 or (writer := run.writer(part)) in restored:
                continue
            operands = _meaning(writer).operands(writer.op, [run.value(ref) for ref in writer.inputs])
            if _meaning(writer).dequantizes and operands.number("scale") == scale:
                return part.name
    return None


def _outlier_channel(sizes: HostArray) -> Stretch | None:
    found, most = None, STRETCHED
    for axis, count in enumerate(sizes.shape):
        if not 2 < count < sizes.size:
            continue
        peaks = np.moveaxis(sizes, axis, 0).reshape(count, -1).max(1)
        typical, top = float(np.median(peaks[peaks > 0])) if peaks.any() else math.inf, float(peaks.max())
        few = (peaks > top / 2).sum() <= max(1, FEW_CHANNELS * count)
        if few and top / typical >= most:
            most = top / typical
            where = f"channel {peaks.argmax()} of axis {axis}"
            found = Stretch("channel", f"{where}, which reaches {top:.3g} where a typical one ends at {typical:.3g}")
    return found


def _outliers(sizes: HostArray) -> Stretch | None:
    bulk = float(np.percentile(sizes[sizes > 0], BULK)) if sizes.any() else math.inf
    if sizes.max() < STRETCHED * bulk:
        return None
    return Stretch("outliers", f"a few numbers of up to {sizes.max():.3g}, where {BULK:.0f}% end at {bulk:.3g}")


def _meaning(step: Step) -> Semantics:
    return semantics_of(step.op, step.kernel)


def _data(step: Step) -> list[Ref]:
    return [step.inputs[position] for position in _meaning(step).operands(step.op).positions("data")]


def _joins(step: Step) -> bool:
    return _meaning(step).copies and len(_data(step)) > 1


def _peak(run: RecordedRun, ref: Ref) -> float:
    value = run.value(ref)
    return float(np.abs(value.numpy().astype(np.float64)).max(initial=0)) if isinstance(value, Tensor) else 0.0


def _share(share: float) -> str:
    if share == 0:
        return "none"
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"
