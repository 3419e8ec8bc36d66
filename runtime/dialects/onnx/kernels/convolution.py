"""Convolutions: plain, transposed and quantized."""

import math
from typing import Any

from opstep.runtime.dialects.onnx.kernels.matmul import requantize
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import PRODUCT, Semantics, convolved_source
from opstep.runtime.ops.failures import Size, SizeMismatch, differing
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import check_fits, full, on_axis
from opstep.runtime.primitives.convolve import convolve, convolve_transposed
from opstep.runtime.primitives.products import centered, exact_matmul
from opstep.runtime.primitives.sliding import Sizes, Window, fold, pads_itself, per_axis, slide, split_padding, unfold
from opstep.runtime.values.device import Array, HostArray

_CONVOLUTION = PRODUCT.but(roles={"weights": 1, "bias": 2}, source_axis=convolved_source)
_QUANTIZED = Semantics(
    family="layer",
    quantizes=True,
    source_axis=convolved_source,
    roles={"weights": 3, "scale": 6, "zero_point": 7, "bias": 8},
)


def _kernel_shape(x: Array, w: Array, declared: Sizes | None) -> Sizes:
    if x.ndim < 3 or w.ndim != x.ndim:
        raise ValueError("the input and the weights must have the same rank, of at least 3")
    shape = tuple(w.shape[2:])
    if declared and declared != shape:
        raise ValueError(f"kernel_shape is {list(declared)}, but the weights have {list(shape)}")
    return shape


def _check_channels(x: Array, w: Array, bias: Array | None, group: int, *, transposed: bool = False) -> None:
    channels, maps = w.shape[1] * group, w.shape[0]
    of_channels, of_maps = Size(w.shape, 1), Size(w.shape, 0)
    if transposed:
        channels, maps, of_channels, of_maps = maps, channels, of_maps, of_channels
    if group < 1 or channels % group or maps % group:
        raise ValueError(f"group must divide {channels} input and {maps} output channels, but is {group}")
    if x.shape[1] != channels:
        message = f"the weights need {channels} input channels, but the input has {x.shape[1]}"
        raise SizeMismatch(message, [Size(x.shape, 1), of_channels])
    if bias is not None and tuple(bias.shape) != (maps,):
        message = f"the bias must have one value for each of {maps} output channels"
        raise SizeMismatch(message, [of_maps, *differing(bias.shape, (maps,))])


def conv_window(
    x: Array,
    w: Array,
    bias: Array | None,
    group: int,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Window:
    """The window of a convolution, once its operands are seen to agree."""
    shape = _kernel_shape(x, w, kernel_shape)
    _check_channels(x, w, bias, group)
    window = slide(tuple(x.shape[2:]), shape, strides, dilations, pads, auto_pad)
    check_fits(x, (x.shape[0], w.shape[0], *window.output))
    return window


@kernel("Conv", _CONVOLUTION)
@forwards_to(conv_window)
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int = 1, **geometry: Any) -> Array:
    window = conv_window(x, w, bias, group, **geometry)
    if 0 in x.shape or 0 in w.shape:
        return _bias_alone(x, bias, (x.shape[0], w.shape[0], *window.output))
    return convolve(x, w, bias, window, group)


def _bias_alone(x: Array, bias: Array | None, shape: Sizes) -> Array:
    y = full(x, shape, 0)
    return y if bias is None else y + on_axis(bias, 1, x.ndim)


@kernel("ConvTranspose", PRODUCT.but(roles={"weights": 1, "bias": 2}))
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    shape, given, rank = _kernel_shape(x, w, kernel_shape), tuple(x.shape[2:]), x.ndim - 2
    _check_channels(x, w, bias, group, transposed=True)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    whole = [(given[i] - 1) * strides[i] + (shape[i] - 1) * dilations[i] + 1 + extra[i] for i in range(rank)]
    if pads_itself(auto_pad) or output_shape:
        same = tuple(n * stride for n, stride in zip(given, strides, strict=True))
        size = per_axis("output_shape", output_shape[-rank:], rank, 1) if output_shape else same
        # An output larger than the windows cover grows at its end.
        before, after = split_padding([max(f - n, 0) for f, n in zip(whole, size, strict=True)], auto_pad)
    else:
        pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
        before, after = pads[:rank], pads[rank:]
        size = tuple(whole[i] - before[i] - after[i] for i in range(rank))
    if min(size) < 1:
        raise ValueError(f"the padding leaves an output of size {list(size)}")
    if 0 in x.shape or 0 in w.shape:
        return _bias_alone(x, bias, (x.shape[0], w.shape[1] * group, *size))
    y = convolve_transposed(x, w, Window(size, shape, strides, dilations, before, after, given), group)
    if bias is not None:
        y += on_axis(bias, 1, x.ndim)
    return y


@kernel("ConvInteger", Semantics(family="layer", roles={"weights": 1}, source_axis=convolved_source), since=10)
@forwards_to(conv_window)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, *, group: int = 1, **geometry: Any
) -> Array:
    # A device's own convolution may choose Winograd or an FFT, and neither is exact.
    window = conv_window(x, w, None, group, **geometry)
    batch, maps, depth = x.shape[0], w.shape[0], math.prod(w.shape[1:])
    x, x_bound = centered(x, x_zero)
    w, w_bound = centered(w.reshape(maps, depth), None if w_zero is None else w_zero.reshape(-1, 1))
    columns = unfold(x, window).reshape(batch, group, depth, math.prod(window.output))
    y = exact_matmul(w.reshape(group, maps // group, depth), columns, w_bound, x_bound)
    return y.reshape(batch, maps, *window.output)


@kernel("QLinearConv", _QUANTIZED, since=10, raw=True)
@forwards_to(conv_integer)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    total = conv_integer(x, w, x_zero, w_zero, **attributes)
    if bias is not None:
        total += on_axis(bias, 1, x.ndim)
    return requantize(total, x_scale, on_axis(w_scale, 1, x.ndim), y_scale, y_zero)


@kernel(
    "Col2Im",
    Semantics(family="data", roles={"amounts": 1, "steps": 2}),
    since=18,
    host_inputs=("image_shape", "block_shape"),
)
def col2im(
    x: Array,
    image_shape: HostArray,
    block_shape: HostArray,
    *,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    window = slide(tuple(image_shape.tolist()), tuple(block_shape.tolist()), strides, dilations, pads)
    taps, blocks = math.prod(window.kernel), math.prod(window.output)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != blocks:
        raise ValueError(f"the input must have the shape [N, C * {taps}, {blocks}]")
    return fold(x.reshape(x.shape[0], x.shape[1] // taps, taps, *window.output), window)
