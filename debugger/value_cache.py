"""The values that history keeps, least recently used first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from opstep.runtime.ref import Ref
from opstep.runtime.tensor import Tensor, Value, array_of, device_of, tensors_in

ENTRY_BYTES = 600
"""What Python needs to hold a tensor in the cache, beside its data."""


class ValueCache:
    """Host and device memory count alike, and views of one allocation count once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._entries: OrderedDict[int, tuple[Value, Ref | None]] = OrderedDict()
        self._holders: dict[Hashable, int] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._entries

    def __getitem__(self, key: int) -> Value:
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, ref: Ref, value: Value, repeatable: bool) -> None:
        """A value that might come out differently the next time leaves its fingerprint when it is evicted."""
        if ref.key not in self._entries:
            self._entries[ref.key] = value, None if repeatable else ref
            self._count(value, 1)

    def shrink_to(self, limit: int) -> None:
        while self.nbytes > limit and self._entries:
            _, (value, ref) = self._entries.popitem(last=False)
            self._count(value, -1)
            if ref is not None and ref.known("fingerprint") is None:
                ref.remember("fingerprint", fingerprint(value))

    def drop_from(self, first_key: int) -> None:
        for key in [key for key in self._entries if key >= first_key]:
            self._count(self._entries.pop(key)[0], -1)

    def copy(self) -> ValueCache:
        twin = ValueCache()
        twin.nbytes, twin._entries, twin._holders = self.nbytes, self._entries.copy(), self._holders.copy()
        return twin

    def _count(self, value: Value, change: int) -> None:
        if type(value) is not Tensor:
            self.nbytes += change * ENTRY_BYTES
            for tensor in tensors_in(value):
                self._count(tensor, change)
        elif value._array is None:  # A weight that an op passed on as it was. Its program holds it anyway.
            self.nbytes += change * ENTRY_BYTES
        else:
            allocation, size = value._device.allocation(value._array)
            before = self._holders.pop(allocation, 0)
            if after := before + change:
                self._holders[allocation] = after
            self.nbytes += change * (ENTRY_BYTES if before and after else ENTRY_BYTES + size)


def fingerprint(value: Value) -> tuple[int, ...]:
    return tuple(device_of(tensor).fingerprint(array_of(tensor)) for tensor in tensors_in(value))
