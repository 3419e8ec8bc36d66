"""A slice of one tensor, or the same slice of several, as the numbers of a heatmap or a line.

A large slice is thinned, so that a cell covers a block of elements. Each number sent is still one real element, with
its place in the block, so the page can always say which element it shows.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.tensor.slicing import Slicing, row_offsets

_MAX_BOUNDARIES = 300
_PIECE = 1 << 22

Score = Callable[[Sequence[HostArray]], HostArray]
"""Given a piece of each tensor, a score for each element. A block is shown by the first of its best."""


def heatmap(
    tensors: Sequence[Tensor], slicing: Slicing, *, finite: bool = True, difference: bool = False
) -> dict[str, Any] | None:
    """For each tensor, floats for tiles × rows × columns × points. Complex numbers are drawn by their magnitude.

    Thinning hides no NaN or Inf, no peak of a signal and, if the last tensor is a `difference`, no large part of that.
    """
    if any(tensor.dtype == object for tensor in tensors) or tensors[0].size < 2:
        return None
    parts = slicing.heat_parts()
    scores = _scores(len(tensors), slicing, finite, difference) if any(part.step > 1 for _, part in parts) else []
    if scores:
        offsets, panes = _picked(tensors, slicing, scores)
    else:
        offsets, panes = None, [_real(slicing.cut(tensor, parts)) for tensor in tensors]
    return {
        "panes": [{"values": values.tobytes(), "wide": values.dtype.itemsize == 8} for values in panes],
        "points": max(len(scores), 1),
        "offsets": None if offsets is None else offsets.tobytes(),
        "showsLargest": difference and bool(scores),
        "rgb": slicing.rgb,
        "image": slicing.is_image,
        "boundaries": [level if len(level) <= _MAX_BOUNDARIES else [] for level in row_offsets(tensors[0])],
        "parts": [{"axis": axis, "start": part.start, "step": part.step, "count": len(part)} for axis, part in parts],
    }


def magnitude(values: HostArray) -> HostArray:
    """A NaN counts as infinite."""
    return np.where(np.isnan(values), np.inf, np.abs(values))


def _scores(count: int, slicing: Slicing, finite: bool, difference: bool) -> list[Score]:
    """None are needed where the first element of each block will do."""
    if slicing.rows is None:
        return [score for which in range(count) for score in _extremes(which)]
    if difference:
        return [lambda pieces: magnitude(pieces[-1])]
    # A NaN outranks an infinity, which may be a mask that covers half of the picture.
    return [] if finite else [lambda pieces: np.isinf(pieces[0]) + 2 * np.isnan(pieces[0]).astype(np.float32)]


def _extremes(which: int) -> list[Score]:
    """The least and the greatest element of one tensor. A NaN counts as the greatest."""
    return [
        lambda pieces: np.where(np.isnan(pieces[which]), -np.inf, -pieces[which]),
        lambda pieces: np.where(np.isnan(pieces[which]), np.inf, pieces[which]),
    ]


def _real(values: HostArray) -> HostArray:
    values = np.abs(values) if values.dtype.kind == "c" else values
    return values.astype("<f8" if values.dtype.itemsize > (4 if values.dtype in FLOATS else 2) else "<f4", copy=False)


def _picked(tensors: Sequence[Tensor], slicing: Slicing, scores: list[Score]) -> tuple[HostArray, list[HostArray]]:
    """The row-major offset in its block of each element picked, and each tensor's values there.

    The tensors are read in bounded pieces.
    """
    (tile_axis, tiles), (row_axis, rows), (column_axis, columns) = slicing.heat_parts()
    all_rows, all_columns = range(slicing.size(row_axis)), range(slicing.size(column_axis))
    width = max(_PIECE // (columns.step * rows.step), 1) * columns.step
    height = max(_PIECE // (min(width, len(all_columns)) * rows.step), 1) * rows.step
    offsets = np.empty((len(tiles), len(rows), len(columns), len(scores)), "<u4")
    panes = [np.empty(offsets.shape, _real(np.empty(0, tensor.dtype)).dtype) for tensor in tensors]
    for tile, top, left in itertools.product(tiles, all_rows[::height], all_columns[::width]):
        down, across = all_rows[top : top + height], all_columns[left : left + width]
        parts = (tile_axis, range(tile, tile + 1)), (row_axis, down), (column_axis, across)
        pieces = [_real(slicing.cut(tensor, parts))[0] for tensor in tensors]
        best = np.sort(np.stack([_best(score(pieces), rows.step, columns.step) for score in scores], axis=-1))
        cell_rows, cell_columns = np.arange(best.shape[0])[:, None, None], np.arange(best.shape[1])[None, :, None]
        target = tile - tiles.start, top // rows.step + cell_rows[..., 0], left // columns.step + cell_columns[..., 0]
        offsets[target] = best
        chosen = cell_rows * rows.step + best // columns.step, cell_columns * columns.step + best % columns.step
        for pane, piece in zip(panes, pieces, strict=True):
            pane[target] = piece[chosen]
    return offsets, panes


def _best(scores: HostArray, height: int, width: int) -> HostArray:
    """For each block, the offset of its best score. A block at the border is padded, and padding never wins."""
    padding = [(0, -size % step) for size, step in zip(scores.shape, (height, width), strict=True)]
    padded = np.pad(scores, padding, constant_values=-np.inf)
    blocks = padded.reshape(padded.shape[0] // height, height, -1, width).swapaxes(1, 2)
    return np.asarray(blocks.reshape(*blocks.shape[:2], -1).argmax(axis=-1))
