"""Ops that read shapes, or move elements without looking at them.

Models repeat a few shapes very often, so what an op works out from shapes alone, checks included, is remembered.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opstep.runtime.ops.declarations import COPY, IDENTITY, REARRANGE, RESHAPE, TRANSPOSE, Semantics, same_axis
from opstep.runtime.ops.failures import CountMismatch, Size, SizeMismatch, differing
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    Shape,
    arange,
    broadcast_shape,
    check_fits,
    choose,
    counts,
    full,
    ints,
    is_host,
    library,
    namespace,
    normal_axes,
    normal_axis,
    scalar,
    size,
    zero_of,
)
from opstep.runtime.primitives.buffers import room
from opstep.runtime.primitives.indexing import cut, strided
from opstep.runtime.values.device import Array

_remembered = lru_cache(maxsize=4096)


@kernel("Identity", IDENTITY, raw=True)
def identity(x: Any) -> Any:
    return x


@kernel("Shape", Semantics(family="shape", measures="sizes", roles={"starts": "start"}), raw=True)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size", Semantics(family="shape", measures="count"), raw=True)
def size_of(x: Array) -> Array:
    return np.array(size(x), np.int64)


@kernel("Reshape", RESHAPE.but(roles={"sizes": (1, "shape")}), raw=True, host_inputs=("shape",))
def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    return x.reshape(_reshaped(x.shape, allowzero, *ints(shape)))


@_remembered
def _reshaped(shape: Shape, allowzero: int, *wanted: int) -> Shape:
    sizes = list(wanted)
    if not allowzero and 0 in sizes:
        if 0 in sizes[len(shape) :]:
            raise ValueError(f"a 0 in {sizes} copies the size of an axis that rank {len(shape)} does not have")
        sizes = [n or shape[axis] for axis, n in enumerate(sizes)]
    count, known = math.prod(shape), math.prod(sizes)
    if sizes and min(sizes) < 0:
        if min(sizes) < -1 or sizes.count(-1) > 1 or known == 0:
            raise ValueError(f"the new shape may have one -1, beside sizes that are positive, got {sizes}")
        fits = count % known == 0
    else:
        fits = count == known
    if not fits:
        raise CountMismatch(f"{count:,} elements do not fill the shape {sizes}", count, tuple(sizes))
    return tuple(sizes)


@kernel("Flatten", RESHAPE, raw=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else normal_axis(axis, x.ndim)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@kernel("Squeeze", RESHAPE.but(roles={"axes": (1, "axes")}), raw=True, host_inputs=("axes",))
def squeeze(x: Array, axes: Any = None) -> Array:
    chosen = () if axes is None else {normal_axis(axis, x.ndim) for axis in ints(axes)}
    for axis in chosen:
        if x.shape[axis] != 1:
            raise SizeMismatch(
                f"axis {axis} must have size 1 to be squeezed, got {x.shape[axis]}", [Size(x.shape, axis)]
            )
    return x.reshape([n for axis, n in enumerate(x.shape) if (axis not in chosen if chosen else n != 1)])


@kernel("Unsqueeze", RESHAPE.but(roles={"axes": (1, "axes")}), raw=True, host_inputs=("axes",))
def unsqueeze(x: Array, axes: Any) -> Array:
    return x.reshape(_unsqueezed(x.shape, *ints(axes)))


@_remembered
def _unsqueezed(shape: Shape, *axes: int) -> Shape:
    sizes = list(shape)
    for axis in sorted(normal_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return tuple(sizes)


@kernel("Transpose", TRANSPOSE.but(roles={"axes": "perm"}), raw=True)
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    axes = _permutation(x.ndim, None if perm is None else tuple(perm))
    return x.transpose(axes) if is_host(x) else x.permute(axes)


@_remembered
def _permutation(rank: int, perm: Shape | None) -> Shape:
    if perm is not None and sorted(perm) != list(range(rank)):
        raise ValueError(f"perm must name each of the {rank} axes once, got {list(perm)}")
    return tuple(range(rank))[::-1] if perm is None else perm


@kernel("Expand", COPY.but(family="shape", roles={"sizes": 1}), raw=True, host_inputs=("shape",))
def expand(x: Array, shape: Any) -> Array:
    sizes = broadcast_shape(x.shape, tuple(counts(shape, "sizes")))
    if sizes == x.shape:
        return x
    if math.prod(sizes) == size(x) > 0:
        return x.reshape(sizes)
    check_fits(x, sizes)
    return library(x).broadcast_to(x, sizes)


@kernel("Tile", COPY.but(roles={"amounts": 1}), raw=True, host_inputs=("repeats",))
def tile(x: Array, repeats: Any) -> Array:
    times = counts(repeats, "repeats")
    if len(times) != x.ndim:
        raise ValueError(f"needs a repeat for each of the {x.ndim} axes, got {times}")
    check_fits(x, [n * k for n, k in zip(x.shape, times, strict=True)])
    return namespace(x).tile(x, tuple(times)) if times else x


@kernel("Concat", COPY.but(roles={"data": ...}), raw=True)
def concat(first: Array, *rest: Array, axis: int) -> Array:
    parts = (first, *rest)
    axis, shape, kept = _joined(axis, *[part.shape for part in parts])
    if kept:
        parts = tuple([parts[position] for position in kept])
    check_fits(first, shape)
    return library(first).concatenate(parts, axis, out=room(first, shape))


@_remembered
def _joined(axis: int, *shapes: Shape) -> tuple[int, Shape, Shape]:
    """The axis from the front, the shape of the result, and which parts to keep if not all."""
    rank = len(shapes[0])
    axis = normal_axis(axis, rank)

    def others(shape: Shape) -> tuple[int, Shape, Shape]:
        return len(shape), shape[:axis], shape[axis + 1 :]

    kept: Shape = ()
    if len(set(map(others, shapes))) > 1:
        # ONNX Runtime overlooks the sizes of a part that is empty along the axis, and models with a cache rely on it.
        kept = tuple(position for position, shape in enumerate(shapes) if len(shape) != rank or shape[axis])
        shapes = tuple(shapes[position] for position in kept)
        if len(set(map(others, shapes))) != 1 or len(shapes[0]) != rank:
            raise SizeMismatch(f"shapes must agree on every axis but {axis}", _first_clash(shapes, axis))
    _, before, after = others(shapes[0])
    return axis, (*before, sum(shape[axis] for shape in shapes), *after), kept


def _first_clash(shapes: Sequence[Shape], joined: int) -> list[Size]:
    for shape in shapes[1:]:
        for clash in differing(shape, shapes[0]):
            if clash.axis != joined:
                return [Size(shapes[0], clash.axis), clash]
    return []


@kernel("Split", COPY.but(roles={"amounts": (1, "split")}), raw=True, host_inputs=("split",))
def split_by_sizes(x: Array, split: Any = None, *, axis: int = 0, n_outputs: int) -> tuple[Array, ...]:
    axis = normal_axis(axis, x.ndim)
    sizes = [] if split is None else counts(split, "sizes")
    if not sizes:
        if x.shape[axis] % n_outputs:
            message = f"axis {axis}, of size {x.shape[axis]}, does not split into {n_outputs} equal parts"
            raise SizeMismatch(message, [Size(x.shape, axis)])
        sizes = [x.shape[axis] // n_outputs] * n_outputs
    if len(sizes) != n_outputs:
        raise ValueError(f"needs a size for each of the {n_outputs} outputs, got {sizes}")
    return tuple(cut(x, sizes, axis))


@kernel("Split", COPY.but(roles={"amounts": (1, "split")}), since=18, raw=True, host_inputs=("split",))
def split_unevenly(
    x: Array, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, n_outputs: int
) -> tuple[Array, ...]:
    if num_outputs is not None:
        if split is not None or num_outputs != n_outputs:
            raise ValueError(f"num_outputs must be {n_outputs} and come without sizes, got {num_outputs}")
        length = x.shape[normal_axis(axis, x.ndim)]
        chunk = -(-length // num_outputs)
        split = [min(chunk, max(length - chunk * part, 0)) for part in range(num_outputs)]
    return split_by_sizes(x, split, axis=axis, n_outputs=n_outputs)


_SLICE = COPY.but(slices=True, roles={"starts": (1, "starts"), "ends": (2, "ends"), "axes": (3, "axes"), "steps": 4})


@kernel("Slice", _SLICE, raw=True, host_inputs=("starts", "ends", "axes", "steps"))
def slice_(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    given = [None if values is None else tuple(ints(values)) for values in (starts, ends, axes, steps)]
    return strided(x, _slices(x.shape, *given))


@_remembered
def _slices(shape: Shape, starts: Shape, ends: Shape, axes: Shape | None, steps: Shape | None) -> tuple[slice, ...]:
    axes = normal_axes(range(len(starts)) if axes is None else axes, len(shape))
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        given = ", ".join(str(list(values)) for values in (starts, ends, axes, steps))
        raise ValueError(f"starts, ends, axes and steps must be as long, got {given}")
    if 0 in steps:
        raise ValueError(f"steps must not be 0, got {list(steps)}")
    slices = [slice(None)] * len(shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the front, Python takes nothing. ONNX starts at the first element.
        slices[axis] = slice(max(start, -shape[axis]), min(max(end, -shape[axis] - 1), shape[axis]), step)
    return tuple(slices)


@kernel("Trilu", Semantics(family="data", source_axis=same_axis), raw=True, host_inputs=("k",))
def triangle(x: Array, k: Any = None, *, upper: int = 1) -> Array:
    if x.ndim < 2:
        raise ValueError(f"needs rank 2 or more, got rank {x.ndim}")
    diagonal = 0 if k is None else int(scalar(k, "k"))
    offsets = arange(x, x.shape[-1]) - arange(x, x.shape[-2])[:, None]
    return namespace(x).where(offsets >= diagonal if upper else offsets <= diagonal, x, full(x, (), zero_of(x)))


def _image_shape(x: Array, blocksize: int) -> tuple[int, ...]:
    if x.ndim != 4 or blocksize < 1:
        raise ValueError(f"needs rank 4 and a positive blocksize, got rank {x.ndim} and {blocksize}")
    return tuple(x.shape)


@kernel("DepthToSpace", REARRANGE, raw=True)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, depth, h, w = _image_shape(x, blocksize)
    c, rest = divmod(depth, blocksize**2)
    if rest:
        raise SizeMismatch(f"the channels must be a multiple of {blocksize**2}, got {depth}", [Size(x.shape, 1)])
    perm = choose("mode", mode, {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)})
    blocks = x.reshape((n, blocksize, blocksize, c, h, w) if mode == "DCR" else (n, c, blocksize, blocksize, h, w))
    return transpose(blocks, perm=perm).reshape((n, c, h * blocksize, w * blocksize))


@kernel("SpaceToDepth", REARRANGE, raw=True)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, height, width = _image_shape(x, blocksize)
    if height % blocksize or width % blocksize:
        message = f"height and width must be multiples of {blocksize}, got {height} and {width}"
        raise SizeMismatch(message, [Size(x.shape, axis) for axis in (2, 3) if x.shape[axis] % blocksize])
    h, w = height // blocksize, width // blocksize
    perm = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    return transpose(x.reshape((n, c, h, blocksize, w, blocksize)), perm=perm).reshape((n, c * blocksize**2, h, w))
