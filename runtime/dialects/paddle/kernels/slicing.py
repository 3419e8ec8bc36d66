"""Slices of tensors, and of tensor arrays."""

from collections.abc import Sequence
from typing import Any

from opstep.runtime.dialects.onnx.kernels import shape
from opstep.runtime.dialects.paddle.kernels.declare import numbers, op
from opstep.runtime.ops.declarations import (
    COPY,
)
from opstep.runtime.ops.failures import IndexOutOfRange
from opstep.runtime.primitives.arrays import normal_axis
from opstep.runtime.values.device import Array

Ints = Sequence[int]

_FAR = 1 << 62
"""A bound beyond any axis."""

_SLICE = COPY.but(
    slices=True,
    roles={"starts": ("StartsTensor", "StartsTensorList", "starts"), "ends": ("EndsTensor", "EndsTensorList", "ends")},
)
_ARRAY_ITEM = COPY.but(indexes=True, roles={"indices": "starts"})
_STRIDED = _SLICE.but(roles={"steps": ("StridesTensor", "StridesTensorList", "strides")})


def _true_ends(starts: Ints, ends: Ints, axes: Ints, decrease_axis: Ints) -> list[int]:
    """An index of -1 that was only known at run time is written as the range from -1 to 0."""
    bounds = zip(axes, starts, ends, strict=True)
    return [_FAR if (start, end) == (-1, 0) and axis in decrease_axis else end for axis, start, end in bounds]


@op("pd_op.slice(input, starts, ends)", means=_SLICE, raw=True, lod=None, host_inputs=("starts", "ends"))
def slice_(x: Array, starts: Any, ends: Any, *, axes: Ints, decrease_axis: Ints = (), infer_flags: Ints = ()) -> Array:
    begin = numbers(starts)
    end = _true_ends(begin, numbers(ends), axes, decrease_axis)
    if isinstance(x, list):
        return array_item(x, tuple(begin)) if decrease_axis else x[begin[0] : end[0]]
    y = shape.slice_(x, begin, end, axes)
    return shape.squeeze(y, decrease_axis) if decrease_axis else y


@op(
    "paddle.slice(Input, StartsTensor?, StartsTensorList*?, EndsTensor?, EndsTensorList*?)",
    means=_SLICE,
    raw=True,
    lod=None,
    host_inputs=("all_starts", "each_start", "all_ends", "each_end"),
)
def slice_by_slots(
    x: Array,
    all_starts: Any,
    each_start: Any,
    all_ends: Any,
    each_end: Any,
    *,
    axes: Ints,
    starts: Ints = (),
    ends: Ints = (),
    decrease_axis: Ints = (),
    infer_flags: Ints = (),
) -> Array:
    begin, end = numbers(all_starts, each_start, starts), numbers(all_ends, each_end, ends)
    return slice_(x, tuple(begin), tuple(end), axes=axes, decrease_axis=decrease_axis)


@op(
    "pd_op.strided_slice(x, starts, ends, strides)",
    means=_STRIDED,
    raw=True,
    lod=None,
    host_inputs=("starts", "ends", "strides"),
)
def strided_slice(x: Array, starts: Any, ends: Any, strides: Any, *, axes: Ints) -> Array:
    if isinstance(x, list):
        raise NotImplementedError("a strided slice of a tensor array is not implemented")
    begin, end, steps = numbers(starts), numbers(ends), numbers(strides)
    for place, (axis, start, step) in enumerate(zip(axes, begin, steps, strict=True)):
        if step < 0 and start < -x.shape[normal_axis(axis, x.ndim)]:
            end[place] = 0  # Going backwards from before the front, ONNX would take the first element.
    return shape.slice_(x, begin, end, axes, steps)


@op(
    "paddle.strided_slice(Input, StartsTensor?, StartsTensorList*?, EndsTensor?, EndsTensorList*?,"
    " StridesTensor?, StridesTensorList*?)",
    means=_STRIDED,
    raw=True,
    lod=None,
    host_inputs=("all_starts", "each_start", "all_ends", "each_end", "all_strides", "each_stride"),
)
def strided_slice_by_slots(
    x: Array,
    all_starts: Any,
    each_start: Any,
    all_ends: Any,
    each_end: Any,
    all_strides: Any,
    each_stride: Any,
    *,
    axes: Ints,
    starts: Ints = (),
    ends: Ints = (),
    strides: Ints = (),
    decrease_axis: Ints = (),
    infer_flags: Ints = (),
) -> Array:
    begin, steps = numbers(all_starts, each_start, starts), numbers(all_strides, each_stride, strides)
    end = _true_ends(begin, numbers(all_ends, each_end, ends), axes, decrease_axis)
    # Going backwards, Paddle 2 takes an end of -1 to lie before the first element, and not at the last.
    end = [-_FAR if last == -1 and step < 0 else last for last, step in zip(end, steps, strict=True)]
    y = strided_slice(x, tuple(begin), tuple(end), tuple(steps), axes=axes)
    return shape.squeeze(y, decrease_axis) if decrease_axis else y


@op("pd_op.slice_array_dense(input, starts)", means=_ARRAY_ITEM, raw=True, lod=None, host_inputs=("index",))
def array_item(array: list[Array], index: Any) -> Array:
    (place,) = numbers(index)
    if not -len(array) <= place < len(array):
        message = f"index {place} is out of range for an array of {len(array)} tensors"
        raise IndexOutOfRange(message, (), (), place, len(array))
    if array[place] is None:
        raise ValueError(f"nothing was written at index {place}")
    return array[place]
