"""Pooling. Paddle's windows differ from ONNX's at the far edge, and so do the counts by which it averages."""

import functools
from typing import Any, Literal

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import numbers, op
from opstep.runtime.dialects.paddle.kernels.images import channels_first, onnx_padding, outside_image
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import along, beside, check_fits, choose, dtype_of, namespace
from opstep.runtime.primitives.pooling import window_max, window_sum
from opstep.runtime.primitives.reductions import add_up, average
from opstep.runtime.primitives.sliding import Sizes, Window, slide
from opstep.runtime.values.device import Array, HostArray

How = Literal["max", "avg", "sum"]

_EMPTY_MAXIMUM = float(np.finfo(np.float32).min)
"""What Paddle gives as the maximum of a window that holds only padding."""


@functools.lru_cache(maxsize=256)
def _window(size: Sizes, kernel: Sizes, strides: Sizes, paddings: Sizes, algorithm: str, ceil_mode: bool) -> Window:
    """With `ceil_mode`, Paddle keeps even a last window that starts beyond the input, which ONNX leaves out."""
    window = slide(size, kernel, strides, ceil_mode=ceil_mode, **onnx_padding(paddings, algorithm))
    if not ceil_mode:
        return window
    axes = zip(size, kernel, window.strides, window.before, window.after, strict=True)
    after = tuple(last + (k - first - n - last) % stride for n, k, stride, first, last in axes)
    return slide(size, kernel, strides, pads=window.before + after)


@functools.lru_cache(maxsize=256)
def _counts(window: Window, exclusive: bool) -> tuple[HostArray, ...]:
    """For each axis, how many elements each window has along it. That is not positive for one beyond the input."""
    counts = []
    for n, k, stride, first, outputs in zip(
        window.size, window.kernel, window.strides, window.before, window.output, strict=True
    ):
        starts = np.arange(outputs) * stride - first
        if exclusive:
            counts.append(np.minimum(starts + k, n) - np.maximum(starts, 0))
        else:  # Paddle takes the padding after the input to be as long as that before it.
            counts.append(np.minimum(starts + k, n + first) - starts)
    return tuple(counts)


def _over_windows(x: Array, window: Window, how: How, exclusive: bool) -> Array:
    padded = map(sum, zip(window.before, window.size, window.after, strict=True))
    check_fits(x, (*x.shape[:2], *padded))
    if how == "sum":
        return window_sum(x, window)
    if how == "avg":
        counts = np.multiply.outer(*_counts(window, exclusive)).astype(dtype_of(x))
        return window_sum(x, window) / beside(x, counts)
    largest = window_max(x, window)
    if any((counts < 1).any() for counts in _counts(window, True)):
        return largest.clip(_EMPTY_MAXIMUM, None)
    return largest


def _over_axes(x: Array, axes: tuple[int, ...], how: How) -> Array:
    """The axes stay, with size 1."""
    if how == "max":
        return namespace(x).max(x, axis=axes, keepdims=True)
    return average(x, axes) if how == "avg" else add_up(x, axes)


def _over_bins(x: Array, axis: int, count: int, how: How) -> Array:
    """Pool one axis into `count` bins, which overlap where they do not divide it."""
    n, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    if not 0 < count <= max(n, 1 << 12):
        raise ValueError(f"an axis of size {n} cannot be pooled to {count}")
    if n % count == 0:
        pooled = _over_axes(x.reshape((*before, count, n // count, *after)), (axis + 1,), how)
        return pooled.reshape((*before, count, *after))
    bins = [x[along(axis, slice(i * n // count, -(-(i + 1) * n // count)))] for i in range(count)]
    return namespace(x).concat([_over_axes(part, (axis,), how) for part in bins], axis=axis)


def _pool(
    x: Array,
    given: Any,
    how: How,
    *,
    ksize: Sizes = (),
    strides: Sizes = (1, 1),
    paddings: Sizes = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
    global_pooling: bool = False,
    data_format: str = "NCHW",
) -> Array:
    sizes = tuple(numbers(given, ksize))
    if x.ndim != 4 or len(sizes) != 2:
        raise ValueError(f"needs rank 4 and a window of 2 sizes, got rank {x.ndim} and {list(sizes)}")

    def pooled(x: Array) -> Array:
        if global_pooling or (adaptive and sizes == (1, 1)):
            return _over_axes(x, (2, 3), how)
        if adaptive:
            return _over_bins(_over_bins(x, 2, sizes[0], how), 3, sizes[1], how)
        window = _window(tuple(x.shape[2:]), sizes, strides, paddings, padding_algorithm, ceil_mode)
        return _over_windows(x, window, how, exclusive)

    return channels_first(data_format, x, pooled)


def _held_sums(operands: Operands, result: HostArray) -> HostArray:
    geometry = dict(operands.op.attrs)
    if geometry.pop("pooling_type") == "max":
        return result.astype(np.float64)
    data = np.asarray(operands.array("data"), np.float64)
    return np.asarray(_pool(data, operands.array("amounts"), "sum", **geometry))


_POOL = Semantics(
    family="pool", roles={"amounts": ("kernel_size", "ksize")}, source_axis=outside_image, accumulates=_held_sums
)


@op("paddle.pool2d(X)", "pd_op.pool2d(x, kernel_size)", means=_POOL, host_inputs=("given",))
@forwards_to(_pool)
def pool2d(x: Array, given: Any = None, *, pooling_type: str, **geometry: Any) -> Array:
    return _pool(x, given, choose("pooling_type", pooling_type, ("max", "avg")), **geometry)
