"""Normalisations. They widen narrow floats themselves."""

import math

import numpy as np

from opstep.runtime.dialects.onnx.kernels import normalization
from opstep.runtime.dialects.paddle.kernels.declare import op
from opstep.runtime.dialects.paddle.kernels.images import (
    channel_axis,
    channels_first,
    either_layout,
    has_channels_last,
)
from opstep.runtime.ops.declarations import (
    NORM,
    from_axis_on,
    image_axes,
    squared_deviations,
    sums_of,
)
from opstep.runtime.ops.failures import Size, SizeMismatch, differing
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import astype, dtype_of, full, namespace, normal_axis, on_axis
from opstep.runtime.primitives.conversion import widened
from opstep.runtime.primitives.reductions import average, standardize
from opstep.runtime.values.device import Array, HostArray

_AFFINE = NORM.but(roles={"weights": ("Scale", "scale"), "bias": ("Bias", "bias")})
_LAYER_NORM = _AFFINE.but(
    roles={"axis": "begin_norm_axis"}, axes=from_axis_on, accumulates=sums_of(squared_deviations, from_axis_on)
)


@op(
    "paddle.batch_norm|sync_batch_norm(X, Mean, Variance, Scale?, Bias?) -> Y",
    "pd_op.batch_norm(x, mean, variance, scale?, bias?)",
    means=_AFFINE.but(normalizes=False),  # Outside training, its statistics are given.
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

    return channels_first(either_layout(data_layout, data_format), x, normalized)


def _standardized(rows: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """A new matrix whose rows have mean 0 and variance 1, and the means and variances that they had."""
    y, mean, _ = standardize(rows, epsilon)
    # The inverse deviation has epsilon in it, which would drown a small variance.
    return y, mean, average((rows - mean) ** 2, (1,))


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
    y, mean, variance = _standardized(rows, epsilon)
    if scale is not None:
        y *= widened(scale).reshape(rows.shape[1])
    if bias is not None:
        y += widened(bias).reshape(rows.shape[1])
    return astype(y, dtype_of(x)).reshape(x.shape), mean.reshape(x.shape[:axis]), variance.reshape(x.shape[:axis])


def _grouped(x: Array, groups: int) -> Array:
    """[N, C, ...] as a matrix with a row for each group of each image."""
    if x.ndim < 2:
        raise ValueError("the input must have a rank of at least 2")
    if groups < 1 or x.shape[1] % groups:
        raise SizeMismatch(f"groups must divide {x.shape[1]} channels, but is {groups}", [Size(x.shape, 1)])
    return x.reshape((x.shape[0] * groups, math.prod(x.shape[1:]) // groups))


def _group_deviations(operands: Operands, result: HostArray) -> HostArray:
    data = np.moveaxis(np.asarray(operands.array("data"), np.float64), channel_axis(operands), 1)
    return np.asarray(squared_deviations(_grouped(data, operands.attribute("groups")), (1,)).sum(1))


def _per_channel(y: Array, scale: Array, bias: Array) -> Array:
    """Scale and shift a new array of [N, C, ...] in place."""
    for name, vector in ("scale", scale), ("bias", bias):
        if vector is not None and tuple(vector.shape) != (y.shape[1],):
            message = f"the {name} must have {y.shape[1]} values, one for each channel, not {list(vector.shape)}"
            raise SizeMismatch(message, [Size(y.shape, 1), *differing(vector.shape, y.shape[1:2])])
    if scale is not None:
        y *= on_axis(widened(scale), 1, y.ndim)
    if bias is not None:
        y += on_axis(widened(bias), 1, y.ndim)
    return y


@op(
    "paddle.group_norm(X, Scale?, Bias?) -> Y, Mean, Variance",
    "pd_op.group_norm(x, scale?, bias?) -> y, mean, variance",
    means=_AFFINE.but(accumulates=_group_deviations),
    raw=True,
)
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    data_format: str = "NCHW",
) -> tuple[Array, Array, Array]:
    xp, axis = namespace(x), -1 if has_channels_last(either_layout(data_layout, data_format)) else 1
    data = xp.moveaxis(widened(x), axis, 1)
    y, mean, variance = _standardized(_grouped(data, groups), epsilon)
    y = xp.moveaxis(_per_channel(y.reshape(data.shape), scale, bias), 1, axis)
    return astype(y, dtype_of(x)), mean.reshape((len(x), groups)), variance.reshape((len(x), groups))


@op(
    "paddle.instance_norm(X, Scale?, Bias?) -> Y",
    "pd_op.instance_norm(x, scale?, bias?) -> y",
    means=_AFFINE.but(axes=image_axes, accumulates=sums_of(squared_deviations, image_axes)),
    raw=True,
)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y = standardize(_grouped(widened(x), x.shape[1] if x.ndim > 1 else 1), epsilon)[0]
    return astype(_per_channel(y.reshape(x.shape), scale, bias), dtype_of(x))
