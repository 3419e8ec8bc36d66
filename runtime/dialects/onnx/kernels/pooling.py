"""Pooling over sliding windows and over whole images."""

import functools
import math
from typing import Any

import numpy as np

from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import InputAxis, Semantics, image_axes, plain_values, same_axis, sums_of
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import arange, astype, beside, full, namespace, size, to_host
from opstep.runtime.primitives.pooling import window_max, window_sum
from opstep.runtime.primitives.reductions import add_up, average
from opstep.runtime.primitives.sliding import Sizes, Window, per_axis, slide
from opstep.runtime.values.device import Array, HostArray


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


def _pooled_source(operands: Operands, axis: int) -> InputAxis | None:
    return same_axis(operands, axis) if axis < 2 else None


def _window_sums(operands: Operands, result: HostArray) -> HostArray:
    geometry = {name: value for name, value in operands.op.attrs.items() if name != "count_include_pad"}
    data = np.asarray(operands.array("data"), np.float64)
    return np.asarray(window_sum(data, _window(data, **geometry)))


def _before_root(operands: Operands, result: HostArray) -> HostArray:
    return np.asarray(result.astype(np.float64) ** operands.attribute("p"))


_POOL = Semantics(family="pool", source_axis=_pooled_source)
_GLOBAL_POOL = _POOL.but(axes=image_axes)


@kernel("MaxPool", _POOL.but(copies=True))
@forwards_to(_window)
def max_pool(x: Array, *, storage_order: int = 0, n_outputs: int = 1, **geometry: Any) -> tuple[Array, ...]:
    window = _window(x, **geometry)
    y = window_max(x, window)
    return (y,) if n_outputs == 1 else (y, _winners(x, y, window, bool(storage_order)))


def _winners(x: Array, y: Array, window: Window, column_major: bool) -> Array:
    """The flat index in `x` of the first element of each window that equals `y`."""
    xp, area = namespace(x), math.prod(window.size)
    places = arange(x, area).reshape(window.size[::-1] if column_major else window.size)
    if column_major:
        places = xp.permute_dims(places, tuple(reversed(range(places.ndim))))
    values, places = window.pad(x), window.pad(places, -1)
    indices = full(x, y.shape, -1, np.int64)
    for tap in reversed(window.taps):
        wins = (values[tap] == y) | xp.isnan(values[tap])
        indices = xp.where(wins & (places[tap] >= 0), places[tap], indices)
    return indices + area * arange(x, x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(window.size))


@kernel("MaxUnpool", _POOL.but(roles={"indices": 1, "sizes": 2}), since=9, host_inputs=("output_shape",))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: HostArray | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    xp, rank = namespace(x), len(kernel_shape)
    if x.ndim != rank + 2 or indices.shape != x.shape:
        raise ValueError(f"the input and the indices must have one shape, of rank {rank + 2}")
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    sizes = [(x.shape[i + 2] - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[i + rank] for i in range(rank)]
    shape = (*x.shape[:2], *sizes) if output_shape is None else tuple(output_shape.tolist())
    y = full(x, (math.prod(shape),), 0)
    if size(x):
        for index in to_host(xp.stack([xp.min(indices), xp.max(indices)])).tolist():
            if not 0 <= index < size(y):
                raise ValueError(f"index {index} is out of range for an output of shape {list(shape)}")
        y[astype(indices, np.int64).reshape(-1)] = x.reshape(-1)
    return y.reshape(shape)


@kernel("LpPool", _POOL.but(accumulates=_before_root), since=2)
@forwards_to(_window)
def lp_pool(x: Array, *, p: int = 2, **geometry: Any) -> Array:
    return window_sum(namespace(x).abs(x) ** p, _window(x, **geometry)) ** (1 / p)


@kernel("AveragePool", _POOL.but(accumulates=_window_sums))
@forwards_to(_window)
def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    window = _window(x, **geometry)
    total, counts = window_sum(x, window), _counts(window, bool(count_include_pad))
    if isinstance(counts, int):
        return total / counts
    return total / beside(x, counts)


@functools.lru_cache(maxsize=256)
def _counts(window: Window, with_padding: bool) -> HostArray | int:
    """How many elements each window averages."""
    # The standard's text does not say whether what ceil mode adds past the padding counts as padding. Torch, which
    # it cites, does not count it. Torch has no dilated windows, and for those the standard's test case counts it.
    taps = math.prod(window.kernel)
    if with_padding and max(window.dilations) > 1:
        return taps
    counts = np.ones((), np.float32)
    for axis, n in enumerate(window.size):
        starts = np.arange(window.output[axis]) * window.strides[axis] - window.before[axis]
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        inside = places < n + window.after[axis] if with_padding else (places >= 0) & (places < n)
        counts = np.multiply.outer(counts, inside.sum(axis=1, dtype=np.float32))
    return taps if (counts == taps).all() else counts


def _image_axes(x: Array) -> Sizes:
    if x.ndim < 3:
        raise ValueError("the input must have a rank of at least 3")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool", _GLOBAL_POOL.but(accumulates=sums_of(plain_values, image_axes)))
def global_average_pool(x: Array) -> Array:
    return average(x, _image_axes(x))


@kernel("GlobalMaxPool", _GLOBAL_POOL.but(copies=True))
def global_max_pool(x: Array) -> Array:
    return namespace(x).max(x, axis=_image_axes(x), keepdims=True)


@kernel("GlobalLpPool", _GLOBAL_POOL.but(accumulates=_before_root), since=2)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return add_up(namespace(x).abs(x) ** p, _image_axes(x)) ** (1 / p)
