"""Activation functions that work element by element."""

import math

import numpy as np

from opstep.runtime.ops.declarations import ACTIVATION
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.activations import clamp, clamp_in_place, leak, logistic
from opstep.runtime.primitives.arrays import (
    astype,
    broadcast_shape,
    choose,
    dtype_of,
    is_host,
    library,
    namespace,
    scalar,
)
from opstep.runtime.primitives.buffers import room
from opstep.runtime.primitives.gaussian import error_function
from opstep.runtime.values.device import Array

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# Attributes are float32, and so are their defaults. It shows in a float64 result.
_HUNDREDTH, _FIFTH = float(np.float32(0.01)), float(np.float32(0.2))


@kernel("Sigmoid", ACTIVATION)
def sigmoid(x: Array) -> Array:
    return logistic(x)


@kernel("Relu", ACTIVATION)
def relu(x: Array) -> Array:
    return np.maximum(x, 0) if is_host(x) and x.size < 4096 else clamp(x, 0, None)


@kernel("Clip", ACTIVATION)
def clip_by_attributes(x: Array, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Array:
    return clamp(x, min, max)


@kernel("Clip", ACTIVATION, since=11)
def clip(x: Array, low: Array = None, high: Array = None) -> Array:
    if low is None and high is None:
        return x
    return clamp(x, None if low is None else scalar(low, "min"), None if high is None else scalar(high, "max"))


@kernel("LeakyRelu", ACTIVATION)
def leaky_relu(x: Array, *, alpha: float = _HUNDREDTH) -> Array:
    return leak(x, alpha)


@kernel("PRelu", ACTIVATION, since=7)
def prelu(x: Array, slope: Array) -> Array:
    if broadcast_shape(x.shape, slope.shape) != tuple(x.shape):
        raise ValueError("the slope must broadcast to the shape of the input")
    return namespace(x).where(x < 0, x * slope, x)


@kernel("ThresholdedRelu", ACTIVATION)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x > alpha, x, xp.zeros_like(x))


@kernel("Elu", ACTIVATION)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x < 0, alpha * xp.expm1(x), x)


@kernel("Selu", ACTIVATION)
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu", ACTIVATION)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x < 0, alpha * xp.expm1(x / alpha), x)


@kernel("HardSigmoid", ACTIVATION)
def hard_sigmoid(x: Array, *, alpha: float = _FIFTH, beta: float = 0.5) -> Array:
    y = library(x).multiply(x, alpha, out=room(x))
    y += beta
    return clamp_in_place(y, 0, 1)


@kernel("HardSwish", ACTIVATION)
def hard_swish(x: Array) -> Array:
    y = hard_sigmoid(x, alpha=1 / 6)
    y *= x
    return y


@kernel("Swish", ACTIVATION)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    y = logistic(x if alpha == 1 else x * alpha)
    y *= x
    return y


@kernel("Softplus", ACTIVATION)
def softplus(x: Array) -> Array:
    xp = namespace(x)
    return relu(x) + xp.log1p(xp.exp(-xp.abs(x)))


@kernel("Softsign", ACTIVATION)
def softsign(x: Array) -> Array:
    return x / (1 + namespace(x).abs(x))


@kernel("Mish", ACTIVATION)
def mish(x: Array) -> Array:
    return x * namespace(x).tanh(softplus(x))


@kernel("Shrink", ACTIVATION)
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    xp = namespace(x)
    y = x if dtype_of(x).kind == "f" else astype(x, "float64")
    return astype(xp.where(y < -lambd, y + bias, xp.where(y > lambd, y - bias, xp.zeros_like(y))), dtype_of(x))


@kernel("Erf", ACTIVATION, since=9)
def erf(x: Array) -> Array:
    return error_function(x)


@kernel("Gelu", ACTIVATION, since=20)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if choose("approximate", approximate, ("none", "tanh")) == "tanh":
        y = namespace(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        y = error_function(x * math.sqrt(0.5))
    y += 1
    y *= 0.5
    y *= x
    return y
