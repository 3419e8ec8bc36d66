"""Which tensors a recording can hold, and taking copies of them."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES, NotRecordable
from opstep.runtime.dialects.aten.placement import wrapped
from opstep.runtime.dialects.aten.strides import ALIGNMENT, alignment_of
from opstep.runtime.values.tensor import Tensor

_LARGE = 256 << 10
_BLOCK = 64 << 20
"""In bytes. The part of a block that is never written takes up no memory."""


def is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether this is a dense tensor that keeps its own data."""
    return isinstance(value, torch.Tensor) and not _oddity(value)


def require_plain(values: Iterable[Any]) -> None:
    """Refuse any other tensor among an op's inputs or results."""
    for value in values:
        if isinstance(value, torch.Tensor) and (oddity := _oddity(value)):
            raise NotRecordable(oddity)


def _oddity(tensor: torch.Tensor) -> str:
    kind = type(tensor)
    is_subclass = kind is not torch.Tensor and kind is not torch.nn.Parameter
    if is_subclass and (kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or is_lazy(tensor)):
        return f"a {kind.__name__}"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout is not torch.strided:
        return f"a {tensor.layout} tensor"
    if tensor.dtype not in NUMPY_DTYPES:
        return f"a {tensor.dtype} tensor"
    return "" if torch._C._has_storage(tensor) and not tensor.is_meta else "a tensor without data"


def snapshot(tensor: torch.Tensor) -> Tensor:
    """A row-major copy on the tensor's own device."""
    return wrapped(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach()))


class Copier:
    """Takes the copies that a program keeps, and lays the large ones on the CPU side by side.

    A copy costs mostly page faults. For a large block NumPy asks the system for huge pages, which torch does not.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def snapshot(self, tensor: torch.Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.nbytes < _LARGE:
            return snapshot(tensor)
        if len(self._free) < tensor.nbytes + ALIGNMENT:
            self._free = np.empty(max(tensor.nbytes + ALIGNMENT, _BLOCK), np.uint8)
        start = (alignment_of(tensor) - self._free.ctypes.data) % ALIGNMENT  # That spares a replay another copy.
        memory, self._free = self._free[start : start + tensor.nbytes], self._free[start + tensor.nbytes :]
        return wrapped(torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach()))
