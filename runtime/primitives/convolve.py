"""The convolution primitives, with NumPy's versions: matrix products over blocks of windows."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opstep.runtime.primitives.arrays import along, on_axis
from opstep.runtime.primitives.buffers import empty
from opstep.runtime.primitives.sliding import Sizes, Window, fold
from opstep.runtime.values.device import Array, HostArray

BLOCK = 250_000
"""How many elements of windows to copy at a time, so that the product finds them in the cache."""

COLUMNS_PER_MAP = 8
"""BLAS packs the weights again for every block, so more weights call for wider blocks."""


FEW_CHANNELS = 4
"""Up to so many in a group, copying the windows takes longer than multiplying them."""


@functools.singledispatch
def convolve(x: Array, w: Array, bias: Array | None, window: Window, group: int) -> Array:
    """[N, C, *window.size] with [M, C / group, *window.kernel] gives [N, M, *window.output]."""
    y = empty((len(x), len(w), *window.output), x.dtype)
    method = _method(w.shape, window, group)
    # Every array that a method takes has the group as its first axis.
    weights = w.reshape(group, -1, *w.shape[1:])
    for n in range(len(x)):
        method(x[n].reshape(group, -1, *window.size), weights, y[n].reshape(group, -1, *window.output), window)
    if bias is not None:
        y += on_axis(bias, 1, y.ndim)
    return y


@functools.lru_cache(maxsize=1024)
def _method(shape: Sizes, window: Window, group: int) -> Callable[[HostArray, HostArray, HostArray, Window], None]:
    if window.pointwise:
        return _in_place
    maps, width, depth = shape[0] // group, window.kernel[-1], math.prod(shape[1:-1])
    if len(window.size) == 2 and shape[1] <= FEW_CHANNELS and window.dilations[0] == 1:
        # Each output row is a product of its own, so it must be long. And a group's image is copied whole.
        length, overlap = window.output[1], window.kernel[0] > window.strides[0]
        if overlap and length >= max(maps, 16) and shape[1] * window.extent[0] * width * length <= 16 * BLOCK:
            return _by_rows
    # Shifts copy less of the input, but write each output several times and rearrange the weights.
    dense_rows = window.strides[-1] == 1 and window.extent[-1] <= 2 * window.output[-1]
    if dense_rows and 2 * width * maps < (width - 1) * depth and 4 * maps <= math.prod(window.output):
        return _by_shifts
    return _by_columns


def _multiply(weights: HostArray, columns: HostArray, out: HostArray) -> None:
    """BLAS passes over the weights once for every 8 columns, and then again for a rest of 4, of 2 and of 1."""
    count = out.shape[2]
    if count > 128 or (count % 8).bit_count() < 2 or weights.shape[1] < 128 or weights.shape[2] < 512:
        np.matmul(weights, columns, out=out)
        return
    rounded = np.zeros((*columns.shape[:2], count + -count % 8), columns.dtype)
    rounded[..., :count] = columns
    out[...] = (weights @ rounded)[..., :count]


def _in_place(x: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """The windows are single elements, so the input is a matrix of them already."""
    _multiply(w.reshape(w.shape[:3]), x.reshape(*x.shape[:2], -1), out.reshape(*out.shape[:2], -1))


def _by_columns(x: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """Copy each window into a column, and multiply."""
    weights, flat = w.reshape(*w.shape[:2], -1), out.reshape(*out.shape[:2], -1)
    (group, maps, depth), row = weights.shape, math.prod(window.output[1:])
    windows, strays = _wrapped_windows(x, window) or (_windows(window.pad(x), window, window.kernel, window.output), [])
    memory = None
    for groups, top, bottom in _blocks(group, window.output[0], row, depth, maps):
        source = windows[groups][along(x.ndim, slice(top, bottom))]
        memory = np.empty(source.size, x.dtype) if memory is None else memory  # No block is larger than the first.
        block = memory[: source.size].reshape(source.shape)
        block[...] = source
        for stray in strays:
            block[stray] = 0
        _multiply(weights[groups], block.reshape(len(block), depth, -1), flat[groups, :, top * row : bottom * row])


def _wrapped_windows(x: HostArray, window: Window) -> tuple[HostArray, list[tuple[Any, ...]]] | None:
    """Windows of an image whose rows keep their length, and where in them a neighbouring row stands for the padding.

    With no padding between the rows, a tap meets one run of memory. That is much quicker to copy than short rows.
    """
    width, left = window.size[-1], window.before[-1]
    if window.strides != (1, 1) or window.output[1] != width:
        return None
    shape = (*x.shape[:2], window.extent[0], width)
    memory = np.zeros(math.prod(shape) + window.extent[1] - width, x.dtype)
    image = memory[left : left + math.prod(shape)].reshape(shape)
    image[:, :, window.interior[1]] = x
    shifts = enumerate(tap * window.dilations[1] - left for tap in range(window.kernel[1]))
    strays = [(..., tap, slice(None), slice(-by) if by < 0 else slice(-by, None)) for tap, by in shifts if by]
    return _windows(memory[: image.size].reshape(shape), window, window.kernel, window.output, memory), strays


def _by_rows(x: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """Copy an image once for each column of the kernel, row by row. The windows of an output row are then a matrix."""
    (group, channels), (height, width), length = x.shape[:2], window.kernel, window.output[1]
    weights = w.swapaxes(2, 3).reshape(group, 1, w.shape[1], -1)
    shape = (window.extent[0], channels, width, length)
    rows = np.zeros((min(max(BLOCK // math.prod(shape), 1), group), *shape), x.dtype)
    steps = (rows.strides[0], rows.strides[1] * window.strides[0], *rows.strides[3:])
    matrices = np.ndarray((len(rows), window.output[0], height * channels * width, length), x.dtype, rows, 0, steps)
    copies, stride = [], window.strides[1]
    for tap in range(width):
        shift = tap * window.dilations[1] - window.before[1]
        first = max(-(shift // stride), 0)
        source = x[..., first * stride + shift :: stride][..., : max(length - first, 0)].swapaxes(1, 2)
        copies.append((source, rows[:, window.interior[1], :, tap, first : first + source.shape[-1]]))
    for start in range(0, group, len(rows)):
        groups, count = slice(start, start + len(rows)), min(len(rows), group - start)
        for source, target in copies:
            target[:count] = source[groups]
        np.matmul(weights[groups], matrices[:count], out=out[groups].swapaxes(1, 2))


def _by_shifts(x: HostArray, w: HostArray, out: HostArray, window: Window) -> None:
    """Give each column of the kernel a product of its own with whole rows, and add those up, shifted."""
    (group, maps), width, step = w.shape[:2], window.kernel[-1], window.dilations[-1]
    padded, weights = window.pad(x), np.moveaxis(w, -1, 1).reshape(group, width * maps, -1)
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


def _windows(
    padded: HostArray, window: Window, kernel: Sizes, output: Sizes, memory: HostArray | None = None
) -> HostArray:
    """A view of shape [group, C, *kernel, *output]. It may run on into the `memory` that `padded` is the start of."""
    padded = np.ascontiguousarray(padded)
    steps = padded.strides[2:]
    within = [step * dilation for step, dilation in zip(steps, window.dilations, strict=True)]
    between = [step * stride for step, stride in zip(steps, window.strides, strict=True)]
    shape, strides = (*padded.shape[:2], *kernel, *output), (*padded.strides[:2], *within, *between)
    return np.ndarray(shape, padded.dtype, padded if memory is None else memory, 0, strides)
