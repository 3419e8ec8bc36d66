"""Softmax and its relatives."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opstep.runtime.device import Array
from opstep.runtime.kernels.arrays import arange, full, namespace, normal_axis, on_axis
from opstep.runtime.kernels.buffers import pooled
from opstep.runtime.registry import kernel


@functools.singledispatch
def softmax(x: Array, axis: int) -> Array:
    y = pooled(np.subtract, x, x.max(axis=axis, keepdims=True))
    np.exp(y, out=y)
    y /= y.sum(axis=axis, keepdims=True)
    return y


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


def _register(op_type: str, function: Callable[[Array, int], Array]) -> None:
    @kernel(op_type, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        axis = normal_axis(axis, x.ndim)
        return x if 0 in x.shape else function(x, axis)

    @kernel(op_type)
    def flattened(x: Array, *, axis: int = 1) -> Array:
        # Before opset 13, all dimensions from `axis` on are taken together.
        axis = normal_axis(axis, x.ndim)
        return along_axis(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", hardmax)
