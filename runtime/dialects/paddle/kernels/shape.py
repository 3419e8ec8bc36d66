"""Ops that read shapes, or move elements without looking at them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import shape
from opstep.runtime.dialects.onnx.kernels.shape import expand as expanded
from opstep.runtime.dialects.onnx.kernels.shape import reshape as reshaped
from opstep.runtime.dialects.paddle.kernels.declare import number, numbers, op
from opstep.runtime.dialects.paddle.kernels.elementwise import same_dtype
from opstep.runtime.ops.declarations import (
    COPY,
    REARRANGE,
    RESHAPE,
    TRANSPOSE,
    Semantics,
    same_axis,
)
from opstep.runtime.ops.failures import Size, SizeMismatch
from opstep.runtime.primitives.arrays import (
    counts,
    namespace,
    normal_axes,
    normal_axis,
    on_axis,
    size,
)
from opstep.runtime.primitives.indexing import cut
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import lod_of

Ints = Sequence[int]

_SHAPE = Semantics(family="shape", measures="sizes")
_EXPAND_AS = COPY.but(family="shape", roles={"like": ("Y", "y"), "sizes": "target_shape"})
_SPLIT = COPY.but(roles={"axis": ("AxisTensor", "axis"), "amounts": ("SectionsTensorList", "sections")})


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


@op("paddle.flatten2|flatten(X)", means=RESHAPE, raw=True)
def flatten_to_matrix(x: Array, *, axis: int = 1) -> Array:
    return shape.flatten(x, axis=axis)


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


@op("paddle.expand_as_v2(X, Y?)", "pd_op.expand_as(x, y?)", means=_EXPAND_AS, raw=True)
def expand_as(x: Array, like: Array, *, target_shape: Ints = ()) -> Array:
    return expand(x, shape=target_shape if like is None else like.shape)


@op("pd_op.meshgrid(inputs)", means=COPY, raw=True, lod=None)
def meshgrid(vectors: list[Array]) -> list[Array]:
    if any(vector.ndim > 1 for vector in vectors):
        raise ValueError("each operand must be a vector or a scalar")
    sizes = list(map(size, vectors))
    return [expanded(on_axis(vector, axis, len(sizes)), sizes) for axis, vector in enumerate(vectors)]


@op("paddle.meshgrid(X*)", means=COPY, raw=True, lod=None)
def meshgrid_by_slots(vectors: list[Array]) -> tuple[Array, ...]:
    return tuple(meshgrid(vectors))


@op("pd_op.unbind|unstack(x)", means=COPY, raw=True, lod=None)
def unstack(x: Array, *, axis: int = 0, num: int = 0) -> list[Array]:
    return list(namespace(x).unstack(x, axis=normal_axis(axis, x.ndim)))


@op("paddle.unbind(X)", "paddle.unstack(X) -> Y", means=COPY, raw=True, lod=None)
def unstack_by_slots(x: Array, *, axis: int = 0, num: int = 0, n_outputs: int) -> tuple[Array, ...]:
    parts = unstack(x, axis=axis)
    if len(parts) != n_outputs:
        message = f"axis {axis} has size {len(parts)}, but the op has {n_outputs} outputs"
        raise SizeMismatch(message, [Size(x.shape, normal_axis(axis, x.ndim))])
    return tuple(parts)


@op("paddle.flip(X)", "pd_op.flip(x)", means=REARRANGE.but(roles={"axes": "axis"}, source_axis=same_axis), raw=True)
def flip(x: Array, *, axis: Ints) -> Array:
    return namespace(x).flip(x, axis=normal_axes(axis, x.ndim))
