"""Memory for large results on the CPU, used again once nothing refers to it.

History keeps every result, so a run needs far more memory than its live values do. The C allocator gives that back
to the system when the run is dropped, and faulting it in again can take longer than the next run's arithmetic.
"""

import functools
import math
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


class _Stock:
    """Blocks of memory, lent and idle. Those that are lent stay valid when the stock is dropped."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._idle: dict[int, list[memoryview]] = {}
        self._lent: dict[int, tuple[weakref.ref[HostArray], memoryview]] = {}
        self._returned: deque[weakref.ref[HostArray]] = deque()

    def lend(self, size: int, dtype: DType, limit: int) -> HostArray | None:
        self._collect()
        block = self._remove(size) if size in self._idle else self._allocate(size, limit)
        if block is None:
            return None
        # Every view of `owner` keeps it alive. Its callback may come on any thread, so it only takes note.
        owner = np.frombuffer(block, dtype)
        loan = weakref.ref(owner, self._returned.append)
        self._lent[id(loan)] = loan, block
        return owner

    def shrink_to(self, nbytes: int) -> None:
        self._collect()
        while self._idle and self.nbytes > nbytes:
            self.nbytes -= len(self._remove(next(iter(self._idle))))

    def _collect(self) -> None:
        while self._returned:
            block = self._lent.pop(id(self._returned.popleft()))[1]
            self._idle.setdefault(len(block), []).append(block)

    def _allocate(self, size: int, limit: int) -> memoryview | None:
        self.shrink_to(self.nbytes - size)
        if self.nbytes + size > limit:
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


class Pool:
    """It holds at most `limit` bytes, lent or idle, and never grows while it has idle memory to give up.

    There is no lock, which an interrupt could leave held. A caller takes the stock off the shelf, and puts it back once
    it is in order again. Whoever finds the shelf empty, after an interrupt or on another thread, starts a new stock.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._shelf: dict[str, _Stock] = {}
        self._lease: Callable[[], _Lease | None] = lambda: None

    @property
    def nbytes(self) -> int:
        stock = self._shelf.get("stock")
        return 0 if stock is None else stock.nbytes

    def empty(self, shape: Sequence[int], dtype: DType) -> HostArray:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST:
            return np.empty(shape, dtype)
        stock = self._shelf.pop("stock", None) or _Stock()
        owner = stock.lend(size, dtype, self.limit)
        self._shelf["stock"] = stock
        return np.empty(shape, dtype) if owner is None else owner.reshape(shape)

    def release(self) -> None:
        """Give the idle memory back to the system."""
        if stock := self._shelf.pop("stock", None):
            stock.shrink_to(0)
            self._shelf["stock"] = stock

    def lease(self) -> object:
        """An object for a session or a run to hold. When nobody holds it any more, the pool lets go of its memory."""
        if (lease := self._lease()) is None:
            lease = _Lease()
            # The callback runs no Python code, in which an interrupt would be swallowed.
            self._lease = weakref.ref(lease, functools.partial(self._shelf.pop, "stock"))
        return lease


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
