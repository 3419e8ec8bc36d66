"""Choosing the scale and the zero point by which floats become integers."""

from typing import NamedTuple

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType, limits

_ROOM, _MASKED_ROOM = 1.2, 1.5
"""A range is so many times as wide as the numbers seen, for those that were not. A clipped score costs most."""
_SHRINKS = (1.0, 0.85, 0.7, 0.5, 0.35, 0.25)
_MASK_REACH = 9e3
"""The smallest mask in common use is -10,000, with a score added."""
_MASK_DEPTH = 12.0
"""A masked score is clipped to this far below the others, where its weight in a softmax is six millionths."""


class Grid(NamedTuple):
    scale: HostArray
    zero: HostArray
    """Both are scalars, or have the tensor's rank and run along one of its axes."""

    def codes(self, data: HostArray) -> HostArray:
        ends = limits(self.zero.dtype)
        with np.errstate(over="ignore"):
            steps = np.rint(data / self.scale.astype(np.float32)) + self.zero.astype(np.float32)
        codes: HostArray = np.clip(steps, float(ends.min), float(ends.max)).astype(self.zero.dtype)
        return codes

    def values(self, codes: HostArray) -> HostArray:
        values: HostArray = (codes.astype(np.float32) - self.zero.astype(np.float32)) * self.scale.astype(np.float32)
        return values

    def loss(self, data: HostArray) -> float:
        """The L2 norm of what a round trip changes."""
        return float(np.linalg.norm((self.values(self.codes(data)) - data).astype(np.float64)))


def weight_grid(weight: HostArray, dtype: DType, axis: int | None, reach: int | None = None) -> Grid:
    """Symmetric, because integer kernels want one zero point for all channels. `reach` is the largest step from it."""
    ends = limits(dtype)
    middle = (int(ends.min) + int(ends.max) + 1) // 2
    others = None if axis is None else tuple(each for each in range(weight.ndim) if each != axis)
    peaks = np.abs(weight).max(others, keepdims=axis is not None).astype(np.float32)
    scale = np.where(peaks > np.finfo(np.float32).tiny * 2**16, peaks, peaks.max() or 1) / (
        reach or int(ends.max) - middle
    )
    return Grid(np.asarray(scale, np.float32), np.full(scale.shape, middle, dtype))


def activation_grid(sample: HostArray, extremes: HostArray, old: Grid) -> tuple[Grid, float] | None:
    """A grid for these numbers, and the share of the old one's loss that it has. None if there is nothing to lose.

    `extremes` are the ends of the numbers from which the sample was drawn, without any mask.
    """
    masked = sample <= -_MASK_REACH
    plain = sample[np.isfinite(sample) & ~masked]
    if not plain.size or not (before := old.loss(plain)):
        return None
    low, high = min(float(extremes.min()), 0), max(float(extremes.max()), 0)
    if masked.any():
        grid = _spanning(low - _MASK_DEPTH, high * _MASKED_ROOM, old)
        return grid, grid.loss(plain) / before
    grids = [_spanning(low * shrink * _ROOM, high * shrink * _ROOM, old) for shrink in _SHRINKS]
    # A sample may miss the outliers, and clipping those must not look free.
    best = min(grids, key=lambda grid: np.hypot(grid.loss(plain), grid.loss(extremes)))
    return best, float(np.hypot(best.loss(plain), best.loss(extremes)) / np.hypot(before, old.loss(extremes)))


def extremes_of(data: HostArray) -> HostArray:
    plain = data[np.isfinite(data) & (data > -_MASK_REACH)]
    return np.array([plain.min(initial=0), plain.max(initial=0)], np.float32)


def _spanning(low: float, high: float, old: Grid) -> Grid:
    """A grid that was symmetric stays so, since some runtimes take no other."""
    dtype = old.zero.dtype
    least, most = int(limits(dtype).min), int(limits(dtype).max)
    if least < 0 and not old.zero.astype(np.int64).any():
        scale, zero = max(-low, high) / most or 1.0, 0
    else:
        scale = (high - low) / (most - least) or 1.0
        zero = round(least - low / scale)
    return Grid(np.array(scale, np.float32), np.array(zero, dtype))
