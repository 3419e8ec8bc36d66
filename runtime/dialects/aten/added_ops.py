"""The ops that a recording adds to those that torch ran: guards, and what stands in for shared memory.

Their results depend on their inputs' values alone, and not on how those happen to be stored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opstep.runtime.dialects.aten.overloads import TORCH_DTYPES
from opstep.runtime.dialects.aten.strides import is_dense, same_bits, span, store
from opstep.runtime.ops.failures import KernelFailure
from opstep.runtime.primitives.arrays import to_host
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.tensor import format_shape

_ROUNDING = 1e-5
"""A guard on floats allows this share of the number: another thread count, or a GPU's atomic adds, move it that far."""


class GuardBroken(KernelFailure, ValueError):
    """The recorded Python read a value, and the value is now another."""


def as_recorded(data: torch.Tensor, *, stride: Sequence[int]) -> torch.Tensor:
    """A feed or a weight, which opstep keeps in row-major order, with the strides that it had in torch."""
    result = data.new_zeros(span(data.shape, stride)).as_strided(data.shape, stride)
    store(result, data)
    # Where the recorded elements overlapped, as after `expand`, those of another feed may not fit in their place.
    return result if is_dense(data.shape, stride) or same_bits(result, data) else data


def read_view(
    base: torch.Tensor,
    *,
    base_stride: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtypes: Sequence[DType] = (),
) -> torch.Tensor:
    """What a view shows of the memory of `base`. See `write_view` for the attributes."""
    if (
        not dtypes
        and base.stride() == tuple(base_stride)
        and 0 <= offset <= span(base.shape, base_stride) - span(size, stride)
    ):
        return base.as_strided(size, stride, int(base.storage_offset()) + offset)
    shared_base, view = _sharing_memory(base, base_stride, size, stride, offset, dtypes)
    store(shared_base, base)
    return view


def write_view(
    base: torch.Tensor,
    view: torch.Tensor,
    *,
    base_stride: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtypes: Sequence[DType] = (),
) -> torch.Tensor:
    """`base` after a write to a view that shares memory with it.

    The view starts `offset` elements after the base. Where the two have different `dtypes`, the offset is in bytes.
    """
    shared_base, shared_view = _sharing_memory(base, base_stride, view.shape, stride, offset, dtypes)
    store(shared_base, base)
    store(shared_view, view)
    return shared_base


def _sharing_memory(
    base: torch.Tensor,
    base_stride: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtypes: Sequence[DType],
) -> tuple[torch.Tensor, torch.Tensor]:
    """A base and a view of zeros, in one new block of memory."""
    base_dtype, dtype = [TORCH_DTYPES[each] for each in dtypes] or [base.dtype, base.dtype]
    offset *= 1 if dtypes else dtype.itemsize
    # Each must start at a multiple of its own item size, and the wider of the two is the harder to please.
    widest = max(base_dtype.itemsize, dtype.itemsize)
    base_start = max(-offset, 0)
    base_start += -(base_start + (offset if dtype.itemsize == widest else 0)) % widest
    start = base_start + offset
    end = max(
        base_start + span(base.shape, base_stride) * base_dtype.itemsize, start + span(size, stride) * dtype.itemsize
    )
    memory = base.new_zeros(end + -end % widest, dtype=torch.uint8)
    return (
        memory.view(base_dtype).as_strided(base.shape, base_stride, base_start // base_dtype.itemsize),
        memory.view(dtype).as_strided(size, stride, start // dtype.itemsize),
    )


def guard(data: torch.Tensor, *, expected: Any, check: bool = True) -> tuple[()]:
    """Python read this tensor, with `.item()`, `if`, `.tolist()` or `.numpy()`."""
    if not check:
        return ()
    actual, recorded = to_host(data), np.asarray(expected)
    if recorded.ndim == 0 and actual.size == 1:
        actual = actual.reshape(())
    if actual.shape != recorded.shape:
        raise _broken(f"read a tensor of the shape {format_shape(recorded.shape)}", format_shape(actual.shape))
    if actual.dtype in FLOATS or actual.dtype.kind == "c":
        wide = np.complex128 if actual.dtype.kind == "c" else np.float64
        same = np.isclose(actual.astype(wide), recorded.astype(wide), _ROUNDING, 0, equal_nan=True)
    else:
        same = actual == recorded
    if not np.all(same):
        index = tuple(map(int, np.argwhere(np.atleast_1d(~same))[0]))[: actual.ndim]
        where = f" at {list(index)}" if index else ""
        raise _broken(f"read {recorded[index].item()!r}{where}", repr(actual[index].item()))
    return ()


def guard_shape(data: torch.Tensor, *, expected: Sequence[int], check: bool = True) -> tuple[()]:
    """The data decided this tensor's shape, and later ops may have its sizes as attributes."""
    if check and tuple(data.shape) != tuple(expected):
        raise _broken(f"saw the shape {format_shape(expected)}", format_shape(data.shape))
    return ()


def _broken(recorded: str, actual: str) -> GuardBroken:
    return GuardBroken(
        f"Python {recorded} here when the call was recorded, and it is now {actual}, so Python would have taken "
        "another path or used another number. Record the call again, or keep to the recorded path with "
        'session.set_op(session.stop.op, {"check": False})'
    )


ADDED_OPS: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (as_recorded, read_view, write_view, guard, guard_shape)
}
