"""Going from one notable element of a tensor to the next."""

from typing import Literal

import numpy as np

from opstep.runtime.values.device import HostArray, flat_pieces
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.tensor.picture import magnitude

Wanted = Literal["nan", "inf", "greatest", "least", "difference"]
"""The greatest and the least are among the finite elements. For a difference, it is the greatest magnitude."""

_PIECE = 1 << 20


def find(tensor: Tensor, wanted: Wanted, after: tuple[int, ...] | None = None) -> tuple[int, ...] | None:
    """The index of the first such element, or of the one that follows `after`. Equal ones go in row-major order."""
    array = tensor.numpy()
    if not array.size or array.dtype.kind == "O":
        return None
    if after is not None:
        after_offset = int(np.ravel_multi_index(after, array.shape)) if after else 0
        after_rank = _ranked(np.asarray(array[after]).reshape(1), wanted)[0][0]
    best: tuple[object, int] | None = None
    start = 0
    for piece in flat_pieces(array, _PIECE):
        ranks, eligible = _ranked(piece, wanted)
        if after is not None:
            later = np.arange(start, start + len(piece)) > after_offset
            eligible = eligible & ((ranks < after_rank) | ((ranks == after_rank) & later))
        places = np.flatnonzero(eligible)
        if len(places):
            place = places[ranks[places].argmax()]
            if best is None or ranks[place] > best[0]:
                best = ranks[place], start + int(place)
        start += len(piece)
    return None if best is None else tuple(map(int, np.unravel_index(best[1], array.shape)))


def _ranked(values: HostArray, wanted: Wanted) -> tuple[HostArray, HostArray]:
    """A rank for each element, where the highest comes first, and whether the element is of the kind wanted."""
    exact = values.dtype.kind in "iu" and wanted in ("greatest", "least")  # A float cannot tell large integers apart.
    if exact:
        return values if wanted == "greatest" else ~values, np.ones(len(values), bool)
    if values.dtype.kind == "c":
        values = np.abs(values)
    elif values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float64)
    match wanted:
        case "nan":
            return np.zeros(len(values), np.int8), np.isnan(values)
        case "inf":
            return np.zeros(len(values), np.int8), np.isinf(values)
        case "difference":
            return magnitude(values), values != 0
    return values if wanted == "greatest" else -values, np.isfinite(values)
