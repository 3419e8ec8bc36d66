"""Normalisations. Those whose outputs differ in type are raw, and widen narrow floats themselves."""

import math

import numpy as np

from opstep.runtime.ops.declarations import (
    NORM,
    from_axis_on,
    image_axes,
    one_axis,
    squared_deviations,
    squares,
    sums_of,
)
from opstep.runtime.ops.failures import Size, SizeMismatch, differing, not_broadcasting
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import astype, choose, dtype_of, full, namespace, normal_axis
from opstep.runtime.primitives.conversion import widened
from opstep.runtime.primitives.reductions import add_up, average, normalize_channels, standardize
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import DType, onnx_dtype

# Attributes are float32, and so are their defaults. It shows in a float64 result.
EPSILON, MOMENTUM = float(np.float32(1e-5)), float(np.float32(0.9))


def _group_deviations(operands: Operands, result: HostArray) -> HostArray:
    data = np.asarray(operands.array("data"), np.float64)
    groups = data.reshape(len(data), operands.attribute("num_groups"), -1) if data.size else data.reshape(0, 0, 0)
    return np.asarray(squared_deviations(groups, (2,)).sum(2))


def _lp_sums(operands: Operands, result: HostArray) -> HostArray:
    return sums_of(lambda data, axes: np.abs(data) ** operands.attribute("p"), one_axis)(operands, result)


_AFFINE = NORM.but(roles={"weights": 1, "bias": 2})
LAYER_NORM = _AFFINE.but(axes=from_axis_on, accumulates=sums_of(squared_deviations, from_axis_on))
RMS_NORM = NORM.but(roles={"weights": 1}, axes=from_axis_on, accumulates=sums_of(squares, from_axis_on))
_INSTANCE_NORM = _AFFINE.but(axes=image_axes, accumulates=sums_of(squared_deviations, image_axes))
_GROUP_NORM = _AFFINE.but(accumulates=_group_deviations)
_BATCH_NORM = _AFFINE.but(normalizes=False)  # Outside training, its statistics are given.


def _check_vectors(x: Array, count: int, each: str, **vectors: Array) -> None:
    for name, vector in vectors.items():
        if tuple(vector.shape) != (count,):
            message = f"{name} must have {count} values, one for each {each}, not {list(vector.shape)}"
            raise SizeMismatch(message, [Size(x.shape, 1), *differing(vector.shape, (count,))])


def _channels(x: Array) -> int:
    if x.ndim < 2:
        raise ValueError("the input must have a rank of at least 2")
    return int(x.shape[1])


@kernel("BatchNormalization", _BATCH_NORM, since=14, raw=True)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = EPSILON,
    momentum: float = MOMENTUM,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    data = widened(x[:, None] if x.ndim == 1 else x)
    _check_vectors(data, _channels(data), "channel", scale=scale, bias=bias, mean=mean, var=var)
    scale, bias, *used = (astype(v, dtype_of(data)) for v in (scale, bias, mean, var))
    running = []
    if training_mode:
        axes = (0, *range(2, data.ndim))
        centre = average(data, axes)
        past, used = used, [centre.reshape(-1), average((data - centre) ** 2, axes).reshape(-1)]
        running = [astype(a * momentum + b * (1 - momentum), dtype_of(mean)) for a, b in zip(past, used, strict=True)]
    y = normalize_channels(data, scale, bias, used[0], used[1], epsilon)
    return astype(y, dtype_of(x)).reshape(x.shape), *running


@kernel("BatchNormalization", _BATCH_NORM, since=7, raw=True)
def batch_norm_7(
    x: Array, *given: Array, epsilon: float = EPSILON, momentum: float = MOMENTUM, spatial: int = 1, n_outputs: int = 1
) -> tuple[Array, ...]:
    # Before opset 14, asking for more than one output is what turns training on.
    data, vectors = x, list(given)
    if not spatial:
        data, vectors = x.reshape(x.shape[0], math.prod(x.shape[1:])), [v.reshape(-1) for v in vectors]
    y, *statistics = batch_norm(data, *vectors, epsilon=epsilon, momentum=momentum, training_mode=n_outputs > 1)
    if n_outputs > 3:
        statistics += batch_norm(data, *vectors, momentum=0, training_mode=1)[1:]
    return y.reshape(x.shape), *(v.reshape(given[0].shape) for v in statistics)


def _normalize_groups(x: Array, scale: Array, bias: Array, groups: int, per_group: bool, epsilon: float) -> Array:
    channels, area = _channels(x), math.prod(x.shape[2:])
    if channels and (groups < 1 or channels % groups):
        raise ValueError(f"num_groups must divide {channels} channels, but is {groups}")
    count = groups if per_group else channels
    _check_vectors(x, count, "group" if per_group else "channel", scale=scale, bias=bias)
    if 0 in x.shape:
        return x
    y = standardize(x.reshape(-1, channels // groups * area), epsilon)[0].reshape(x.shape[0], count, -1)
    y *= scale[:, None]
    y += bias[:, None]
    return y.reshape(x.shape)


@kernel("InstanceNormalization", _INSTANCE_NORM, since=6)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = EPSILON) -> Array:
    return _normalize_groups(x, scale, bias, _channels(x), False, epsilon)


@kernel("GroupNormalization", _GROUP_NORM, since=18)
def group_norm_18(x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = EPSILON) -> Array:
    return _normalize_groups(x, scale, bias, num_groups, True, epsilon)


@kernel("GroupNormalization", _GROUP_NORM, since=21)
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = EPSILON, stash_type: int = 1
) -> Array:
    y = _normalize_groups(_stashed(x, stash_type), scale, bias, num_groups, False, epsilon)
    return astype(y, dtype_of(x))


def _stash_dtype(stash_type: int) -> DType:
    """0 names no type. Some exporters write it, and ONNX Runtime then computes in float32."""
    return onnx_dtype(choose("stash_type", stash_type, (0, 1, 10, 11, 16)) or 1)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` as its statistics see it. Float64 stays, as in ONNX Runtime, so that such a run can be a reference."""
    stash = _stash_dtype(stash_type)
    return widened(x if stash == np.float32 else astype(x, stash))


def _check_spread(x: Array, **operands: Array | None) -> None:
    for name, v in operands.items():
        sizes = zip(x.shape[::-1], () if v is None else v.shape[::-1], strict=False)
        if v is not None and (v.ndim > x.ndim or any(n not in (1, m) for m, n in sizes)):
            own = not_broadcasting(v.shape, x.shape)
            clashing = [Size(x.shape, size.axis + x.ndim - v.ndim) for size in own]
            raise SizeMismatch(f"{name} must broadcast to the input's shape", [*clashing, *own])


@kernel("LayerNormalization", LAYER_NORM, since=17, raw=True)
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    axis = normal_axis(axis, x.ndim)
    _check_spread(x, scale=scale, bias=bias)
    lead = tuple(x.shape[:axis])
    y, *statistics = standardize(_stashed(x, stash_type).reshape(math.prod(lead), math.prod(x.shape[axis:])), epsilon)
    y = y.reshape(x.shape)
    y *= widened(scale)
    if bias is not None:
        y += widened(bias)
    stash = _stash_dtype(stash_type)
    mean, inverse = (astype(v, stash).reshape(lead + (1,) * (x.ndim - axis)) for v in statistics)
    return astype(y, dtype_of(x)), mean, inverse


def rms_norm_with_scale(x: Array, scale: Array, axis: int, epsilon: float, stash_type: int) -> tuple[Array, Array]:
    """The result, and the inverse of the root mean square."""
    _check_spread(x, scale=scale)
    data = _stashed(x, stash_type)
    squares = _stashed(data * data, stash_type)  # In float16 these overflow, which is a fault worth showing.
    inverse = 1 / namespace(x).sqrt(average(squares, tuple(range(axis, x.ndim))) + epsilon)
    y = data * inverse * widened(scale)
    return astype(y, dtype_of(scale)), astype(inverse, _stash_dtype(stash_type))


@kernel("RMSNormalization", RMS_NORM, since=23, raw=True)
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1) -> Array:
    return rms_norm_with_scale(x, scale, normal_axis(axis, x.ndim), epsilon, stash_type)[0]


@kernel("LpNormalization", NORM.but(axes=one_axis, accumulates=_lp_sums))
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    xp = namespace(x)
    norm = add_up(xp.abs(x) ** choose("p", p, (1, 2)), (normal_axis(axis, x.ndim),)) ** (1 / p)
    return xp.where(norm == 0, full(x, (), 0), x / norm)


@kernel("LRN", NORM)
def lrn(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    if size < 1:
        raise ValueError(f"size must be positive, not {size}")
    channels, before = _channels(x), (size - 1) // 2
    squares = full(x, (x.shape[0], channels + size - 1, *x.shape[2:]), 0)
    squares[:, before : before + channels] = x * x
    return x / (bias + alpha / size * sum(squares[:, i : i + channels] for i in range(size))) ** beta
