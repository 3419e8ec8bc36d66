"""Matrix products, softmax and convolutions."""

import math
from typing import Any

from opstep.runtime.dialects.onnx.kernels import convolution, sampling
from opstep.runtime.dialects.onnx.kernels.matmul import matmul as product
from opstep.runtime.dialects.paddle.kernels.declare import numbers, onnx_kernel, op
from opstep.runtime.dialects.paddle.kernels.elementwise import same_dtype
from opstep.runtime.dialects.paddle.kernels.images import (
    channel_axis,
    channels_first,
    onnx_padding,
    outside_image,
)
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import (
    PRODUCT,
    SOFTMAX,
    InputAxis,
    Semantics,
    axis_of,
    product_source,
)
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import choose
from opstep.runtime.primitives.sliding import Sizes
from opstep.runtime.values.device import Array


def _convolved_source(operands: Operands, axis: int) -> InputAxis | None:
    if axis == channel_axis(operands):
        return axis_of(operands, "weights", 0)
    return outside_image(operands, axis)


def _product(left_transposed: str, right_transposed: str) -> Semantics:
    return PRODUCT.but(roles={"weights": ("Y", "y")}, source_axis=product_source(left_transposed, right_transposed))


_CONVOLUTION = PRODUCT.but(roles={"weights": ("Filter", "filter")}, source_axis=_convolved_source)


@op("pd_op.matmul|bmm(x, y)", "paddle.bmm(X, Y)", means=_product("transpose_x", "transpose_y"))
def matmul(x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    same_dtype(x, y)
    return product(x.mT if transpose_x and x.ndim > 1 else x, y.mT if transpose_y and y.ndim > 1 else y)


@op("paddle.matmul_v2(X, Y)", means=_product("trans_x", "trans_y"))
def matmul_v2(x: Array, y: Array, *, trans_x: bool = False, trans_y: bool = False) -> Array:
    return matmul(x, y, transpose_x=trans_x, transpose_y=trans_y)


@op("paddle.matmul(X, Y)", means=_product("transpose_X", "transpose_Y"))
def scaled_matmul(
    x: Array, y: Array, *, transpose_X: bool = False, transpose_Y: bool = False, alpha: float = 1, head_number: int = 1
) -> Array:
    choose("head_number", head_number, (1,))
    result = matmul(x, y, transpose_x=transpose_X, transpose_y=transpose_Y)
    return result if alpha == 1 else result * alpha


@op("paddle.mul(X, Y)", means=PRODUCT.but(roles={"weights": "Y"}))
def flattened_matmul(x: Array, y: Array, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Array:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    x = x.reshape((math.prod(rows), math.prod(x.shape[x_num_col_dims:])))
    y = y.reshape((math.prod(y.shape[:y_num_col_dims]), math.prod(columns)))
    return matmul(x, y).reshape((*rows, *columns))


op("paddle.softmax(X)", "pd_op.softmax(x)", means=SOFTMAX)(onnx_kernel("Softmax"))
op("paddle.log_softmax(X)", "pd_op.log_softmax(x)", means=SOFTMAX)(onnx_kernel("LogSoftmax"))


def _window(
    *,
    strides: Sizes = (1, 1),
    paddings: Sizes = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Sizes = (1, 1),
    groups: int = 1,
) -> dict[str, Any]:
    dilations = (1, 1) if padding_algorithm == "SAME" else dilations  # As Paddle does, without a word.
    return {"strides": strides, "dilations": dilations, "group": groups, **onnx_padding(paddings, padding_algorithm)}


@op(
    "paddle.conv2d|depthwise_conv2d(Input, Filter) -> Output",
    "pd_op.conv2d|depthwise_conv2d(input, filter)",
    means=_CONVOLUTION,
)
@forwards_to(_window)
def conv2d(x: Array, w: Array, *, data_format: str = "NCHW", **geometry: Any) -> Array:
    same_dtype(x, w)
    return channels_first(data_format, x, lambda x: convolution.conv(x, w, **_window(**geometry)))


@op(
    "paddle.conv2d_transpose|depthwise_conv2d_transpose(Input, Filter) -> Output",
    "pd_op.conv2d_transpose|depthwise_conv2d_transpose(x, filter, output_size?)",
    means=_CONVOLUTION.but(roles={"sizes": "output_size"}, source_axis=None),
    host_inputs=("given",),
)
@forwards_to(_window)
def conv2d_transpose(
    x: Array,
    w: Array,
    given: Any = None,
    *,
    output_padding: Sizes = (),
    output_size: Sizes = (),
    data_format: str = "NCHW",
    **geometry: Any,
) -> Array:
    same_dtype(x, w)
    choose("padding_algorithm", geometry.get("padding_algorithm", "EXPLICIT"), ("EXPLICIT", "VALID"))
    window = _window(**geometry)

    def transposed(x: Array) -> Array:
        extra = output_padding
        if wanted := numbers(given, output_size):
            pads = (0,) * 4 if window["auto_pad"] == "VALID" else window["pads"]
            reach = [(x.shape[i + 2] - 1) * window["strides"][i] - pads[i] - pads[i + 2] for i in (0, 1)]
            extra = tuple(wanted[i] - reach[i] - (w.shape[i + 2] - 1) * window["dilations"][i] - 1 for i in (0, 1))
        return convolution.conv_transpose(x, w, output_padding=extra, **window)

    return channels_first(data_format, x, transposed)


@op(
    "paddle.deformable_conv|deformable_conv_v1(Input, Offset, Filter, Mask?) -> Output",
    "pd_op.deformable_conv(x, offset, filter, mask?)",
    means=_CONVOLUTION,
)
@forwards_to(_window)
def deformable_conv(
    x: Array,
    offset: Array,
    w: Array,
    mask: Array,
    *,
    deformable_groups: int = 1,
    im2col_step: int = 64,
    **geometry: Any,
) -> Array:
    # `im2col_step` only says how many images Paddle unfolds at a time.
    same_dtype(x, w)
    return sampling.deform_conv(x, w, offset, None, mask, offset_group=deformable_groups, **_window(**geometry))
