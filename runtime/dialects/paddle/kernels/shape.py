"""Ops that read shapes, or move elements without looking at them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import indexing, shape
from opstep.runtime.dialects.onnx.kernels.shape import expand as expanded
from opstep.runtime.dialects.onnx.kernels.shape import reshape as reshaped
from opstep.runtime.dialects.paddle.kernels.declare import number, numbers, op
from opstep.runtime.dialects.paddle.kernels.elementwise import same_dtype
from opstep.runtime.ops.declarations import (
    COPY,
    GATHER,
    RESHAPE,
    TRANSPOSE,
    InputAxis,
    Semantics,
    axis_of,
    gathered_source,
    one_axis,
    same_axis,
)
from opstep.runtime.ops.failures import IndexOutOfRange, Size, SizeMismatch
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import (
    any_true,
    astype,
    counts,
    first_true,
    full,
    namespace,
    normal_axes,
    normal_axis,
    to_host,
)
from opstep.runtime.primitives.indexing import cut
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import lod_of

Ints = Sequence[int]

_SHAPE = Semantics(family="shape", measures="sizes")
_SPLIT = COPY.but(roles={"axis": ("AxisTensor", "axis"), "amounts": ("SectionsTensorList", "sections")})
SLICE = COPY.but(
    slices=True,
    roles={"starts": ("StartsTensor", "StartsTensorList", "starts"), "ends": ("EndsTensor", "EndsTensorList", "ends")},
)


@op("paddle.shape(Input)", "pd_op.shape(input)", means=_SHAPE, raw=True, lod=None)
def shape_of(x: Array) -> HostArray:
    return np.array(x.shape, np.int32)


@op("pd_op.shape64(input)", means=_SHAPE, raw=True, lod=None)
def shape64(x: Array) -> HostArray:
    return np.array(x.shape, np.int64)


@op(
    "paddle.reshape2|reshape(X, ShapeTensor*?, Shape?)",
    "pd_op.reshape(x, shape)",
    means=RESHAPE.but(roles={"sizes": ("ShapeTensor", "Shape", "shape")}),
    raw=True,
    host_inputs=("first", "second"),
)
def reshape(x: Array, first: Any = None, second: Any = None, *, shape: Ints = ()) -> Array:
    return reshaped(x, numbers(first, second, shape))


@op("paddle.flatten_contiguous_range(X)", "pd_op.flatten(x)", means=RESHAPE, raw=True)
def flatten(x: Array, *, start_axis: int = 1, stop_axis: int = 1) -> Array:
    first, last = (normal_axis(axis, max(x.ndim, 1)) for axis in (start_axis, stop_axis))
    if last < first:
        raise ValueError(f"stop_axis {stop_axis} comes before start_axis {start_axis}")
    return x.reshape((*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@op(
    "paddle.squeeze2|squeeze(X)",
    "pd_op.squeeze(x, axis)",
    means=RESHAPE.but(roles={"axes": ("axis", "axes")}),
    raw=True,
    host_inputs=("given",),
)
def squeeze(x: Array, given: Any = None, *, axes: Ints = ()) -> Array:
    # Paddle passes over an axis whose size is not 1.
    chosen = {normal_axis(axis, max(x.ndim, 1)) for axis in numbers(given, axes)} or range(x.ndim)
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen])


@op(
    "paddle.unsqueeze2|unsqueeze(X, AxesTensorList*?, AxesTensor?)",
    "pd_op.unsqueeze(x, axis)",
    means=RESHAPE.but(roles={"axes": ("AxesTensorList", "AxesTensor", "axis", "axes")}),
    raw=True,
    host_inputs=("first", "second"),
)
def unsqueeze(x: Array, first: Any = None, second: Any = None, *, axes: Ints = ()) -> Array:
    # Each axis counts in the shape as it is by then.
    sizes = list(x.shape)
    for axis in numbers(axes or None, first, second):
        sizes.insert(normal_axis(axis, len(sizes) + 1), 1)
    return x.reshape(sizes)


@op("paddle.transpose2|transpose(X)", means=TRANSPOSE.but(roles={"axes": "axis"}), raw=True, lod=None)
def transpose(x: Array, *, axis: Ints) -> Array:
    return shape.transpose(x, perm=normal_axes(axis, x.ndim))


@op("pd_op.transpose(x)", means=TRANSPOSE.but(roles={"axes": "perm"}), raw=True, lod=None)
def permute(x: Array, *, perm: Ints) -> Array:
    return transpose(x, axis=perm)


def _joined_lod(attrs: Mapping[str, Any], parts: Any, given: Any = None) -> Lod:
    """Side by side, the rows keep their sequences. End to end, the sequences follow one another."""
    lods = [lod_of(part) for part in parts]
    if not lods[0] or number(None if given is None else given.numpy(), attrs.get("axis", 0)) % len(parts[0].shape):
        return lods[0]
    if len(set(map(len, lods))) > 1:
        raise ValueError("the parts must all have sequence offsets, of as many levels")
    lengths = ((b - a for level in levels for a, b in itertools.pairwise(level)) for levels in zip(*lods, strict=True))
    return tuple(tuple(itertools.accumulate(level, initial=0)) for level in lengths)


@op(
    "paddle.concat(X*, AxisTensor?)",
    "pd_op.concat(x, axis)",
    means=COPY.but(roles={"axis": ("AxisTensor", "axis")}),
    raw=True,
    lod=_joined_lod,
    host_inputs=("given",),
)
def concat(parts: list[Array], given: Any = None, *, axis: int = 0) -> Array:
    for part in parts:
        same_dtype(parts[0], part)
    # Before Paddle 2.5 a scalar had the shape [1], and programs of that time join them.
    return shape.concat(*(part if part.ndim else part.reshape(1) for part in parts), axis=int(number(given, axis)))


@op("paddle.stack(X*) -> Y", "pd_op.stack(x)", means=COPY, raw=True)
def stack(parts: list[Array], *, axis: int = 0) -> Array:
    return concat([shape.unsqueeze(part, [axis]) for part in parts], axis=axis)


@op("pd_op.split(x, sections, axis)", means=_SPLIT, raw=True, host_inputs=("sections", "axis"))
def split_by_sections(x: Array, sections: Any, axis: Any) -> list[Array]:
    along, sizes = normal_axis(int(number(np.asarray(axis), None)), x.ndim), numbers(sections)
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[along] - sum(sizes) - 1
    return cut(x, counts(sizes, "sections"), along)


@op("pd_op.split_with_num(x, axis)", means=_SPLIT, raw=True, host_inputs=("axis",))
def split_evenly(x: Array, axis: Any, *, num: int) -> list[Array]:
    along = normal_axis(int(number(np.asarray(axis), None)), x.ndim)
    if not 0 < num <= max(x.shape[along], 1 << 16):
        message = f"axis {along}, of size {x.shape[along]}, does not split into {num} parts"
        raise SizeMismatch(message, [Size(x.shape, along)])
    return list(shape.split_by_sizes(x, axis=along, n_outputs=num))


@op("paddle.split(X, AxisTensor?, SectionsTensorList*?)", means=_SPLIT, raw=True, host_inputs=("given_axis", "given"))
def split(x: Array, given_axis: Any, given: Any, *, axis: int = 0, num: int = 0, sections: Ints = ()) -> Any:
    along = number(given_axis, axis)
    return tuple(split_evenly(x, along, num=num) if num else split_by_sections(x, given or tuple(sections), along))


@op("pd_op.slice(input, starts, ends)", means=SLICE, raw=True, lod=None, host_inputs=("starts", "ends"))
def slice_(x: Array, starts: Any, ends: Any, *, axes: Ints, decrease_axis: Ints = (), infer_flags: Ints = ()) -> Array:
    if isinstance(x, list):
        raise NotImplementedError("slicing a tensor array is not implemented")
    begin, end = numbers(starts), numbers(ends)
    # An index of -1 that was only known at run time is written as the range from -1 to 0.
    end = [
        x.shape[axis] if (a, b) == (-1, 0) and axis in decrease_axis else b
        for axis, a, b in zip(axes, begin, end, strict=True)
    ]
    y = shape.slice_(x, begin, end, axes)
    return shape.squeeze(y, decrease_axis) if decrease_axis else y


@op(
    "paddle.slice(Input, StartsTensor?, StartsTensorList*?, EndsTensor?, EndsTensorList*?)",
    means=SLICE,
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
    "paddle.expand_v2(X, Shape?, expand_shapes_tensor*?)",
    "pd_op.expand(x, shape)",
    means=COPY.but(family="shape", roles={"sizes": ("Shape", "expand_shapes_tensor", "shape")}),
    raw=True,
    host_inputs=("first", "second"),
)
def expand(x: Array, first: Any = None, second: Any = None, *, shape: Ints = ()) -> Array:
    return expanded(x, [1 if n == -1 else n for n in numbers(first, second, shape)])


@op(
    "paddle.tile(X, RepeatTimes?, repeat_times_tensor*?)",
    "pd_op.tile(x, repeat_times)",
    means=COPY.but(roles={"amounts": ("RepeatTimes", "repeat_times_tensor", "repeat_times")}),
    raw=True,
    host_inputs=("first", "second"),
)
def tile(x: Array, first: Any = None, second: Any = None, *, repeat_times: Ints = ()) -> Array:
    times = numbers(first, second, repeat_times)
    x = x.reshape((*[1] * (len(times) - x.ndim), *x.shape))
    return shape.tile(x, [1] * (x.ndim - len(times)) + times)


def _gathered_source(operands: Operands, axis: int) -> InputAxis | None:
    """A column of indices counts as a vector."""
    if len(operands.shape("indices") or ()) < 2:
        return gathered_source(operands, axis)
    return axis_of(operands, "indices", 0) if one_axis(operands) == (axis,) else same_axis(operands, axis)


@op(
    "paddle.gather(X, Index, Axis?)",
    "pd_op.gather(x, index, axis)",
    means=GATHER.but(roles={"indices": ("Index", "index"), "axis": ("Axis", "axis")}, source_axis=_gathered_source),
    raw=True,
    lod=None,
    host_inputs=("given",),
)
def gather(x: Array, index: Array, given: Any = None, *, axis: int = 0, overwrite: bool = True) -> Array:
    rows = index.reshape(-1) if index.ndim == 2 and index.shape[1] == 1 else index
    return indexing.gather(x, rows, axis=int(number(given, axis)))


def _looked_up_source(operands: Operands, axis: int) -> InputAxis | None:
    """The first lookup_table drops the last axis of its ids, which has size 1."""
    if axis == len(operands.shape("indices") or ()) - 1:
        return axis_of(operands, "data", 1)
    return axis_of(operands, "indices", axis)


_LOOKUP = GATHER.but(roles={"data": ("W", "weight"), "indices": ("Ids", "x")}, defaults={"axis": 0})


@op("paddle.lookup_table_v2(Ids, W)", "pd_op.embedding(x, weight)", means=_LOOKUP, raw=True)
def embedding(ids: Array, table: Array, *, padding_idx: int = -1) -> Array:
    ids = astype(ids, np.int64)
    if any_true(ids < 0):  # Paddle does not count these from the end.
        where, count = tuple(first_true(ids < 0)), table.shape[0]
        message = f"ids must be from 0 to {count - 1}, but some are negative"
        raise IndexOutOfRange(message, where, tuple(ids.shape), int(to_host(ids[where])), count, 0)
    rows = indexing.gather(table, ids)
    return (
        rows if padding_idx == -1 else namespace(rows).where((ids == padding_idx)[..., None], full(rows, (), 0), rows)
    )


@op("paddle.lookup_table(Ids, W)", means=_LOOKUP.but(source_axis=_looked_up_source), raw=True)
def lookup_table(ids: Array, table: Array, *, padding_idx: int = -1) -> Array:
    return embedding(shape.squeeze(ids, [-1]), table, padding_idx=padding_idx)
