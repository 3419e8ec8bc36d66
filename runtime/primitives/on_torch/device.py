"""A device that torch drives: its dtypes, transfers, memory and clock."""

import functools
import re
import threading
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from time import perf_counter
from types import SimpleNamespace
from typing import Any, SupportsFloat
from weakref import WeakKeyDictionary

import numpy as np
import torch

from opstep.runtime.primitives.arrays import dtype_of, to_host
from opstep.runtime.values.device import Array, Device, HostArray, flat_pieces
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Tensor, array_of, device_of

# torch can store the wide unsigned types and float8, but has almost no arithmetic for them.
# Complex numbers stay on the host too, since no standard op computes with them.
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size")


class TorchDevice(Device):
    piece_size = 1 << 22  # Each piece costs a round trip.
    lock = threading.RLock()
    """One for all devices, since torch's settings are the whole process's. MPS aborts if two threads use it at once."""

    def __init__(self, name: str, where: torch.device, lacks: tuple[str, ...] = ()) -> None:
        self.name = name
        self.where = where
        self._native = {np.dtype(dtype): getattr(torch, dtype) for dtype in _DTYPES if dtype not in lacks}
        self._dtypes = {native: dtype for dtype, native in self._native.items()}
        self._copies: WeakKeyDictionary[Tensor, torch.Tensor] = WeakKeyDictionary()

    def holds(self, dtype: DType) -> bool:
        return dtype in self._native

    def fetch(self, tensor: Tensor) -> torch.Tensor:
        """The tensor's data on this device. One that lives elsewhere moves once, and the copy dies with it."""
        array: torch.Tensor | None = array_of(tensor) if device_of(tensor) is self else self._copies.get(tensor)
        if array is None:
            array = self._copies[tensor] = self.upload(device_of(tensor).download(array_of(tensor)))
        return array

    def upload(self, array: HostArray) -> torch.Tensor:
        shape = array.shape
        if 0 in array.strides:  # A broadcast array is sent without its repeats.
            array = array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]
        if not array.flags.aligned or any(stride < 0 for stride in array.strides):
            array = array.copy()
        native = self._native[array.dtype]
        if native is torch.bfloat16:
            array = array.view(np.int16)
        if not array.flags.writeable:  # torch would warn. Nothing writes to a tensor, so the flag can go.
            interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        try:
            with self.lock:
                moved = torch.from_numpy(array).view(native).to(self.where)
        except RuntimeError as error:
            self.raise_if_out_of_memory(error)
            raise
        return moved if array.shape == shape else moved.expand(shape)

    def download(self, array: Array) -> HostArray:
        with self.lock:
            return to_host(array)

    def index(self, array: Array, index: Any) -> Array:
        parts = index if isinstance(index, tuple) else (index,)
        if all(map(_is_plain_index, parts)):
            return array[index]
        # torch has no negative steps, and an index array that is out of range would end the CUDA context.
        # So NumPy works out which elements are meant.
        grid = np.indices(array.shape, sparse=True)
        positions = [np.asarray(np.broadcast_to(axis, array.shape)[index]) for axis in grid]
        if not positions:
            return self.upload(np.asarray(self.download(array)[index]))
        with self.lock:
            return array[tuple(self.upload(axis.reshape(-1)) for axis in positions)].reshape(positions[0].shape)

    def dtype_of(self, array: Array) -> DType:
        dtype = self._dtypes.get(array.dtype)
        return dtype_of(array) if dtype is None else dtype

    def allocation(self, array: Array) -> tuple[Hashable, int]:
        storage = array.untyped_storage()
        return (self.name, storage.data_ptr()), storage.nbytes()

    def fingerprint(self, array: Array) -> int:
        try:
            with self.lock:
                return self._checksum(array)
        except RuntimeError as error:
            if not self.is_out_of_memory(error):
                raise
        # History asks for fingerprints as it makes room, which is when the device may have none.
        with self.lock:
            return self._checksum(array.cpu())

    def _checksum(self, array: Array) -> int:
        # Integer sums wrap around, so they are the same in whatever order the device adds.
        total, seen = 0, 0
        for piece in flat_pieces(array.view(_INTEGERS_BY_SIZE[array.element_size()]), self.piece_size):
            position = torch.ones_like(piece, dtype=torch.int64).cumsum(0) + seen
            mixed = piece.to(torch.int64) + position * 0x2545F4914F6CDD1D
            for shift in (31, 29):
                mixed = (mixed ^ (mixed >> shift)) * 0x5851F42D4C957F2D
            total = total + mixed.sum()
            seen += piece.shape[0]
        return int(self.download(total))

    def start_clock(self) -> Callable[[], SupportsFloat]:
        """A function that gives the seconds that the device has worked since this call."""
        start = perf_counter()
        return lambda: perf_counter() - start

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))

    def raise_if_out_of_memory(self, error: BaseException) -> None:
        if self.is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # Their locals are the op's temporaries.
            asked = re.search(r"(?i)tried to allocate ([\d.]+ \w+)", str(error))
            detail = f": it could not allocate {asked[1]}" if asked else ""
            raise MemoryError(f"{self.name} is out of memory{detail}") from error


def _is_plain_index(part: Any) -> bool:
    if isinstance(part, slice):
        return part.step is None or bool(part.step > 0)
    return type(part) is int or isinstance(part, np.integer) or part is ... or part is None


class MpsDevice(TorchDevice):
    """Waits for the device before and after each op, to time it."""

    def start_clock(self) -> Callable[[], SupportsFloat]:
        torch.mps.synchronize()
        start = perf_counter()

        def stop() -> float:
            torch.mps.synchronize()
            return perf_counter() - start

        return stop


class CudaDevice(TorchDevice):
    """Times ops with events, so that the host need not wait for each."""

    def __init__(self, name: str, where: torch.device) -> None:
        super().__init__(name, where)
        self._unread: deque[_Interval] = deque()

    def start_clock(self) -> Callable[[], SupportsFloat]:
        start = self._mark()

        def stop() -> SupportsFloat:
            interval = _Interval(start, self._mark())
            self._unread.append(interval)
            if len(self._unread) > 1024:  # History keeps every interval, but must not keep the driver's events.
                float(self._unread.popleft())
            return interval

        return stop

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.where))
        return event


class _Interval:
    __slots__ = ("_events", "_seconds")

    def __init__(self, start: Any, stop: Any) -> None:
        self._events: tuple[Any, Any] | None = (start, stop)
        self._seconds = 0.0

    def __float__(self) -> float:
        if events := self._events:
            start, stop = events
            stop.synchronize()
            self._seconds, self._events = start.elapsed_time(stop) / 1000, None
        return self._seconds


@functools.cache
def torch_device(name: str) -> TorchDevice:
    """There is one of each, so that all sessions share the weights on it."""
    where = torch.device(name)
    if where.type == "cuda":
        return CudaDevice(name, where)
    if where.type == "mps":
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return MpsDevice(name, where, lacks=("float64",) if has_bfloat16 else ("float64", "bfloat16"))
    return TorchDevice("torch:cpu", where)
