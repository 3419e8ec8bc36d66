"""Pooling over sliding windows and over whole images."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opstep.runtime.device import Array, HostArray
from opstep.runtime.kernels.arrays import namespace
from opstep.runtime.kernels.sliding import Sizes, Window, slide
from opstep.runtime.registry import kernel


def lowest(x: Array) -> float:
    xp = namespace(x)
    return xp.iinfo(x.dtype).min if xp.isdtype(x.dtype, "integral") else -math.inf


def _combine(padded: Array, window: Window, pair: Callable[[Array, Array], Array]) -> Array:
    """Reduce each window one axis at a time, which takes the sum of the kernel's sizes in passes, not the product."""
    y = padded
    for axis, count in enumerate(window.kernel):
        step, stride, size = window.dilations[axis], window.strides[axis], window.output[axis]
        lead = (slice(None),) * (axis + 2)
        parts = [y[(*lead, slice(i * step, i * step + size * stride, stride))] for i in range(count)]
        y = functools.reduce(pair, parts)
    return y


@functools.singledispatch
def window_max(x: Array, window: Window) -> Array:
    return _combine(window.pad(x, lowest(x)), window, namespace(x).maximum)


@functools.singledispatch
def window_sum(x: Array, window: Window) -> Array:
    return _combine(window.pad(x), window, namespace(x).add)


def _window(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Window:
    return slide(tuple(x.shape[2:]), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)


@kernel("MaxPool")
def max_pool(x: Array, *, storage_order: int = 0, **geometry: Any) -> Array:
    return window_max(x, _window(x, **geometry))


@kernel("AveragePool")
def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    window = _window(x, **geometry)
    total, counts = window_sum(x, window), _counts(window, bool(count_include_pad))
    if isinstance(counts, int):
        return total / counts
    return total / namespace(x).asarray(counts, dtype=x.dtype, device=x.device)


@functools.lru_cache(maxsize=256)
def _counts(window: Window, with_padding: bool) -> HostArray | int:
    """How many elements each window averages. What ceil mode adds past the padding never counts."""
    counts = np.ones((), np.float32)
    for axis, size in enumerate(window.size):
        starts = np.arange(window.output[axis]) * window.strides[axis] - window.before[axis]
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        inside = places < size + window.after[axis] if with_padding else (places >= 0) & (places < size)
        counts = np.multiply.outer(counts, inside.sum(axis=1, dtype=np.float32))
    full = math.prod(window.kernel)
    return full if (counts == full).all() else counts


def _image_axes(x: Array) -> Sizes:
    if x.ndim < 3:
        raise ValueError("the input must have a rank of at least 3")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return namespace(x).sum(x, axis=_image_axes(x), keepdims=True) / math.prod(x.shape[2:])
