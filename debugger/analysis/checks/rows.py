"""Taking a feed apart into rows: which axes are the batch, and where a mask shows padding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opstep.runtime.feeds.checking import Feed, Given
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.tensor import Tensor, lod_of

_MASKED = -1e3
"""A mask that is added to scores has 0 where it keeps, and -1e4 or less where it does not."""
_BATCH_SYMBOL = re.compile(r"batch|^(b|bs|n)$", re.IGNORECASE)


class Pick(NamedTuple):
    """The positions that one row has on an axis of this size."""

    size: int
    positions: HostArray
    is_padding: bool = False
    """The other positions are padding, and not other rows."""


@dataclass(frozen=True)
class Mask:
    """A feed that shows the padding of each row."""

    name: str
    keeps: HostArray
    """For each row and position, whether it is real."""
    axes: dict[str, list[int]]
    """By feed, the axes that run along the mask."""


class Rows:
    def __init__(self, feed: Feed) -> None:
        self._given = {given.variable.name: given for given in feed.columns}
        tensors = [given for given in feed.columns if _shape(given)]
        self._offsets = {each.variable.name: lod for each in tensors if (lod := lod_of(each.value))}
        symbol, self.count, self.is_fixed = _batch_size(tensors) if tensors else (None, 1, False)
        """How many rows there are, and whether the model declares that it takes just so many."""
        self.axes = _batch_axes(tensors, symbol, self.count, self.is_fixed)
        """For each feed that has rows, their axis."""
        self.masks = self._find_masks([each for each in tensors if each.variable.name not in self._offsets])

    @property
    def split_feeds(self) -> set[str]:
        """The feeds of which a row has only a part."""
        return set(self.axes).union(*(mask.axes for mask in self.masks))

    def is_padded(self, row: int) -> bool:
        return any(not mask.keeps[row].all() for mask in self.masks)

    def is_all_padding(self, row: int) -> bool:
        return any(not mask.keeps[row].any() for mask in self.masks)

    def are_all_alike(self) -> bool:
        first, *others = (self.feed(row, padded=True) for row in range(self.count))
        return all(np.array_equal(first[name], other[name]) for other in others for name in self.axes)

    def feed(self, row: int, *, padded: bool) -> dict[str, Any]:
        """The feed of one row alone."""
        feed: dict[str, Any] = {name: given.value for name, given in self._given.items()}
        for name, axis in self.axes.items():
            if name in self._offsets:
                positions, lod = _sequence(self._offsets[name], row)
                feed[name] = Tensor(np.take(feed[name].numpy(), positions, 0), lod)
            else:
                feed[name] = np.take(feed[name].numpy(), [row], axis)
        for mask in () if padded else self.masks:
            for name, axes in mask.axes.items():
                for axis in axes:
                    feed[name] = np.compress(mask.keeps[row], np.asarray(feed[name]), axis)
        return feed

    def row_picks(self, row: int) -> list[Pick]:
        sequences = [Pick(lod[-1][-1], _sequence(lod, row)[0]) for lod in self._offsets.values()]
        return [Pick(self.count, np.array([row])), *sequences]

    def padding_picks(self, row: int) -> list[Pick]:
        return [Pick(mask.keeps.shape[1], np.flatnonzero(mask.keeps[row]), True) for mask in self.masks]

    def _find_masks(self, tensors: Sequence[Given]) -> list[Mask]:
        masks: list[Mask] = []
        # Another feed of zeros and ones may look like a mask too, so one that is called a mask goes first.
        for given in sorted(tensors, key=lambda given: "mask" not in given.variable.name.lower()):
            name, array = given.variable.name, np.asarray(given.value)
            along = [axis for axis, size in enumerate(array.shape) if size > 1 and axis != self.axes.get(name)]
            if name not in self.axes or len(along) != 1 or any(name in mask.axes for mask in masks):
                continue
            keeps = _keeps(name, np.moveaxis(array, self.axes[name], 0).reshape(self.count, -1))
            if keeps is None:
                continue
            taken = {(feed, axis) for mask in masks for feed, axes in mask.axes.items() for axis in axes}
            axes = {name: along}
            for other in tensors:
                feed = other.variable.name
                found = _axes_along(given, along[0], other, self.axes.get(feed))
                if other is not given and (free := [axis for axis in found if (feed, axis) not in taken]):
                    axes[feed] = free
            if len(axes) > 1:  # With nothing else to shorten, as beside a cache, the padding has to stay.
                masks.append(Mask(name, keeps, axes))
        return masks


def _batch_axes(tensors: Sequence[Given], symbol: str | None, count: int, is_fixed: bool) -> dict[str, int]:
    axes = {}
    for given in tensors:
        declared, shape = _declared(given), _shape(given)
        fitting = [axis for axis, size in enumerate(shape) if size == count]
        same_symbol = [axis for axis in fitting if symbol is not None and declared[axis] == symbol]
        free = [axis for axis in fitting if not isinstance(declared[axis], int)]
        first = [axis for axis in fitting if axis == 0 and is_fixed]
        if lod := lod_of(given.value):
            if len(lod[0]) - 1 == count:
                axes[given.variable.name] = 0
        elif chosen := same_symbol or free or first:
            axes[given.variable.name] = chosen[0]
    return axes


def _batch_size(tensors: Sequence[Given]) -> tuple[str | None, int, bool]:
    """The batch axis's symbol if it has one, its size, and whether the model declares it as fixed."""
    for given in tensors:
        if lod := lod_of(given.value):
            return None, len(lod[0]) - 1, False
    axes = [list(zip(_declared(given), _shape(given), strict=True)) for given in tensors]
    named = [axis for each in axes for axis in each if isinstance(axis[0], str) and _BATCH_SYMBOL.search(axis[0])]
    named.sort(key=lambda axis: "batch" not in str(axis[0]).lower())
    leading = [each[0] for each in axes]
    free = [axis for axis in leading if not isinstance(axis[0], int)]
    # "n" is a common name for a length too, so a short name counts only if it is "b" or comes first.
    named = [axis for axis in named if str(axis[0]).lower() != "n" or axis in leading]
    declared, size = (named or free or leading)[0]
    return declared if isinstance(declared, str) else None, size, isinstance(declared, int)


def _shape(given: Given) -> tuple[int, ...]:
    return given.value.shape if isinstance(given.value, Tensor) else ()


def _declared(given: Given) -> Sequence[int | str | None]:
    return given.variable.shape or (None,) * len(_shape(given))


def _keeps(name: str, rows: HostArray) -> HostArray | None:
    """Which positions of each row are real, if the feed is a mask of padding at one end."""
    if not (rows.dtype in FLOATS or rows.dtype in INTS or rows.dtype == bool):
        return None
    numbers, name = rows.astype(np.float64), name.lower()
    if np.isin(numbers, (0, 1)).all():
        # torch's key_padding_mask marks the padding, where most masks mark what is real.
        marks_padding = "pad" in name and not numbers[:, 0].any()
        keeps = numbers == (0 if marks_padding else 1)
    elif ((numbers == 0) | (numbers <= _MASKED)).all():
        keeps = numbers == 0
    else:
        return None
    if keeps.all() or not keeps.any():
        return None
    is_called_mask = "mask" in name
    if not is_called_mask and not keeps.any(1).all():
        return None
    changes = np.diff(keeps.astype(np.int8))
    padded_at_end, padded_at_start = (changes <= 0).all(), (changes >= 0).all()
    # Token types run from 0 to 1 as a mask of padding at the start does, but no row of them is all ones.
    is_mask = padded_at_end or (padded_at_start and (is_called_mask or keeps.all(1).any()))
    return np.asarray(keeps) if is_mask else None


def _axes_along(mask: Given, along: int, other: Given, batch_axis: int | None) -> list[int]:
    """The axes of another feed that run along the mask's."""
    stated, length, declared = _declared(mask)[along], _shape(mask)[along], _declared(other)
    fitting = [axis for axis, size in enumerate(_shape(other)) if size == length and axis != batch_axis]
    if isinstance(stated, str) and (same_symbol := [axis for axis in fitting if declared[axis] == stated]):
        return same_symbol
    if not isinstance(stated, int):
        fitting = [axis for axis in fitting if not isinstance(declared[axis], int)]
    if batch_axis is None:
        return []
    return [along] if along in fitting else fitting[:1]


def _sequence(lod: Sequence[Sequence[int]], row: int) -> tuple[HostArray, list[list[int]]]:
    """The positions of one outermost sequence, and its own offsets."""
    start, stop, levels = row, row + 1, []
    for offsets in lod:
        levels.append([offset - offsets[start] for offset in offsets[start : stop + 1]])
        start, stop = offsets[start], offsets[stop]
    return np.arange(start, stop), levels
