"""The maximum and the sum of each sliding window."""

import math
from collections.abc import Callable
from functools import singledispatch

from opstep.runtime.primitives.arrays import is_host, library, namespace, readable
from opstep.runtime.primitives.buffers import blank
from opstep.runtime.primitives.sliding import Window
from opstep.runtime.values.device import Array

BLOCK = 1 << 17
"""On the CPU, how many elements to pool at a time, so that the partial results stay in the cache."""


@singledispatch
def window_max(x: Array, window: Window) -> Array:
    return _combine(x, window, _lowest(x), library(x).maximum)


@singledispatch
def window_sum(x: Array, window: Window) -> Array:
    return _combine(x, window, 0, library(x).add)


def _lowest(x: Array) -> float:
    xp = namespace(x)
    return xp.iinfo(x.dtype).min if xp.isdtype(x.dtype, "integral") else -math.inf


def _combine(x: Array, window: Window, fill: float, pair: Callable[[Array, Array], Array]) -> Array:
    """Reduce each window one axis at a time, which takes the sum of the kernel's sizes in passes, not the product."""
    step = max(BLOCK // max(math.prod(window.extent), 1), 1)
    if x.shape[0] * x.shape[1] > step and is_host(readable(x)):
        images = x.reshape(x.shape[0] * x.shape[1], 1, *window.size)
        y = blank(x, (len(images), 1, *window.output))
        for start in range(0, len(images), step):
            y[start : start + step] = _combine(images[start : start + step], window, fill, pair)
        return y.reshape(*x.shape[:2], *window.output)
    y = window.pad(x, fill)
    for axis, count in enumerate(window.kernel):
        step, stride, n = window.dilations[axis], window.strides[axis], window.output[axis]
        lead = (slice(None),) * (axis + 2)
        parts = [y[(*lead, slice(i * step, i * step + n * stride, stride))] for i in range(count)]
        if stride > 1 and axis == len(window.kernel) - 1 and is_host(y):
            parts = [part.copy() for part in parts]  # NumPy copies strided rows faster than it compares them.
        y = _in_pairs(pair, parts)
    return y


def _in_pairs(pair: Callable[[Array, Array], Array], parts: list[Array]) -> Array:
    """Combine the halves, since a long running sum would lose digits."""
    half = (len(parts) + 1) // 2
    return parts[0] if len(parts) == 1 else pair(_in_pairs(pair, parts[:half]), _in_pairs(pair, parts[half:]))
