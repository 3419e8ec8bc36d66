"""Which slice of a tensor is on show, and a page of its exact values."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.primitives.statistics import take
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, DType, dtype_name
from opstep.runtime.values.tensor import Tensor, lod_of
from opstep.widgets.text import abridged, counted, number, shortened

MAX_CELLS = 1 << 18
MAX_TILES = 64
PAGE_ROWS, PAGE_COLUMNS = 6, 5
_MAX_SIDE = 1 << 15
_MAX_POINTS = 1 << 11
_IMAGE_SIDE = 16
"""Two axes are taken for those of an image only if both are at least this long."""


@dataclass(frozen=True)
class Slicing:
    """Which axes are drawn, and the chosen element, which fixes the other axes."""

    shape: tuple[int, ...]
    cursor: tuple[int, ...]
    rows: int | None
    columns: int | None
    tiles: int | None
    rgb: bool = False
    """Whether the three tiles are the colours of one image."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Slicing:
        """The last two axes that vary, and tiles for the one before if it is short, as attention heads are.

        Three channels before or after two long axes are taken for an image. A very short last axis, such as the two
        parts of a spectrum, gives tiles.
        """
        varying: list[int | None] = [None] * 3
        varying += [axis for axis, size in enumerate(shape) if size > 1]
        tiles, rows, columns = varying[-3:]
        if tiles is not None and rows is not None and columns is not None:
            for channels, down, across in ((tiles, rows, columns), (columns, tiles, rows)):
                if shape[channels] == 3 and min(shape[down], shape[across]) >= _IMAGE_SIDE:
                    return cls(shape, (0,) * len(shape), down, across, channels, rgb=True)
            if shape[columns] <= 4 and shape[tiles] > 16:
                tiles, rows, columns = columns, tiles, rows
        if tiles is not None and (shape[tiles] > 16 or math.prod(shape[tiles:]) > MAX_CELLS):
            tiles = None
        return cls(shape, (0,) * len(shape), rows, columns, tiles)

    def at(self, cursor: Sequence[int]) -> Slicing:
        return replace(self, cursor=tuple(min(max(i, 0), n - 1) for i, n in zip(cursor, self.shape, strict=True)))

    def using(self, axis: int, role: str) -> Slicing:
        """Give an axis a role, or "index" for none. The axis that had the role takes over this one's."""
        rgb = role == "RGB" or (self.rgb and role != "tiles")
        role = "tiles" if role == "RGB" else role
        roles = {"rows": self.rows, "columns": self.columns, "tiles": self.tiles}
        for before, holder in list(roles.items()):
            if holder == axis:
                roles[before] = roles.get(role)
        roles[role] = axis
        if roles["columns"] is None:
            roles["columns"], roles["rows"] = roles["rows"], None
        rgb = rgb and self.size(roles["tiles"]) == 3 and roles["rows"] is not None
        return replace(self, rows=roles["rows"], columns=roles["columns"], tiles=roles["tiles"], rgb=rgb)

    @property
    def is_image(self) -> bool:
        """Colours, or one plane of a batch of feature maps."""
        return self.rgb or (len(self.shape) == 4 and min(self.size(self.rows), self.size(self.columns)) >= _IMAGE_SIDE)

    def roles(self) -> list[str]:
        roles = {self.rows: "rows", self.columns: "columns", self.tiles: "RGB" if self.rgb else "tiles"}
        return [roles.get(axis, "index") for axis in range(len(self.shape))]

    def size(self, axis: int | None) -> int:
        return 1 if axis is None else self.shape[axis]

    def place(self, axis: int | None) -> int:
        return 0 if axis is None else self.cursor[axis]

    def cut(self, tensor: Tensor, parts: Sequence[tuple[int | None, range]]) -> HostArray:
        """An array with an axis for each part, in their order. The remaining axes are at the cursor."""
        chosen = {axis: slice(part.start, part.stop, part.step) for axis, part in parts if axis is not None}
        array = take(tensor, tuple(chosen.get(axis, place) for axis, place in enumerate(self.cursor)))
        return array.transpose([sorted(chosen).index(axis) for axis in chosen]).reshape([len(p) for _, p in parts])

    def heat_parts(self) -> tuple[tuple[int | None, range], ...]:
        """A page of tiles, with rows and columns thinned out until they fit."""
        tiles = _page(self.place(self.tiles), MAX_TILES, self.size(self.tiles))
        rows, columns = range(self.size(self.rows)), range(self.size(self.columns))
        side = _MAX_POINTS if self.rows is None else _MAX_SIDE
        while len(tiles) * len(rows) * len(columns) > MAX_CELLS or max(len(rows), len(columns)) > side:
            if len(rows) > len(columns):
                rows = rows[::2]
            else:
                columns = columns[::2]
        return (self.tiles, tiles), (self.rows, rows), (self.columns, columns)


def row_offsets(tensor: Tensor) -> list[list[int]]:
    """For each level of the LoD, outermost first, the rows at which its sequences start, and then the end."""
    levels: list[list[int]] = []
    for level in reversed(lod_of(tensor)):
        levels.insert(0, [levels[0][i] for i in level] if levels else list(level))
    return levels


def sequence_text(tensor: Tensor, row: int) -> str:
    """The LoD, and which sequence a row is in."""
    if not (lod := lod_of(tensor)):
        return ""
    offsets, which = lod[-1], bisect_right(lod[-1], row) - 1
    levels = ", ".join(f"[{abridged(map(str, level), 8)}]" for level in lod)
    place = f"Row {row} is in sequence {which}, rows {offsets[which]}–{offsets[which + 1] - 1}."
    return f"{counted(len(offsets) - 1, 'sequence')}, lod [{levels}]. {place}"


def page(tensor: Tensor, slicing: Slicing) -> dict[str, Any]:
    """The values around the cursor. A single axis wraps into rows."""
    rows, columns = slicing.rows, slicing.columns
    offsets = lod_of(tensor)[-1] if lod_of(tensor) and 0 in (rows, columns) else ()
    side = "top" if rows == 0 else "left"

    def cell(value: Any, row: int, column: int) -> dict[str, Any]:
        index = [{rows: row, columns: column}.get(axis, place) for axis, place in enumerate(slicing.cursor)]
        starts = offsets and index[0] and offsets[bisect_right(offsets, index[0]) - 1] == index[0]
        edge = side if starts else None
        return {"index": index, "text": _brief(value, tensor), "exact": _exact(value, tensor), "boundary": edge}

    if rows is None:
        run = _page(slicing.place(columns), PAGE_ROWS * PAGE_COLUMNS, slicing.size(columns))
        flat = [cell(value, 0, i) for i, value in zip(run, slicing.cut(tensor, [(columns, run)]), strict=True)]
        return {
            "rows": list(run[::PAGE_COLUMNS]),
            "columns": [f"+{i}" for i in range(min(PAGE_COLUMNS, len(run)))],
            "cells": [flat[start : start + PAGE_COLUMNS] for start in range(0, len(flat), PAGE_COLUMNS)],
            "down": [columns, PAGE_COLUMNS],
            "across": [columns, 1],
        }
    down = _page(slicing.place(rows), PAGE_ROWS, slicing.size(rows))
    across = _page(slicing.place(columns), PAGE_COLUMNS, slicing.size(columns))
    values = slicing.cut(tensor, [(rows, down), (columns, across)])
    return {
        "rows": list(down),
        "columns": list(across),
        "cells": [[cell(values[r, c], i, j) for c, j in enumerate(across)] for r, i in enumerate(down)],
        "down": [rows, 1],
        "across": [columns, 1],
    }


def text_at(tensor: Tensor, index: tuple[int, ...]) -> str:
    return _brief(take(tensor, index)[()], tensor)


def parse(text: str, dtype: DType) -> Any:
    """What the user typed, as an element. A float may round, but not overflow."""
    if dtype.kind == "O":
        return np.array(text, object)
    try:
        if dtype.kind == "b":
            return np.bool({"true": True, "1": True, "false": False, "0": False}[text.strip().lower()])
        typed = int(text) if dtype in INTS else {"c": complex}.get(dtype.kind, float)(text)
        with np.errstate(all="ignore"):
            stored = np.array(typed).astype(dtype)[()]
        if int(stored) == typed if dtype in INTS else np.isfinite(stored) == np.isfinite(typed):
            return stored
    except (KeyError, ValueError, OverflowError):
        pass
    raise UsageError(f'"{shortened(text, 40)}" is not a value that {dtype_name(dtype)} can hold.')


def _page(place: int, length: int, size: int) -> range:
    start = place - place % length
    return range(start, min(start + length, size))


def _brief(value: Any, tensor: Tensor) -> str:
    return number(float(value), 4) if tensor.dtype in FLOATS else shortened(_exact(value, tensor), 40)


def _exact(value: Any, tensor: Tensor) -> str:
    """Text that reads back as the same value."""
    return str(np.float32(value) if tensor.dtype in FLOATS and tensor.dtype.itemsize < 4 else value)
