"""Where an array lives, and what it takes to get it there and back."""

import zlib
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""An array of any backend. Kernels use it through the array API."""

HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Device:
    """The host, whose arrays are NumPy's. Other devices override every method."""

    name = "cpu"

    def holds(self, dtype: np.dtype[Any]) -> bool:
        """Whether the device has this element type. Tensors of the others stay on the host."""
        return True

    def upload(self, array: HostArray) -> Array:
        return array

    def download(self, array: Array) -> HostArray:
        host: HostArray = array
        return host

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
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


HOST = Device()
