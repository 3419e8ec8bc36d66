"""The convolution primitives, with NumPy's versions: matrix products over blocks of windows."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from opstep.runtime.device import Array, HostArray
from opstep.runtime.kernels.arrays import along, on_axis
from opstep.runtime.kernels.buffers import empty
from opstep.runtime.kernels.sliding import Sizes, Window, fold

BLOCK = 250_000
"""How many elements of windows to copy at a time, so that the product finds them in the cache."""

COLUMNS_PER_MAP = 16
"""BLAS packs the weights again for every block, so more weights call for wider blocks."""


@functools.singledispatch
def convolve(x: Array, w: Array, bias: Array | None, window: Window, group: int) -> Array:
    """[N, C, *window.size] with [M, C / group, *window.kernel] gives [N, M, *window.output]."""
    y = empty((x.shape[0], w.shape[0], *window.output), x.dtype)
    method = _by_shifts if _suits_shifts(w, window, group) else _by_columns
    for image, out in zip(window.pad(x), y, strict=True):
        inputs, weights, outputs = (v.reshape(group, -1, *v.shape[1:]) for v in (image, w, out))
        method(inputs, weights, outputs, window)
    if bias is not None:
        y += on_axis(bias, 1, y.ndim)
    return y


def _by_columns(padded: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """Copy each window into a column, and multiply. Every array has the group as its first axis."""
    weights, flat = w.reshape(*w.shape[:2], -1), out.reshape(*out.shape[:2], -1)
    group, _, depth = weights.shape
    if window.output == window.extent:  # The windows are single elements, and in place already.
        np.matmul(weights, padded.reshape(group, depth, -1), out=flat)
        return
    windows, row = _windows(padded, window, window.kernel, window.output), math.prod(window.output[1:])
    for groups, top, bottom in _blocks(group, window.output[0], row, depth, w.shape[1]):
        block = windows[groups][along(padded.ndim, slice(top, bottom))].copy()
        np.matmul(weights[groups], block.reshape(len(block), depth, -1), out=flat[groups, :, top * row : bottom * row])


def _by_shifts(padded: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """Give each column of the kernel a product of its own with whole rows, and add those up, shifted."""
    (group, maps), width, step = w.shape[:2], window.kernel[-1], window.dilations[-1]
    weights = np.moveaxis(w, -1, 1).reshape(group, width * maps, -1)
    depth, shape = weights.shape[2], (*window.output[:-1], window.extent[-1])
    windows, overhang = _windows(padded, window, (*window.kernel[:-1], 1), shape), (width - 1) * step
    for groups, top, bottom in _blocks(group, window.output[0], math.prod(shape[1:]), depth + width * maps, maps):
        block = windows[groups][along(padded.ndim, slice(top, bottom + (overhang if len(shape) == 1 else 0)))]
        columns = np.ascontiguousarray(block).reshape(len(block), depth, -1)
        terms = np.empty((width, maps, len(block), *block.shape[padded.ndim :]), out.dtype)
        np.matmul(weights[groups], columns, out=terms.reshape(width * maps, len(block), -1).swapaxes(0, 1))
        # Sums that run over the end of a row are never read.
        flat = terms.reshape(width, -1)
        total = flat[0, :-overhang]
        for tap in range(1, width):
            total += flat[tap, tap * step : tap * step + len(total)]
        target = out[groups, :, top:bottom]
        target[...] = terms[0, ..., : target.shape[-1]].swapaxes(0, 1)


def _suits_shifts(w: HostArray, window: Window, group: int) -> bool:
    """Shifts copy less of the input, but write each output several times and rearrange the weights."""
    maps, width, depth = len(w) // group, window.kernel[-1], math.prod(w.shape[1:-1])
    dense_rows = window.strides[-1] == 1 and window.extent[-1] <= 2 * window.output[-1]
    return dense_rows and 2 * width * maps < (width - 1) * depth and 4 * maps <= math.prod(window.output)


def _blocks(group: int, rows: int, row: int, depth: int, maps: int) -> Iterator[tuple[slice, int, int]]:
    """Ranges of groups and of output rows, for a product that takes `depth` elements for each output position."""
    height = math.ceil(rows / math.ceil(rows * row / max(BLOCK // depth, COLUMNS_PER_MAP * maps)))
    groups = max(BLOCK // (depth * height * row), 1)
    for first, top in itertools.product(range(0, group, groups), range(0, rows, height)):
        yield slice(first, first + groups), top, min(top + height, rows)


@functools.singledispatch
def convolve_transposed(x: Array, w: Array, window: Window, group: int) -> Array:
    """[N, C, *window.output] with [C, M / group, *window.kernel] gives a new [N, M, *window.size]."""
    return fold(spread(x, w, window, group), window)


def spread(x: Array, w: Array, window: Window, group: int) -> Array:
    """What each input element adds through each tap of a transposed convolution, as `fold` takes it."""
    batch, channels = x.shape[:2]
    weights = w.reshape(group, channels // group, -1).mT
    columns = weights @ x.reshape(batch, group, channels // group, -1)
    return columns.reshape(batch, w.shape[1] * group, -1, *window.output)


def _windows(padded: HostArray, window: Window, kernel: Sizes, output: Sizes) -> HostArray:
    """A view of shape [group, C, *kernel, *output]."""
    steps = padded.strides[2:]
    within = [step * dilation for step, dilation in zip(steps, window.dilations, strict=True)]
    between = [step * stride for step, stride in zip(steps, window.strides, strict=True)]
    shape = (*padded.shape[:2], *kernel, *output)
    return np.lib.stride_tricks.as_strided(padded, shape, (*padded.strides[:2], *within, *between), writeable=False)
