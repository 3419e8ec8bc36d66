"""Softmax and its relatives."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opstep.runtime.dialects.onnx.kernels.reduce import add_up
from opstep.runtime.ops.declarations import (
    SOFTMAX,
    Semantics,
    from_axis_on,
)
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import arange, full, namespace, normal_axis, on_axis
from opstep.runtime.primitives.buffers import room
from opstep.runtime.values.device import Array


@functools.singledispatch
def softmax(x: Array, axis: int) -> Array:
    y = np.subtract(x, _peaks(x, axis), out=room(x))
    np.exp(y, out=y)
    y /= add_up(y, (axis,))
    return y


def _peaks(x: Array, axis: int) -> Array:
    if axis < x.ndim - 1:
        return x.max(axis=axis, keepdims=True)
    # This starts on each row sooner than `max` does.
    return np.maximum.reduceat(x.reshape(-1), np.arange(0, x.size, x.shape[-1])).reshape(*x.shape[:-1], 1)


def log_softmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    y = x - xp.max(x, axis=axis, keepdims=True)
    # The largest term is 1. Leaving it out of the sum keeps the digits of a logarithm near 0.
    largest = y == 0
    others = xp.sum(xp.where(largest, full(x, (), 0), xp.exp(y)), axis=axis, keepdims=True)
    y -= xp.log1p(others + (xp.sum(xp.astype(largest, x.dtype), axis=axis, keepdims=True) - 1))
    return y


def hardmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    places = on_axis(arange(x, x.shape[axis]), axis, x.ndim)
    return xp.astype(places == xp.argmax(x, axis=axis, keepdims=True), x.dtype)


def _register(op_type: str, semantics: Semantics, function: Callable[[Array, int], Array]) -> None:
    @kernel(op_type, semantics, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        axis = normal_axis(axis, x.ndim)
        return x if 0 in x.shape else function(x, axis)

    @kernel(op_type, semantics.but(axes=from_axis_on))
    def flattened(x: Array, *, axis: int = 1) -> Array:
        # Before opset 13, all dimensions from `axis` on are taken together.
        axis = normal_axis(axis, x.ndim)
        return along_axis(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


_register("Softmax", SOFTMAX, softmax)
_register("LogSoftmax", SOFTMAX, log_softmax)
_register("Hardmax", SOFTMAX.but(softmax=False, decides=True), hardmax)
