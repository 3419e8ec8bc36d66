"""One tensor less another, element by element."""

import math
from typing import NamedTuple

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.values.device import HostArray, flat_pieces
from opstep.runtime.values.dtypes import INTS
from opstep.runtime.values.tensor import Tensor, describe, lod_of, with_lod, wrap
from opstep.widgets.text import number

_PIECE = 1 << 18


class Difference(NamedTuple):
    tensor: Tensor
    """0 where the two are equal, which NaN is to NaN. Strings give whether they differ."""
    remark: str


def difference(tensor: Tensor, base: Tensor) -> Difference:
    dtypes = tensor.dtype, base.dtype
    kinds = {dtype.kind for dtype in dtypes}
    if tensor.shape != base.shape or ("O" in kinds and len(kinds) > 1):
        raise UsageError(f"{describe(base)} cannot be subtracted from {describe(tensor)}.")
    result = np.empty(tensor.size, _result_dtype(tensor, base))
    pieces = (flat_pieces(np.asarray(each.numpy(), order="C"), _PIECE) for each in (tensor, base))
    done = differing = 0
    error = norm = 0.0
    with np.errstate(all="ignore"):
        for new, old in zip(*pieces, strict=True):
            part = _subtract(new, old)
            if result.dtype == np.float32 and np.any(np.isfinite(part) & (np.abs(part) > np.finfo(np.float32).max)):
                result = result.astype(np.float64)
            result[done : done + len(part)] = part
            done, differing = done + len(part), differing + int(np.count_nonzero(part))
            if "O" not in kinds:
                wide = old.astype(part.dtype)
                error = math.hypot(error, _length(part))
                norm = math.hypot(norm, _length(wide[np.isfinite(wide)]))
    remark = f"{differing:,} of {tensor.size:,} differ" if differing else "All elements are equal"
    if differing and norm and math.isfinite(error):
        remark += f", relative L2 error {number(error / norm, 3)}"
    return Difference(with_lod(wrap(result.reshape(tensor.shape)), lod_of(tensor)), remark)


def _result_dtype(*tensors: Tensor) -> type[np.generic]:
    dtypes = [tensor.dtype for tensor in tensors]
    if any(dtype.kind == "O" for dtype in dtypes):
        return np.bool
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.complex128
    # Unless it overflows, float32 holds the difference of two narrow types to its own precision, in half the memory.
    narrow = all(dtype.itemsize <= (2 if dtype in INTS else 4) for dtype in dtypes)
    return np.float32 if narrow else np.float64


def _subtract(new: HostArray, old: HostArray) -> HostArray:
    if new.dtype.kind == "O":
        return np.asarray(new != old)
    if new.dtype.kind in "iu" and old.dtype.kind in "iu":
        # A float cannot tell large integers apart, and their difference may not fit an integer.
        (high, low), (old_high, old_low) = (
            ((each >> 32).astype(float), (each & 0xFFFFFFFF).astype(float))
            for each in (array.astype(f"{array.dtype.kind}8") for array in (new, old))
        )
        return np.asarray((high - old_high) * 2.0**32 + (low - old_low))
    wide = complex if "c" in (new.dtype.kind, old.dtype.kind) else float
    new, old = new.astype(wide), old.astype(wide)
    return np.where((new == old) | (np.isnan(new) & np.isnan(old)), 0, new - old)


def _length(values: HostArray) -> float:
    """Scaled first, since the squares of float64 may overflow or vanish."""
    scale = float(np.abs(values).max(initial=0))
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < math.inf else scale
