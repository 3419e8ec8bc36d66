"""Keeping what a kernel works out from its weights alone, such as unpacked ones, for as long as those weights live."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from opstep.runtime.primitives.arrays import free_bytes
from opstep.runtime.values.device import Array


@dataclass
class _Entry:
    watchers: list[weakref.ref[Array]]
    result: Array | None = None


_ENTRIES: dict[Hashable, _Entry] = {}


def derived(compute: Callable[[], Array], sources: Sequence[Array | None], details: Hashable) -> Array:
    """`compute()`, which depends only on the `sources` and the `details`. The caller must not write to the result.

    A result is kept once its sources come a second time, so a single run of a large model holds nothing. All that is
    kept stays below the memory that is still free.
    """
    key = (details, *map(id, sources))
    entry = _ENTRIES.get(key)
    if entry is None:
        # The entry goes before an id can be used again. The callback runs no Python, so no interrupt can land in it.
        forget = functools.partial(_ENTRIES.pop, key)
        _ENTRIES[key] = _Entry([weakref.ref(source, forget) for source in sources if source is not None])
        return compute()
    if entry.result is not None:
        return entry.result
    result = compute()
    if kept_bytes() + result.nbytes < free_bytes(result):
        entry.result = result
    return result


def kept_bytes() -> int:
    return sum(entry.result.nbytes for entry in list(_ENTRIES.values()) if entry.result is not None)
