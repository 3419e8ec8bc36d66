"""Whether a value holds anything that float16 cannot: a NaN, an infinity or a large number."""

import math
from typing import NamedTuple

import numpy as np

from opstep.runtime.primitives import statistics
from opstep.runtime.values.device import HOST, HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.sequences import tensors_where
from opstep.runtime.values.tensor import Tensor, Value, array_of, device_of

FLOAT16_LIMIT = 65520.0
"""The least number that rounds to infinity."""

_FLOAT32 = np.dtype(np.float32)
_SIGN_BIT, _FLOAT16_INFINITY_BITS = 0x8000, 0x7C00
_LIMIT_BITS = {"float16": _FLOAT16_INFINITY_BITS, "bfloat16": 0x4780}
"""The bits of each type's least number that is beyond float16."""


class Health(NamedTuple):
    nan: bool
    inf: bool
    peak: float
    """The greatest magnitude, if all elements are finite."""


def health(value: Value) -> Health | None:
    """None for an ordinary value."""
    if type(value) is Tensor and _is_ordinary(value):
        return None
    if type(value) is Tensor and value.dtype == np.float16 and device_of(value) is HOST:
        magnitudes = array_of(value).view(np.uint16) & (_SIGN_BIT - 1)
        nan, inf = magnitudes.max() > _FLOAT16_INFINITY_BITS, (magnitudes == _FLOAT16_INFINITY_BITS).any()
        return Health(bool(nan), bool(inf), np.inf)
    odd = tensors_where(value, _is_odd)
    peak = max((abs(end) for tensor in odd for end in statistics.value_range(tensor) or ()), default=0.0)
    has_nan = any(map(statistics.has_nan, odd))
    return Health(has_nan, peak == np.inf, peak) if has_nan or peak >= FLOAT16_LIMIT else None


def health_of(ref: Ref, value: Value) -> Health | None:
    """As `health`, for a value that a step wrote. For most, the same pass tells `norm_of` too."""
    if ref.dtype == _FLOAT32 and ref.place == "cpu" and type(value) is Tensor and norm_of(ref, value) < FLOAT16_LIMIT:
        return None
    return health(value) if ref.name and (ref.dtype is None or ref.dtype in FLOATS) else None


def norm_of(ref: Ref, tensor: Tensor) -> float:
    """The root of the sum of squares, which is measured once. It is inf for a tensor on a device."""
    norm: float | None = ref.known("norm")
    if norm is None:
        norm = ref.remember("norm", _norm(tensor.numpy()) if ref.place == "cpu" else math.inf)
    return norm


def _norm(array: HostArray) -> float:
    flat = array.ravel("K")  # A transposed view needs no copy in this order.
    if flat.itemsize < _FLOAT32.itemsize:
        flat = flat.astype(np.float32)
    return math.sqrt(np.vdot(flat, flat))


def pinned_health(ref: Ref) -> Health | None:
    """Of a value that no step wrote. A weight is looked at once for all sessions."""
    known: tuple[Health | None] = ref.known("health") or ref.remember("health", (health(ref.pinned),))
    return known[0]


def peak_of(tensor: Tensor) -> float:
    """The greatest magnitude in a tensor of floats that holds no NaN."""
    if not tensor.size:
        return 0.0
    if tensor.dtype == np.float16 and device_of(tensor) is HOST:
        return float((array_of(tensor).view(np.uint16) & (_SIGN_BIT - 1)).max().view(np.float16))
    return max(map(abs, statistics.value_range(tensor) or ()), default=0.0)


def _is_odd(tensor: Tensor) -> bool:
    return not _is_ordinary(tensor)


def _is_ordinary(tensor: Tensor) -> bool:
    if tensor.dtype not in FLOATS or 0 in tensor.shape:
        return True
    array, width = array_of(tensor), tensor.dtype.itemsize
    if width == 1:
        return False
    if device_of(tensor) is not HOST:
        return statistics.largest_magnitude(tensor) < FLOAT16_LIMIT
    if width == 2:  # NumPy has no arithmetic of this width, but the bits are in the order of the numbers.
        limit = _LIMIT_BITS[tensor.dtype.name]
        return bool(array.view(np.int16).max() < limit and array.view(np.uint16).max() < _SIGN_BIT + limit)
    return bool(array.max() < FLOAT16_LIMIT and array.min() > -FLOAT16_LIMIT)
