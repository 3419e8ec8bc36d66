"""Which part of its storage a tensor shows."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from opstep.runtime.dialects.aten.strides import is_dense, span

_OVERLAP_WORK = 1000
"""How many candidates NumPy may try for an element that two windows share. After that they count as overlapping."""


class Window(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    conjugated: bool
    negated: bool

    def extent(self) -> tuple[int, int]:
        """In bytes: where the first element starts, and where the last one ends."""
        return self.offset * self.dtype.itemsize, (self.offset + span(self.shape, self.stride)) * self.dtype.itemsize

    def covers(self, other: "Window") -> bool:
        """Whether each byte of the other window is sure to be in this one."""
        if self == other:
            return True
        (start, end), (other_start, other_end) = self.extent(), other.extent()
        return start <= other_start < other_end <= end and is_dense(self.shape, self.stride)

    def overlaps(self, other: "Window") -> bool:
        (start, end), (other_start, other_end) = self.extent(), other.extent()
        if self == other:
            return start < end
        if max(start, other_start) >= min(end, other_end):
            return False
        try:  # Two columns of a matrix lie in the same extent, yet share nothing.
            return bool(np.shares_memory(np.asarray(_Outline(self)), np.asarray(_Outline(other)), _OVERLAP_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class _Outline:
    """Gives NumPy an array with a window's addresses. Its elements are never read."""

    def __init__(self, window: Window) -> None:
        size = window.dtype.itemsize
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (4096 + window.offset * size, True),
            "shape": tuple(window.shape),
            "strides": tuple(step * size for step in window.stride),
            "typestr": f"|V{size}",
        }


_shared_window = functools.lru_cache(maxsize=4096)(Window)
"""Most tensors have a window that others have too, and each object that is kept makes work for the cycle collector."""


def window_of(tensor: torch.Tensor) -> Window:
    return _shared_window(
        tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    )


def storage_key(tensor: torch.Tensor) -> int:
    """The identity of a tensor's storage. No other gets it while there is a weak reference to this one."""
    key: int = tensor.untyped_storage()._cdata
    return key
