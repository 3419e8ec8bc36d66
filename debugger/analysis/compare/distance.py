"""How far one value is from another, and how much of that rounding can explain."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS, DType, limits
from opstep.runtime.values.tensor import Handle, Tensor, Value

_MASK = 1e30
"""Numbers beyond this stand for infinity, as in an attention mask. In a norm they would drown all the others."""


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
    if a.shape != b.shape:
        return math.inf
    if a.dtype.kind in "OU" or b.dtype.kind in "OU":
        return math.sqrt(np.mean(a != b)) if a.size else 0.0
    if a.dtype == b.dtype and np.array_equal(a, b):
        return 0.0
    if a.dtype == b.dtype == np.float32:
        change, size = _squares(a - b), _squares(b)
        if 1e-25 < change < math.inf and 1e-25 < size < math.inf:
            return math.sqrt(change / size)
    a, b = _wide(a), _wide(b)
    if not (np.abs(b) < _MASK).all() or not np.isfinite(a).all():
        kept = ~_same_extremes(a, b)
        a, b = a[kept], b[kept]
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            return math.inf
    if not (scale := float(np.abs(b).max(initial=0))):
        return float(a.any())
    return math.sqrt(_squares((a - b) / scale) / _squares(b / scale))


@np.errstate(all="ignore")
def worst_index(value: Value, reference: Value) -> tuple[int, ...] | None:
    """The element that differs most."""
    if not (isinstance(value, Tensor) and isinstance(reference, Tensor) and value.size):
        return None
    if value.shape != reference.shape or "O" in (value.dtype.kind, reference.dtype.kind):
        return None
    a, b = _wide(value.numpy()), _wide(reference.numpy())
    gaps = np.where(_same_extremes(a, b), 0, np.abs(a - b))
    return tuple(map(int, np.unravel_index(np.argmax(gaps), a.shape)))


def coarsest(dtypes: Iterable[DType | None]) -> DType:
    """The float type with the fewest digits, or float32 if there is none."""
    return max((d for d in dtypes if d is not None and d in FLOATS), key=epsilon, default=np.dtype(np.float32))


def epsilon(dtype: DType) -> float:
    return float(limits(dtype).eps)


def rounding(dtype: DType) -> float:
    """The error that two sound kernels may show. Narrow floats accumulate in float32, so they round only once."""
    return epsilon(dtype) * (4 if dtype in NARROW_FLOATS else 128)


def _same_extremes(a: HostArray, b: HostArray) -> HostArray:
    near = np.isinf(a) | np.isinf(b) | (np.abs(a - b) <= 1e-2 * np.abs(b))
    masks: HostArray = (np.abs(a) >= _MASK) & (np.abs(b) >= _MASK) & (np.sign(a) == np.sign(b)) & near
    return masks | (np.isnan(a) & np.isnan(b))


def _wide(array: HostArray) -> HostArray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def _squares(array: HostArray) -> float:
    return float(np.vdot(array, array).real)
