"""The feeds of a search with the outputs that they should give, in a bounded amount of memory."""

from __future__ import annotations

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.errors import FeedError, UsageError
from opstep.runtime.execution.launch import prepare
from opstep.runtime.ir.program import Program
from opstep.runtime.ir.wiring import Fetch
from opstep.runtime.values.tensor import lod_of, to_python

MEMORY_BYTES = 128 << 20
"""What each shelf keeps in memory. The rest goes to a temporary folder."""
IN_FLIGHT = 16
"""So many feeds wait on an executor at most."""
HELD_OUT_EVERY = 4
"""One feed in so many is kept out of the search."""
_FEWEST_TO_SPLIT = 3
"""With fewer feeds, the search needs them all."""

Arrays: TypeAlias = dict[str, Any]


class Shelf:
    """A list of dicts of arrays."""

    def __init__(self) -> None:
        self._entries: list[Arrays] = []
        self._bytes = self._files = 0
        self._folder: Path | None = None

    def append(self, arrays: Mapping[str, Any]) -> None:
        self._entries.append({name: self._stored(value) for name, value in arrays.items()})

    def __getitem__(self, index: int) -> Arrays:
        return {name: _restored(value) for name, value in self._entries[index].items()}

    def __len__(self) -> int:
        return len(self._entries)

    def first(self, indices: Iterable[int]) -> list[Arrays]:
        """These entries, or as many of them as fit in memory."""
        entries, held = [], 0
        for index in indices:
            entries.append(self[index])
            held += sum(getattr(value, "nbytes", 0) for value in entries[-1].values())
            if held > MEMORY_BYTES:
                break
        return entries

    def _stored(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._stored, value))
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return value
        if self._bytes + value.nbytes <= MEMORY_BYTES:
            self._bytes += value.nbytes
            return value
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="opstep-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._files += 1
        return _OnDisk(value, self._folder / str(self._files))


class _OnDisk:
    def __init__(self, array: Any, path: Path) -> None:
        self._dtype, self._shape, self._path = array.dtype, array.shape, path
        path.write_bytes(array.tobytes())

    def read(self) -> Any:
        array = np.empty(self._shape, self._dtype)
        with self._path.open("rb") as file:
            file.readinto(array.reshape(-1).view(np.uint8).data)  # `np.fromfile` turns an interrupt into a TypeError.
        return array


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_restored, value))
    return value.read() if isinstance(value, _OnDisk) else value


class FeedStore:
    """Feeds go by their number here, and by their label in messages."""

    def __init__(
        self, program: Program, feeds: Iterable[tuple[Hashable, Any]], fetch: Fetch = None, seed: int = 0
    ) -> None:
        self.labels: list[Hashable] = []
        self.inputs, self.expected = Shelf(), Shelf()
        notes: dict[str, None] = {}
        for label, feed in feeds:
            try:
                checked = prepare(program, feed, fetch, seed)[1]
                if checked.problems:
                    raise FeedError(checked.problems)
            except FeedError as error:
                raise UsageError(f"With the feed {label!r}, the model does not run even in float32. {error}") from error
            notes.update(dict.fromkeys(checked.notes))
            self.labels.append(label)
            self.inputs.append({given.variable.name: _plain(given.value) for given in checked.columns})
        if not self.labels:
            raise UsageError("feeds is empty: give at least one feed.")
        for note in notes:
            warnings.warn(note, stacklevel=4)
        self.held_out = _held_out(len(self.labels))
        self.searched = [index for index in range(len(self.labels)) if index not in self.held_out]

    def __len__(self) -> int:
        return len(self.labels)


def _plain(value: Any) -> Any:
    return value if lod_of(value) else to_python(value)


def _held_out(count: int) -> list[int]:
    """One from each group, at a place that moves, so that feeds which alternate in kind are split evenly."""
    if count < _FEWEST_TO_SPLIT:
        return []
    groups = range(max(count // HELD_OUT_EVERY, 1))
    return [group * HELD_OUT_EVERY + (group + 1) % HELD_OUT_EVERY for group in groups]
