"""Ops that give an image another size: interpolation, sampling on a grid, padding and pixel shuffling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import pad, resize, sampling, shape
from opstep.runtime.dialects.paddle.kernels.declare import number, numbers, op
from opstep.runtime.dialects.paddle.kernels.elementwise import same_dtype
from opstep.runtime.dialects.paddle.kernels.images import channels_first, either_layout, outside_image
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import REARRANGE, Semantics
from opstep.runtime.primitives.arrays import beside, check_fits, choose, dtype_of, namespace
from opstep.runtime.primitives.indexing import take
from opstep.runtime.values.device import Array, HostArray

_RESIZE = Semantics(
    family="pool",
    roles={
        "sizes": ("SizeTensor", "OutSize", "size_tensor", "out_size"),
        "amounts": ("Scale", "scale_tensor", "scale"),
    },
    source_axis=outside_image,
)
_PAD = Semantics(family="data", roles={"amounts": ("Paddings", "paddings")})


def _scaled(size: int, factor: float) -> int:
    """Paddle multiplies in the precision of the factor, which is float32 except in the newest files."""
    if not 0 < factor < math.inf:
        raise ValueError(f"a scale must be positive, not {factor}")
    return int(np.float32(size * factor) if float(np.float32(factor)) == factor else size * factor)


@functools.lru_cache(maxsize=256)
def _nearest_sources(size: int, output: int, factor: float | None, align_corners: bool) -> HostArray:
    """Paddle rounds the step to float32, and so may take the element before the one that exact arithmetic gives."""
    if output == 1:
        step = 0.0
    elif align_corners:
        step = (size - 1) / (output - 1)
    else:
        step = 1 / factor if factor else size / output
    places = np.float32(step) * np.arange(output, dtype=np.float32)
    return (places.astype(np.float64) + (0.5 if align_corners else 0)).astype(np.int64).clip(0, size - 1)


def _nearest(x: Array, outputs: Sequence[int], factors: Sequence[float | None], align_corners: bool) -> Array:
    check_fits(x, (*x.shape[:2], *outputs))
    for axis in (3, 2):  # Whole rows are cheap to copy, so they go last.
        x = take(
            x, beside(x, _nearest_sources(x.shape[axis], outputs[axis - 2], factors[axis - 2], align_corners)), axis
        )
    return x


def _bilinear(x: Array, outputs: Sequence[int], factors: Sequence[float | None], corners: bool, mode: int) -> Array:
    places = "asymmetric" if mode else "pytorch_half_pixel"
    if corners:
        places = "align_corners"
    check_fits(x, (*x.shape[:2], *outputs))
    stretches = [resize.Stretch(axis, x.shape[axis], outputs[axis - 2], factors[axis - 2]) for axis in (2, 3)]
    return resize.resample(x, stretches, resize.Method(mode="linear", coordinate_transformation_mode=places))


def _interpolate(
    x: Array,
    sizes: Any,
    each_size: Any,
    scales: Any,
    scale_sets_step: bool,
    *,
    interp_method: str,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    align_corners: bool = True,
    align_mode: int = 1,
    data_layout: str = "NCHW",
    data_format: str = "NCHW",
) -> Array:
    choose("interp_method", interp_method, ("nearest", "bilinear"))

    def resized(x: Array) -> Array:
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(f"needs an image of rank 4 that is not empty, got the shape {list(x.shape)}")
        factors: list[float | None] = [None, None]
        outputs = numbers(each_size, sizes, (out_h, out_w))
        if np.size(scales) and each_size is None and sizes is None:
            given = np.broadcast_to(np.ravel(scales), 2).tolist()
            outputs = list(map(_scaled, x.shape[2:], given))
            factors = given if scale_sets_step else factors
        if len(outputs) != 2 or min(outputs) < 1:
            raise ValueError(f"the result needs a height and a width that are positive, got {outputs}")
        if outputs == list(x.shape[2:]):
            return x
        if interp_method == "nearest":
            return _nearest(x, outputs, factors, align_corners)
        return _bilinear(x, outputs, factors, align_corners, align_mode)

    return channels_first(either_layout(data_layout, data_format), x, resized)


@op(
    "paddle.nearest_interp_v2|bilinear_interp_v2(X, OutSize?, SizeTensor*?, Scale?)",
    "pd_op.nearest_interp|bilinear_interp(x, out_size?, size_tensor?, scale_tensor?)",
    means=_RESIZE,
    host_inputs=("sizes", "each_size", "given"),
)
@forwards_to(_interpolate)
def interpolate(x: Array, sizes: Any, each_size: Any, given: Any, *, scale: Any = (), **method: Any) -> Array:
    return _interpolate(x, sizes, each_size, scale if given is None else given, True, **method)


@op(
    "paddle.nearest_interp|bilinear_interp(X, OutSize?, SizeTensor*?, Scale?)",
    means=_RESIZE,
    host_inputs=("sizes", "each_size", "given"),
)
@forwards_to(_interpolate)
def first_interpolate(x: Array, sizes: Any, each_size: Any, given: Any, *, scale: float = 0, **method: Any) -> Array:
    # Here the scale gives only the sizes, and the step follows from those.
    factor = number(given, scale)
    return _interpolate(x, sizes, each_size, [factor] if factor > 0 else [], False, **method)


@op("pd_op.grid_sample(x, grid)", means=Semantics(family="pool"))
def grid_sample(
    x: Array, grid: Array, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Array:
    same_dtype(x, grid)
    choose("mode", mode, ("bilinear", "nearest"))
    return sampling.grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@op("paddle.grid_sampler(X, Grid) -> Output", means=Semantics(family="pool"))
def grid_sampler(
    x: Array, grid: Array, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Array:
    if mode != "nearest" or grid.shape[-1] != x.ndim - 2:
        return grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    # Halfway between two elements, Paddle 2 rounds away from zero, and Paddle 3 to the even one.
    xp, sizes = namespace(grid), beside(grid, np.array(x.shape[2:][::-1], dtype_of(grid)))
    edge, span = (0, sizes - 1) if align_corners else (-0.5, sizes)
    places = (grid + 1) * (span / 2) + edge
    if choose("padding_mode", padding_mode, ("zeros", "border", "reflection")) == "reflection":
        past = xp.abs(places - edge) % (2 * span).clip(1, None)
        places = xp.minimum(past, 2 * span - past) + edge
    nearest = xp.sign(places) * xp.floor(xp.abs(places) + 0.5)
    outside = "zeros" if padding_mode == "zeros" else "border"
    return grid_sample(x, (2 * nearest + 1) / sizes - 1, mode=mode, padding_mode=outside, align_corners=False)


@op("paddle.pixel_shuffle(X)", "pd_op.pixel_shuffle(x)", means=REARRANGE, raw=True)
def pixel_shuffle(x: Array, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Array:
    return channels_first(data_format, x, lambda x: shape.depth_to_space(x, blocksize=upscale_factor, mode="CRD"))


def _padded(x: Array, pairs: Sequence[int], axes: Sequence[int], value: float, mode: str = "constant") -> Array:
    """`pairs` has the amount before and the amount after for each of the axes in turn."""
    return pad.pad(x, [*pairs[::2], *pairs[1::2]], np.asarray(value), axes, mode=mode)


@op("paddle.pad(X)", "pd_op.pad(x, pad_value?)", means=_PAD, raw=True, lod=None, host_inputs=("given",))
def pad_any_axis(x: Array, given: Any = None, *, paddings: Sequence[int], pad_value: float = 0) -> Array:
    return _padded(x, paddings, range(x.ndim), number(given, pad_value))


@op(
    "paddle.pad3d(X, Paddings?)",
    "pd_op.pad3d(x, paddings)",
    means=_PAD.but(source_axis=outside_image),
    raw=True,
    host_inputs=("given",),
)
def pad3d(
    x: Array,
    given: Any,
    *,
    paddings: Sequence[int] = (),
    mode: str = "constant",
    value: float = 0,
    pad_value: float = 0,
    data_format: str = "NCDHW",
) -> Array:
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    pairs, mode = numbers(given, paddings), choose("mode", mode, modes)
    return channels_first(data_format, x, lambda x: _padded(x, pairs, (4, 3, 2), value or pad_value, mode))
