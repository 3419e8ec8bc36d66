"""Files of weights, which are mapped or read only when an op first needs one."""

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from opstep.runtime.device import HostArray
from opstep.runtime.errors import ModelError
from opstep.runtime.kernels.arrays import check_fits

_ALIGNMENT = 8


class WeightFile:
    """An open file. It stays readable if it is deleted or replaced, and notices if it is rewritten in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self._map: mmap.mmap | None = None
        self._lock = threading.Lock()

    def loader(self, offset: int, length: int, decode: Callable[[HostArray], HostArray]) -> Callable[[], HostArray]:
        """A function that gives `decode` of these bytes, doing the work once."""
        array: HostArray | None = None
        mapped = False

        def load() -> HostArray:
            nonlocal array, mapped
            if (array is None or mapped) and self._current_stamp() != self._stamp:
                raise ModelError(f'"{self.path}" has changed since the model was loaded: load the model again.')
            if array is None:
                with self._lock:
                    # BLAS copies an unaligned operand at every call, so such a weight is read once instead.
                    mapped = offset % _ALIGNMENT == 0 and self._mapped()
                    array = decode(self._bytes(offset, length, mapped))
            return array

        return load

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _mapped(self) -> bool:
        # Copy-on-write, because torch ignores NumPy's read-only flag. Not every file system can do that.
        if self._map is None and self.size >= 16 << 20:
            with contextlib.suppress(OSError):
                self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return self._map is not None

    def _bytes(self, offset: int, length: int, mapped: bool) -> HostArray:
        if mapped and self._map is not None:
            return np.frombuffer(self._map, np.uint8, length, offset)
        check_fits(None, (length,), np.uint8)
        self._file.seek(offset)
        return np.fromfile(self._file, np.uint8, length)
