"""The values that history keeps, least recently used first."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Hashable

from numpy import ndarray

from opstep.runtime.values.ref import Ref
from opstep.runtime.values.sequences import Grown, Growth
from opstep.runtime.values.tensor import Tensor, Value, array_of, device_of, held_array, tensors_in

ENTRY_BYTES = 400
"""What Python needs to hold a tensor in the cache, beside its data."""

_SMALL = 4096
"""A host allocation of fewer bytes is counted again for each view of it, which is quicker than keeping track."""


class ValueCache:
    """Host and device memory count alike, and views of one allocation count once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.has_evicted = False
        self._values: OrderedDict[int, Value] = OrderedDict()
        self._holders: dict[Hashable, int] = {}
        self._unrepeatable: dict[int, Ref] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._values

    def __getitem__(self, key: int) -> Value:
        self._values.move_to_end(key)
        return self._values[key]

    def put(self, ref: Ref, value: Value, repeatable: bool) -> None:
        """A value that might come out differently the next time leaves its fingerprint when it is evicted."""
        if ref.key not in self._values:
            self._values[ref.key] = value
            self.nbytes += self._count(value, 1)
            if not repeatable:
                self._unrepeatable[ref.key] = ref

    def shrink_to(self, limit: int) -> None:
        while self.nbytes > limit and self._values:
            key, value = self._values.popitem(last=False)
            self.has_evicted = True
            self.nbytes -= self._count(value, -1)
            if (ref := self._unrepeatable.pop(key, None)) and ref.known("fingerprint") is None:
                ref.remember("fingerprint", fingerprint(value))

    def drop_from(self, first_key: int) -> None:
        for key in [key for key in self._values if key >= first_key]:
            self.nbytes -= self._count(self._values.pop(key), -1)
            self._unrepeatable.pop(key, None)

    def copy(self) -> ValueCache:
        twin = ValueCache()
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        return twin

    def _count(self, value: Value, change: int) -> int:
        """Note one holder more or less for the value's memory. Returns the bytes that this takes or frees."""
        if type(value) is not Tensor:
            if type(value) is Grown:
                return ENTRY_BYTES + self._count_growth(value.growth, change)
            return ENTRY_BYTES + sum(self._count(tensor, change) for tensor in tensors_in(value))
        array = held_array(value)
        if type(array) is ndarray:
            owner = array.base if type(array.base) is ndarray else array
            if (size := owner.nbytes) < _SMALL and type(owner.base) is not ndarray:
                return ENTRY_BYTES + size
        elif array is None:  # A weight that an op passed on as it was. Its program holds it anyway.
            return ENTRY_BYTES
        allocation, size = device_of(value).allocation(array)
        before = self._holders.pop(allocation, 0)
        if after := before + change:
            self._holders[allocation] = after
        return ENTRY_BYTES if before and after else ENTRY_BYTES + size

    def _count_growth(self, growth: Growth | None, change: int) -> int:
        """Sequences that grew out of one another share their items, which count while any of them is held."""
        size = 0
        while growth is not None:
            before = self._holders.pop(growth, 0)
            if after := before + change:
                self._holders[growth] = after
            if before and after:
                break
            size += sum(self._count(item, change) for item in growth.added)
            growth = growth.earlier
        return size


def fingerprint(value: Value) -> tuple[int, ...]:
    return tuple(device_of(tensor).fingerprint(array_of(tensor)) for tensor in tensors_in(value))
