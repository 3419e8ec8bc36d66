"""Ops that read an image at places that other tensors give: grids, offsets and regions of interest."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels.convolution import conv_window
from opstep.runtime.dialects.onnx.kernels.resize import cubic_weight
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import PRODUCT, Semantics, convolved_source
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    arange,
    astype,
    beside,
    check_fits,
    choose,
    dtype_of,
    full,
    namespace,
    on_axis,
)
from opstep.runtime.primitives.reductions import average
from opstep.runtime.values.device import Array, HostArray

MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


def _reflected(places: Array, size: int, align_corners: bool) -> Array:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    xp = namespace(places)
    return low + span - xp.abs(xp.abs(places - low) % (2 * span) - span) if span else places * 0


def _taps(places: Array, size: int, mode: str, padding: str, align_corners: bool) -> Iterator[tuple[Array, ...]]:
    """Along one axis: each neighbour's index, its weight, and whether it counts. A NaN place gives NaN weights."""
    xp = namespace(places)
    if padding != "reflection":
        places = xp.clip(places, -3, size + 2)
    elif mode == "nearest":
        places = _reflected(places, size, align_corners)
    base = xp.round(places) if mode == "nearest" else xp.floor(places)
    for step in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        index = base + step
        distance = xp.abs(places - index)
        weight = cubic_weight(distance, -0.75) if mode == "cubic" else 1 - distance * (mode == "linear")
        counts = weight != 0
        if padding == "zeros":
            counts &= (index >= 0) & (index < size)
        elif padding == "reflection":
            index = _reflected(index, size, align_corners)
        yield xp.clip(astype(index, np.int64), 0, size - 1), weight, counts


def _terms(
    x: Array, places: Sequence[Array], mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Iterator[Array]:
    """The weighted neighbours, each [N, C, P], whose sum is [N, C, *size] read at one [N, P] of places per axis."""
    xp, sizes = namespace(x), x.shape[2:]
    if 0 in sizes:
        raise ValueError("an empty image cannot be sampled")
    flat = x.reshape(*x.shape[:2], math.prod(sizes))
    axes = [_taps(along, size, mode, padding, align_corners) for along, size in zip(places, sizes, strict=True)]
    for (index, weight, counts), *others in itertools.product(*axes):
        for size, other in zip(sizes[1:], others, strict=True):
            index, weight, counts = index * size + other[0], weight * other[1], counts & other[2]
        values = xp.take_along_axis(flat, xp.broadcast_to(index[:, None], (*flat.shape[:2], index.shape[1])), axis=2)
        yield xp.where(counts[:, None], values, full(x, (), 0)) * xp.astype(weight[:, None], x.dtype, copy=False)


@kernel("GridSample", Semantics(family="pool"), since=16)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    rank, dtype = x.ndim - 2, dtype_of(x)
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ValueError("for an input [N, C, ...] with r more axes, the grid must be [N, ..., r] of the same rank")
    choose("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    points = grid.reshape(x.shape[0], math.prod(grid.shape[1:-1]), rank)
    places = []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[..., rank - 1 - axis] + 1  # The grid lists the innermost axis first.
        places.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
    values = x if dtype.kind == "f" else astype(x, np.result_type(dtype, np.float32))
    y: Array = sum(_terms(values, places, choose("mode", mode, MODES), padding_mode, bool(align_corners)))
    return astype(y, dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


@kernel("DeformConv", PRODUCT.but(roles={"weights": 1, "bias": 3}, source_axis=convolved_source), since=19)
@forwards_to(conv_window)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Array:
    window = conv_window(x, w, bias, group, **geometry)
    (batch, channels), maps, rank = x.shape[:2], w.shape[0], x.ndim - 2
    taps, count, images = math.prod(window.kernel), math.prod(window.output), batch * offset_group
    if offset_group < 1 or channels % offset_group:
        raise ValueError(f"offset_group must divide {channels} input channels, but is {offset_group}")
    for name, value, each in ("offset", offset, rank), ("mask", mask, 1):
        shape = (batch, offset_group * taps * each, *window.output)
        if value is not None and tuple(value.shape) != shape:
            raise ValueError(f"the {name} must have the shape {list(shape)}")
    offset = offset.reshape(images, *window.kernel, rank, *window.output)
    places = []
    for axis in range(rank):
        within = on_axis(arange(x, window.kernel[axis]), axis, 2 * rank) * window.dilations[axis]
        start = on_axis(arange(x, window.output[axis]), axis, rank) * window.strides[axis] - window.before[axis]
        moved = offset[(*[slice(None)] * (rank + 1), axis)] + astype(within + start, dtype_of(offset))
        places.append(moved.reshape(images, taps * count))
    columns: Array = sum(_terms(x.reshape(images, channels // offset_group, *window.size), places))
    if mask is not None:
        columns *= mask.reshape(images, 1, taps * count)
    depth = w.shape[1] * taps
    y = w.reshape(group, maps // group, depth) @ columns.reshape(batch, group, depth, count)
    y = y.reshape(batch, maps, *window.output)
    return y if bias is None else y + on_axis(bias, 1, x.ndim)


def _check_regions(x: Array, boxes: HostArray, images: HostArray) -> None:
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (len(images), 4):
        raise ValueError("the input must have rank 4, and each region four coordinates and one batch index")
    if not np.isfinite(boxes).all():
        raise ValueError(f"regions must be finite, but region {np.argwhere(~np.isfinite(boxes))[0, 0]} is not")
    for region in np.flatnonzero(~((images >= 0) & (images < x.shape[0]))):
        raise ValueError(f"region {region} has the batch index {images[region]}, but the batch size is {x.shape[0]}")


@kernel("RoiAlign", Semantics(family="pool"), since=16, host_inputs=("rois", "batch_indices"))
def roi_align(
    x: Array,
    rois: HostArray,
    batch_indices: HostArray,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    _check_regions(x, rois, batch_indices)
    choose("mode", mode, ("avg", "max"))
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    xp, bins = namespace(x), (output_height, output_width)
    y = full(x, (len(rois), x.shape[1], *bins), 0)
    for region, (box, image) in enumerate(zip(rois * spatial_scale - shift, batch_indices.tolist(), strict=True)):
        sides = box[:1:-1] - box[1::-1]
        steps = [(side if shift else max(side, 1)) / count for side, count in zip(sides, bins, strict=True)]
        per_bin = [sampling_ratio or max(math.ceil(step), 0) for step in steps]
        # Each sample has four neighbours. The places along one axis are worked out even if the other has none.
        check_fits(x, (4, x.shape[1], *bins, *(max(samples, 1) for samples in per_bin)), np.float64)
        axes = []
        for start, step, samples, count, size in zip(box[1::-1], steps, per_bin, bins, x.shape[2:], strict=True):
            places = start + step * (np.arange(count)[:, None] + (np.arange(samples) + 0.5) / samples)
            # A place up to one pixel outside reads the edge. One further out reads zero.
            axes.append(np.where((places < -1) | (places > size), -2, places.clip(0, size - 1)).astype(dtype_of(x)))
        rows, columns = np.broadcast_arrays(axes[0][:, None, :, None], axes[1][None, :, None, :])
        if rows.size:
            terms = _terms(x[image : image + 1], [beside(x, v.flatten()[None]) for v in (rows, columns)])
            # The standard's maximum is over the weighted neighbours, not over their sums.
            pair = xp.add if mode == "avg" else xp.maximum
            values = functools.reduce(pair, terms).reshape(x.shape[1], *bins, math.prod(rows.shape[2:]))
            y[region] = average(values, (3,))[..., 0] if mode == "avg" else xp.max(values, axis=-1)
    return y


kernel("RoiAlign", Semantics(family="pool"), since=10, host_inputs=("rois", "batch_indices"))(
    functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)


@kernel("MaxRoiPool", Semantics(family="pool"), host_inputs=("rois",))
def max_roi_pool(x: Array, rois: HostArray, *, pooled_shape: tuple[int, int], spatial_scale: float = 1.0) -> Array:
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError("each region must be a row of a batch index and four coordinates")
    _check_regions(x, rois[:, 1:], rois[:, 0])
    xp, scaled = namespace(x), rois[:, 1:] * spatial_scale
    y = full(x, (len(rois), x.shape[1], *pooled_shape), 0)
    for region, (left, top, right, bottom) in enumerate(np.trunc(scaled + np.copysign(0.5, scaled)).tolist()):
        for i, rows in _bins(int(top), int(bottom), pooled_shape[0], x.shape[2]):
            for j, columns in _bins(int(left), int(right), pooled_shape[1], x.shape[3]):
                y[region, :, i, j] = xp.max(x[int(rois[region, 0]), :, rows, columns], axis=(1, 2))
    return y


def _bins(first: int, last: int, count: int, size: int) -> Iterator[tuple[int, slice]]:
    """Those of `count` equal parts of a range that meet the image, each widened to whole pixels."""
    length = max(last - first + 1, 1)
    for i in range(count):
        start, stop = max(first + i * length // count, 0), min(first - (-(i + 1) * length // count), size)
        if start < stop:
            yield i, slice(start, stop)
