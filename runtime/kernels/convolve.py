"""The convolution primitives, with NumPy's versions: matrix products over blocks of windows."""

import functools
import math

import numpy as np

from opstep.runtime.device import Array, HostArray
from opstep.runtime.kernels.sliding import Window, fold


@functools.singledispatch
def convolve(x: Array, w: Array, bias: Array | None, window: Window, group: int) -> Array:
    """[N, C, *window.size] with [M, C / group, *window.kernel] gives [N, M, *window.output]."""
    batch, maps = x.shape[0], w.shape[0]
    columns = _windows(window.pad(x), window).reshape(batch, group, -1, math.prod(window.output))
    y = np.matmul(w.reshape(group, maps // group, -1), columns).reshape(batch, maps, -1)
    if bias is not None:
        y += bias[:, None]
    return y.reshape(batch, maps, *window.output)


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
