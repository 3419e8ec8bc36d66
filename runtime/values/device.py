"""Where an array lives, and what it takes to get it there and back."""

import math
import zlib
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""An array of any backend. Kernels use it through the array API."""

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Device:
    """The host, whose arrays are NumPy's. Other devices override every method."""

    name = "cpu"
    piece_size = 1 << 16
    """How many elements a pass over a large array takes at a time. The host's pieces fit in its cache."""
    lock: AbstractContextManager[object] = nullcontext()
    """Whoever computes on the device's arrays holds this meanwhile."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    def holds(self, dtype: np.dtype[Any]) -> bool:
        """Whether the device has this element type. Tensors of the others stay on the host."""
        return True

    def upload(self, array: HostArray) -> Array:
        return array

    def download(self, array: Array) -> HostArray:
        host: HostArray = array
        return host

    def index(self, array: Array, index: Any) -> Array:
        """`array[index]` with NumPy's meaning, still on the device."""
        return array[index]

    def dtype_of(self, array: Array) -> np.dtype[Any]:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def allocation(self, array: Array) -> tuple[Hashable, int]:
        """The identity and size of the memory that `array` keeps alive. Views share it with their base."""
        while (base := array.base) is not None and isinstance(base, np.ndarray):
            array = base
        return id(array), array.nbytes

    def fingerprint(self, array: Array) -> int:
        """A checksum of the bits, to tell whether a recomputed value is the one that was evicted."""
        if array.dtype == object:
            return hash(tuple(array.flat))
        checksum = 0
        for piece in flat_pieces(array, self.piece_size):
            checksum = zlib.crc32(np.ascontiguousarray(piece).view(np.uint8).data, checksum)
        return checksum


HOST = Device()


class Resident:
    """Data that another runtime keeps on its device, where opstep cannot compute. Calling it gives a copy on the host.

    A tensor that holds one counts as a tensor of the host whose storage is deferred, except in its `place`.
    """

    place: str
    nbytes: int
    base = None
    """With `nbytes`, this lets `Device.allocation` count it as an array that owns its memory."""

    def __call__(self) -> HostArray:
        raise NotImplementedError


def flat_pieces(array: Array, limit: int) -> Iterator[Array]:
    """The elements in row-major order, at most `limit` at a time. Flattening a view whole might copy it all."""
    size = math.prod(array.shape)
    if size <= limit:
        yield array.reshape(-1)
    elif rows := limit // (size // array.shape[0]):
        for start in range(0, array.shape[0], rows):
            yield array[start : start + rows].reshape(-1)
    else:
        for row in range(array.shape[0]):
            yield from flat_pieces(array[row], limit)
