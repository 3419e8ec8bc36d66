"""Files of weights, which are mapped or read only when an op first needs one."""

import contextlib
import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from opstep.runtime.errors import ModelError
from opstep.runtime.primitives.arrays import check_fits
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value, array_of, deferred, loader_of

_ALIGNMENT = 8
_PIECE = 1 << 20
_WORTH_MAPPING = 16 << 20


def inside_folder(model: Path, location: str) -> Path:
    """The weights file that `model` names, which must lie in its folder or below."""
    folder = model.parent.resolve()
    # The file itself may be a link to anywhere, as in the Hugging Face cache. The way to it may not.
    path = (folder / location).parent.resolve() / Path(location).name
    if not path.parent.is_relative_to(folder) or path.name == "..":
        raise ModelError(f'The weights file "{location}" is outside the model\'s folder, so it is not read.')
    if not path.is_file():
        raise ModelError(f'The weights file "{location}" is missing: it belongs beside the model, in "{folder}".')
    return path


class WeightFile:
    """An open file. It stays readable if it is deleted or replaced, and notices if it is rewritten in place."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        self._map: mmap.mmap | None = None
        self._lock = threading.Lock()

    def loader(self, offset: int, length: int, decode: Callable[[HostArray], HostArray]) -> "Extent":
        return Extent(self, offset, length, decode)

    def digest(self, offset: int, length: int) -> bytes:
        """The SHA-256 of these bytes, read a piece at a time."""
        self.check_unchanged()
        digest = hashlib.sha256()
        with self._lock:
            self._file.seek(offset)
            for start in range(0, length, _PIECE):
                digest.update(self._file.read(min(_PIECE, length - start)))
        return digest.digest()

    def is_in_place(self) -> bool:
        """Whether `path` still leads to this file."""
        return self.path.is_file() and os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ModelError(f'"{self.path}" has changed since the model was loaded: load the model again.')

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def can_map(self, offset: int) -> bool:
        """Whether the bytes from this offset on can be had as a view of the file. The file is mapped at first need."""
        # BLAS copies an unaligned operand at every call, so such a weight is read once instead.
        if offset % _ALIGNMENT or self.size < _WORTH_MAPPING:
            return False
        if self._map is None:
            # Copy-on-write, because torch ignores NumPy's read-only flag. Not every file system can do that.
            with contextlib.suppress(OSError):
                self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return self._map is not None

    def read(self, offset: int, length: int, mapped: bool) -> HostArray:
        if mapped and self._map is not None:
            return np.frombuffer(self._map, np.uint8, length, offset)
        check_fits(None, (length,), np.uint8)
        data = np.empty(length, np.uint8)
        with self._lock:
            self._file.seek(offset)
            return data[: self._file.readinto(data.data)]  # `np.fromfile` turns an interrupt into a TypeError.


class Extent:
    """Some bytes of a file. Calling it gives `decode` of them, and does the work once."""

    def __init__(self, file: WeightFile, offset: int, length: int, decode: Callable[[HostArray], HostArray]) -> None:
        self.file, self.offset, self.length = file, offset, length
        self._decode = decode
        self._array: HostArray | None = None
        self.mapped = False

    def __call__(self) -> HostArray:
        if self._array is None or self.mapped:
            self.file.check_unchanged()
        if self._array is None:
            self.mapped = self.file.can_map(self.offset)
            self._array = self._decode(self.file.read(self.offset, self.length, self.mapped))
        return self._array


class View:
    """What an op made of a mapped weight without copying it. Like the weight, it is refused once the file changes."""

    def __init__(self, file: WeightFile, array: HostArray) -> None:
        self.file, self._array = file, array

    def __call__(self) -> HostArray:
        self.file.check_unchanged()
        return self._array


def guard_views(outputs: Sequence[Value], inputs: Sequence[Value]) -> Sequence[Value]:
    """An op's outputs on the host, where each that shares the memory of a mapped input has become a `View`."""
    for value in inputs:
        if isinstance(value, tuple):
            outputs = guard_views(outputs, value)
        elif type(value) is not Tensor or (source := loader_of(value)) is None:
            continue
        elif isinstance(source, View) or (isinstance(source, Extent) and source.mapped):
            memory = source()
            outputs = [_guarded(output, source.file, memory) for output in outputs]
    return outputs


def _guarded(value: Value, file: WeightFile, memory: HostArray) -> Value:
    if isinstance(value, tuple):
        return tuple(_guarded(item, file, memory) for item in value)
    if isinstance(value, Tensor) and loader_of(value) is None and np.may_share_memory(array_of(value), memory):
        return deferred(value.dtype, value.shape, View(file, array_of(value)))
    return value
