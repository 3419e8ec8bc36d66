"""Matrix products, convolutions, pooling, normalisation and resizing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import convolution, normalization, pooling, resize
from opstep.runtime.dialects.onnx.kernels.matmul import matmul as product
from opstep.runtime.dialects.paddle.kernels.declare import numbers, onnx_kernel, op
from opstep.runtime.dialects.paddle.kernels.elementwise import same_dtype
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import (
    NORM,
    PRODUCT,
    SOFTMAX,
    InputAxis,
    Semantics,
    axis_of,
    from_axis_on,
    product_source,
    same_axis,
    squared_deviations,
    sums_of,
)
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import along, astype, choose, dtype_of, full, namespace, normal_axis
from opstep.runtime.primitives.conversion import widened
from opstep.runtime.primitives.reductions import standardize
from opstep.runtime.primitives.sliding import Sizes
from opstep.runtime.values.device import Array

_LAYOUTS = {"NCHW": False, "AnyLayout": False, "NHWC": True}


def _channel_axis(operands: Operands) -> int:
    if "NHWC" in (operands.attribute("data_format"), operands.attribute("data_layout")):
        return len(operands.shape("data") or ()) - 1
    return 1


def outside_image(operands: Operands, axis: int) -> InputAxis | None:
    """The `source_axis` of an op that keeps the batch and the channels."""
    return same_axis(operands, axis) if axis in (0, _channel_axis(operands)) else None


def _convolved_source(operands: Operands, axis: int) -> InputAxis | None:
    if axis == _channel_axis(operands):
        return axis_of(operands, "weights", 0)
    return outside_image(operands, axis)


def _product(left_transposed: str, right_transposed: str) -> Semantics:
    return PRODUCT.but(roles={"weights": ("Y", "y")}, source_axis=product_source(left_transposed, right_transposed))


CONVOLUTION = PRODUCT.but(roles={"weights": ("Filter", "filter")}, source_axis=_convolved_source)
AFFINE_NORM = NORM.but(roles={"weights": ("Scale", "scale"), "bias": ("Bias", "bias")})
_LAYER_NORM = AFFINE_NORM.but(
    roles={"axis": "begin_norm_axis"}, axes=from_axis_on, accumulates=sums_of(squared_deviations, from_axis_on)
)
RESIZE = Semantics(
    family="pool",
    roles={
        "sizes": ("SizeTensor", "OutSize", "size_tensor", "out_size"),
        "amounts": ("Scale", "scale_tensor", "scale"),
    },
    source_axis=outside_image,
)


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


def _channels_first(layout: str, x: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function of [N, C, ...] to a tensor in either layout."""
    if not choose("the layout", layout, _LAYOUTS):
        return function(x)
    xp = namespace(x)
    return xp.moveaxis(function(xp.moveaxis(x, -1, 1)), 1, -1)


def _padding(paddings: Sizes, algorithm: str) -> dict[str, Any]:
    """Paddle gives one number for each axis, or a pair for each. ONNX gives all the starts, then all the ends."""
    mode = choose("padding_algorithm", algorithm, {"EXPLICIT": "NOTSET", "SAME": "SAME_UPPER", "VALID": "VALID"})
    return {"auto_pad": mode, "pads": paddings[::2] + paddings[1::2] if len(paddings) == 4 else paddings * 2}


def _window(
    *,
    strides: Sizes = (1, 1),
    paddings: Sizes = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    dilations: Sizes = (1, 1),
    groups: int = 1,
) -> dict[str, Any]:
    dilations = (1, 1) if padding_algorithm == "SAME" else dilations  # As Paddle does, without a word.
    return {"strides": strides, "dilations": dilations, "group": groups, **_padding(paddings, padding_algorithm)}


@op(
    "paddle.conv2d|depthwise_conv2d(Input, Filter) -> Output",
    "pd_op.conv2d|depthwise_conv2d(input, filter)",
    means=CONVOLUTION,
)
@forwards_to(_window)
def conv2d(x: Array, w: Array, *, data_format: str = "NCHW", **geometry: Any) -> Array:
    same_dtype(x, w)
    return _channels_first(data_format, x, lambda x: convolution.conv(x, w, **_window(**geometry)))


@op(
    "paddle.conv2d_transpose|depthwise_conv2d_transpose(Input, Filter) -> Output",
    "pd_op.conv2d_transpose|depthwise_conv2d_transpose(x, filter, output_size?)",
    means=CONVOLUTION.but(roles={"sizes": "output_size"}, source_axis=None),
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

    return _channels_first(data_format, x, transposed)


@op(
    "paddle.pool2d(X)",
    "pd_op.pool2d(x, kernel_size)",
    means=Semantics(family="pool", roles={"amounts": ("ksize", "kernel_size")}, source_axis=outside_image),
    host_inputs=("given",),
)
def pool2d(
    x: Array,
    given: Any = None,
    *,
    pooling_type: str,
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
    sizes, largest = tuple(numbers(given, ksize)), choose("pooling_type", pooling_type, {"max": True, "avg": False})
    if x.ndim != 4 or len(sizes) != 2:
        raise ValueError(f"needs rank 4 and a window of 2 sizes, got rank {x.ndim} and {list(sizes)}")

    def pooled(x: Array) -> Array:
        if global_pooling or (adaptive and sizes == (1, 1)):
            return pooling.global_max_pool(x) if largest else pooling.global_average_pool(x)
        if adaptive:
            return _adaptive(_adaptive(x, 2, sizes[0], largest), 3, sizes[1], largest)
        window: dict[str, Any] = {"kernel_shape": sizes, "strides": strides, "ceil_mode": ceil_mode}
        window |= _padding(paddings, padding_algorithm)
        if ceil_mode:
            _refuse_empty_windows(x.shape[2:], sizes, strides, window)
        if largest:
            return pooling.max_pool(x, **window)[0]
        return pooling.average_pool(x, count_include_pad=not exclusive, **window)

    return _channels_first(data_format, x, pooled)


def _refuse_empty_windows(shape: Sizes, sizes: Sizes, strides: Sizes, padding: dict[str, Any]) -> None:
    """Paddle keeps a last window that lies wholly outside the input, where ONNX's pooling leaves it out."""
    if padding["auto_pad"] == "SAME_UPPER":
        raise NotImplementedError("ceil_mode with SAME padding is not implemented")
    pads = (0,) * 4 if padding["auto_pad"] == "VALID" else padding["pads"]
    for n, k, stride, before, after in zip(shape, sizes, strides, pads[:2], pads[2:], strict=True):
        if -((k - n - before - after) // stride) * stride >= before + n:
            raise NotImplementedError("ceil_mode with a last window that holds only padding is not implemented")


def _adaptive(x: Array, axis: int, count: int, largest: bool) -> Array:
    """Pool one axis into `count` bins, which overlap where they do not divide it."""
    if not 0 < count <= max(x.shape[axis], 1 << 12):
        raise ValueError(f"an axis of size {x.shape[axis]} cannot be pooled to {count}")
    xp, n = namespace(x), x.shape[axis]
    reduce = xp.max if largest else xp.mean
    if n % count == 0:
        return reduce(x.reshape((*x.shape[:axis], count, n // count, *x.shape[axis + 1 :])), axis=axis + 1)
    bins = [x[along(axis, slice(i * n // count, -(-(i + 1) * n // count)))] for i in range(count)]
    return xp.stack([reduce(part, axis=axis) for part in bins], axis=axis)


@op(
    "paddle.batch_norm|sync_batch_norm(X, Mean, Variance, Scale?, Bias?) -> Y",
    "pd_op.batch_norm(x, mean, variance, scale?, bias?)",
    means=AFFINE_NORM.but(normalizes=False),  # Outside training, its statistics are given.
    raw=True,
)
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array = None,
    bias: Array = None,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: bool = False,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    data_layout: str = "NCHW",
    data_format: str = "NCHW",
) -> Array:
    scale, bias = (full(mean, mean.shape, fill) if v is None else v for v, fill in ((scale, 1), (bias, 0)))
    training = not (use_global_stats or (is_test and not trainable_statistics))

    def normalized(x: Array) -> Array:
        return normalization.batch_norm(x, scale, bias, mean, variance, epsilon=epsilon, training_mode=training)[0]

    return _channels_first(data_format if data_layout == "NCHW" else data_layout, x, normalized)


@op(
    "paddle.layer_norm(X, Scale?, Bias?) -> Y, Mean, Variance",
    "pd_op.layer_norm(x, scale?, bias?) -> out, mean, variance",
    means=_LAYER_NORM,
    raw=True,
)
def layer_norm(
    x: Array, scale: Array = None, bias: Array = None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Array, Array, Array]:
    axis = normal_axis(begin_norm_axis, x.ndim)
    rows = widened(x).reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    y, mean, _ = standardize(rows, epsilon)
    if scale is not None:
        y *= widened(scale).reshape(rows.shape[1])
    if bias is not None:
        y += widened(bias).reshape(rows.shape[1])
    # The inverse deviation has epsilon in it, which would drown a small variance.
    variance = namespace(x).mean((rows - mean) ** 2, axis=1)
    return astype(y, dtype_of(x)).reshape(x.shape), mean.reshape(x.shape[:axis]), variance.reshape(x.shape[:axis])


@op(
    "paddle.nearest_interp_v2|bilinear_interp_v2(X, OutSize?, SizeTensor*?, Scale?)",
    "pd_op.nearest_interp|bilinear_interp(x, out_size?, size_tensor?, scale_tensor?)",
    means=RESIZE,
    host_inputs=("sizes", "each_size", "given_scale"),
)
def interpolate(
    x: Array,
    sizes: Any,
    each_size: Any,
    given_scale: Any,
    *,
    interp_method: str,
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    scale: tuple[float, ...] = (),
    align_corners: bool = True,
    align_mode: int = 1,
    data_layout: str = "NCHW",
    data_format: str = "NCHW",
) -> Array:
    mode = choose("interp_method", interp_method, {"nearest": "nearest", "bilinear": "linear"})
    places = "align_corners" if align_corners else "asymmetric" if mode == "nearest" or align_mode else "half_pixel"
    method = {"mode": mode, "coordinate_transformation_mode": places}
    method["nearest_mode"] = "round_prefer_ceil" if align_corners else "floor"
    factors = scale if given_scale is None else given_scale.ravel().tolist()

    def resized(x: Array) -> Array:
        if factors and each_size is None and sizes is None:
            return resize.resize(x, None, np.broadcast_to(np.array(factors, np.float32), 2), axes=(2, 3), **method)
        return resize.resize(x, None, None, np.array(numbers(each_size, sizes, (out_h, out_w))), axes=(2, 3), **method)

    return _channels_first(data_format if data_layout == "NCHW" else data_layout, x, resized)
