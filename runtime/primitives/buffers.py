"""Memory for large results on the CPU, used again once nothing refers to it.

History keeps every result, so a run needs far more memory than its live values do. The C allocator gives that back
to the system when the run is dropped, and faulting it in again can take longer than the next run's arithmetic.
"""

import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opstep.runtime.primitives.arrays import library
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import DType

SMALLEST = 32 << 10
"""In bytes. A smaller result is not worth the bookkeeping."""

_CACHE_LINE = 64


class _Lease:
    """Stands for all the sessions and runs that use a pool."""


class Pool:
    """It holds at most `limit` bytes, lent or idle, and never grows while it has idle memory to give up."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._idle: dict[int, list[memoryview]] = {}
        self._lent: dict[int, tuple[weakref.ref[HostArray], memoryview]] = {}
        self._returned: deque[weakref.ref[HostArray]] = deque()
        self._lock = threading.Lock()
        self._lease: Callable[[], _Lease | None] = lambda: None

    def empty(self, shape: Sequence[int], dtype: DType) -> HostArray:
        size = math.prod(shape) * dtype.itemsize
        if size >= SMALLEST and self._lock.acquire(blocking=False):
            try:
                if (block := self._take(size)) is not None:
                    # Every view of `owner` keeps it alive. Its callback may come on any thread, so it only takes note.
                    owner = np.frombuffer(block, dtype)
                    loan = weakref.ref(owner, self._returned.append)
                    self._lent[id(loan)] = loan, block
                    return owner.reshape(shape)
            finally:
                self._lock.release()
        return np.empty(shape, dtype)

    def release(self) -> None:
        """Give the idle memory back to the system."""
        with self._lock:
            self._collect()
            while self._idle:
                self.nbytes -= len(self._remove(next(iter(self._idle))))

    def lease(self) -> object:
        """An object for a session or a run to hold. When nobody holds it any more, the pool lets go of its memory."""
        if (lease := self._lease()) is None:
            lease = _Lease()
            self._lease = weakref.ref(lease, lambda _: self._let_go())
        return lease

    def _let_go(self) -> None:
        """Blocks that are still lent are then freed with their arrays. The collector may call this at any line."""
        if self._lock.acquire(blocking=False):
            self._idle, self._lent, self._returned, self.nbytes = {}, {}, deque(), 0
            self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            block = self._lent.pop(id(self._returned.popleft()))[1]
            self._idle.setdefault(len(block), []).append(block)

    def _take(self, size: int) -> memoryview | None:
        self._collect()
        idle = self._idle
        if size in idle:
            return self._remove(size)
        wanted = self.nbytes - size
        while idle and self.nbytes > wanted:
            self.nbytes -= len(self._remove(next(iter(idle))))
        if self.nbytes + size > self.limit:
            return None
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        self.nbytes += size
        return memory[start : start + size].data

    def _remove(self, size: int) -> memoryview:
        blocks = self._idle.pop(size)
        block = blocks.pop()
        if blocks:
            self._idle[size] = blocks
        return block


POOL = Pool(limit=256 << 20)
empty = POOL.empty


def room(like: Array, shape: Sequence[int] | None = None) -> Array | None:
    """The `out` argument for a result with the dtype, the device and by default the shape of `like`.

    It is None where the library had better allocate: for a small result, and on a GPU.
    """
    if shape is None:
        shape = like.shape
    return None if math.prod(shape) * like.itemsize < SMALLEST else lend(like, shape, like.dtype)


def blank(like: Array, shape: Sequence[int]) -> Array:
    """A new array with the dtype and device of `like`, for the caller to fill."""
    out = room(like, shape)
    return library(like).empty(shape, dtype=like.dtype, device=like.device) if out is None else out


@functools.singledispatch
def lend(like: Array, shape: Sequence[int], dtype: Any) -> Array | None:
    """An array from the pool, of the same library as `like` and with one of its dtypes, if the pool can serve it."""
    return None if dtype.hasobject else empty(shape, dtype)
