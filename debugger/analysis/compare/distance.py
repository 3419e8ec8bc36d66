"""How far one value is from another, and how much of that rounding can explain."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS, DType, limits
from opstep.runtime.values.tensor import Handle, Tensor, Value

SMALLEST_MASK = 64.0
"""The exponential of minus this is lost beside 1 in every float type, so no mask needs to be larger."""
MASK_GAP = 16.0
"""A mask is at least so many times as large as every number that it does not cover."""
MASK_SPREAD = 0.01
"""The two sides' masks may differ by this share, which covers the rounding of -10,000 to bfloat16."""
FLOAT16_END = 65504.0
"""A float16 model must clamp its mask to this, so it counts as the same as any larger one."""
_HUGE = 1e30
"""Numbers beyond this stand for infinity."""

WIDE_ROUNDING, NARROW_ROUNDING = 128, 4
"""In epsilons, how far two sound kernels may differ. Narrow floats accumulate in float32, so they round only once."""


def distance(value: Value, reference: Value) -> float:
    """The relative L2 error. It is infinite where shapes differ, or where only one side is NaN or infinite."""
    if isinstance(value, Tensor) and isinstance(reference, Tensor):
        return 0.0 if value is reference else array_distance(value.numpy(), reference.numpy())
    if isinstance(value, tuple) and isinstance(reference, tuple) and len(value) == len(reference):
        return max(map(distance, value, reference), default=0.0)
    if isinstance(value, Mapping) and isinstance(reference, Mapping) and value.keys() == reference.keys():
        return array_distance(np.array([value[key] for key in reference]), np.array(list(reference.values())))
    if isinstance(value, Handle) and isinstance(reference, Handle):
        return 0.0  # What passes through a channel is compared where it is sent and received.
    return 0.0 if value is None and reference is None else math.inf


@np.errstate(all="ignore")
def array_distance(a: HostArray, b: HostArray) -> float:
    """A mask that both sides share is left out, because in a norm it would drown all the other numbers."""
    if a.shape != b.shape:
        return math.inf
    if not a.size:
        return 0.0
    if a.dtype.kind in "OU" or b.dtype.kind in "OU":
        return math.sqrt(np.mean(a != b))
    if a.dtype == b.dtype and np.array_equal(a, b):
        return 0.0
    if a.dtype == b.dtype and a.dtype.char in "fd" and b.min() > -SMALLEST_MASK and b.max() < SMALLEST_MASK:
        change, size = _squares(a - b), _squares(b)
        if 1e-25 < change < math.inf and size > 1e-25:  # Otherwise float32 cannot hold the squares.
            return math.sqrt(change / size)
    maskable = a.dtype in FLOATS and b.dtype in FLOATS
    a, b = wide(a), wide(b)
    if not maskable or not (masked := shared_mask(a, b)).any():
        return _relative(a, b)
    # Large numbers may be taken for a mask, so those that can be compared still are, among themselves.
    alike = masked & (np.abs(b) < _HUGE) & (np.abs(a - b) <= MASK_SPREAD * np.abs(b))
    return max(_relative(a[~masked], b[~masked]), _relative(a[alike], b[alike]))


@np.errstate(all="ignore")
def shared_mask(a: HostArray, b: HostArray) -> HostArray:
    """Where two float64 arrays both hold a NaN, the same infinity, or a number that stands for one.

    Such a number lies far beyond the rest of the tensor, and is negative, or huge, or one constant many times over.
    """
    if b.size and b.min() > -SMALLEST_MASK and b.max() < SMALLEST_MASK:
        return np.zeros(b.shape, bool)
    small, large = np.minimum(np.abs(a), np.abs(b)), np.maximum(np.abs(a), np.abs(b))
    same_sign = np.sign(a) == np.sign(b)
    near = same_sign & np.where(np.isinf(large), small >= _HUGE, large - small <= MASK_SPREAD * large)
    masked: HostArray = (near & (small >= _HUGE)) | (np.isnan(a) & np.isnan(b))
    clamped = same_sign & (b < 0) & (small >= FLOAT16_END * (1 - MASK_SPREAD)) & (small <= FLOAT16_END)
    candidates = (near | clamped) & (small >= SMALLEST_MASK) & ~masked
    if not candidates.any():
        return masked
    positive = b[candidates & (b > 0)]
    if positive.size and np.count_nonzero(positive == positive.max()) > 1:
        candidates &= (b < 0) | (b == positive.max())
    else:
        candidates &= b < 0
    rest = np.abs(b[~(candidates | masked)]).max(initial=0)
    candidates &= small >= MASK_GAP * rest
    # A tensor that is large throughout has no mask, unless that is a single value.
    if candidates.all() and b.min() != b.max():
        return masked
    return np.asarray(masked | candidates)


@np.errstate(all="ignore")
def gaps(a: HostArray, b: HostArray) -> HostArray:
    """How far each element is off. That is 0 under a shared mask, and infinite where one side is not finite."""
    if a.dtype.kind in "OU" or b.dtype.kind in "OU":
        return np.asarray(a != b, np.float64)
    maskable = a.dtype in FLOATS and b.dtype in FLOATS
    a, b = wide(a), wide(b)
    found = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where(shared_mask(a, b), 0, found) if maskable else np.asarray(found)


def worst_index(value: Value, reference: Value) -> tuple[int, ...] | None:
    """The element that differs most."""
    if not (isinstance(value, Tensor) and isinstance(reference, Tensor) and value.size):
        return None
    if value.shape != reference.shape:
        return None
    return largest_at(gaps(value.numpy(), reference.numpy()))


def largest_at(array: HostArray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(array), array.shape)))


def coarsest(dtypes: Iterable[DType | None]) -> DType:
    """The float type with the fewest digits, or float32 if there is none."""
    return max((d for d in dtypes if d is not None and d in FLOATS), key=epsilon, default=np.dtype(np.float32))


def epsilon(dtype: DType) -> float:
    return float(limits(dtype).eps)


def rounding(dtype: DType) -> float:
    """The error that two sound kernels may show."""
    return epsilon(dtype) * (NARROW_ROUNDING if dtype in NARROW_FLOATS else WIDE_ROUNDING)


def wide(array: HostArray) -> HostArray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def _relative(a: HostArray, b: HostArray) -> float:
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    if not (scale := float(np.abs(b).max(initial=0))):
        return float(a.any())
    return math.sqrt(_squares((a - b) / scale) / _squares(b / scale))


def _squares(array: HostArray) -> float:
    return float(np.vdot(array, array).real)
