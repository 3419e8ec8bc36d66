"""The convolution primitives, with NumPy's versions: matrix products over blocks of windows."""

import functools
import itertools
import math

import numpy as np

from opstep.runtime.device import Array, HostArray
from opstep.runtime.kernels.arrays import on_axis
from opstep.runtime.kernels.sliding import Window, fold

BLOCK = 80_000
"""How many elements of windows to copy at a time, so that the product finds them in the cache."""

LEAST_COLUMNS = 1024
"""BLAS packs the weights again for every block, which pays only when the block is wide."""


@functools.singledispatch
def convolve(x: Array, w: Array, bias: Array | None, window: Window, group: int) -> Array:
    """[N, C, *window.size] with [M, C / group, *window.kernel] gives [N, M, *window.output]."""
    batch, maps = x.shape[0], w.shape[0]
    weights = w.reshape(group, maps // group, -1)
    y = np.empty((batch, maps, *window.output), x.dtype)
    for image, result in zip(_windows(window.pad(x), window), y.reshape(batch, group, maps // group, -1), strict=True):
        _multiply(weights, image.reshape(group, -1, *image.shape[1:]), window, result)
    if bias is not None:
        y += on_axis(bias, 1, y.ndim)
    return y


def _multiply(weights: HostArray, windows: HostArray, window: Window, out: HostArray) -> None:
    """[group, M, K] times the matrices in a view [group, C, *kernel, *output], which is copied a block at a time."""
    (group, _, depth), rows = weights.shape, window.output[0]
    row = out.shape[2] // rows
    if window.output == window.extent:  # A pointwise convolution, whose matrices need no copy.
        np.matmul(weights, windows.reshape(group, depth, -1), out=out)
        return
    height = math.ceil(rows / math.ceil(rows * row / max(BLOCK // depth, LEAST_COLUMNS)))
    groups = max(BLOCK // (depth * height * row), 1)
    kernel_axes = (slice(None),) * (1 + len(window.kernel))
    for first, top in itertools.product(range(0, group, groups), range(0, rows, height)):
        some = slice(first, first + groups)
        block = windows[(some, *kernel_axes, slice(top, top + height))].copy()
        np.matmul(
            weights[some], block.reshape(len(block), depth, -1), out=out[some, :, top * row : (top + height) * row]
        )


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


def _windows(padded: HostArray, window: Window) -> HostArray:
    """A view of shape [N, C, *kernel, *output]."""
    steps = padded.strides[2:]
    within = [step * dilation for step, dilation in zip(steps, window.dilations, strict=True)]
    between = [step * stride for step, stride in zip(steps, window.strides, strict=True)]
    shape = (*padded.shape[:2], *window.kernel, *window.output)
    return np.lib.stride_tricks.as_strided(padded, shape, (*padded.strides[:2], *within, *between), writeable=False)
