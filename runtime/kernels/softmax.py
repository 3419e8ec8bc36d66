"""Softmax and its relatives."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opstep.runtime.device import Array
from opstep.runtime.kernels.arrays import namespace
from opstep.runtime.registry import kernel


@functools.singledispatch
def softmax(x: Array, axis: int) -> Array:
    y = x - x.max(axis=axis, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis=axis, keepdims=True)
    return y


@functools.singledispatch
def log_softmax(x: Array, axis: int) -> Array:
    y = x - x.max(axis=axis, keepdims=True)
    # The largest term is 1. Summing without it keeps the digits of a logarithm near 0.
    terms = np.exp(y)
    np.put_along_axis(terms, y.argmax(axis=axis, keepdims=True), 0, axis)
    y -= np.log1p(terms.sum(axis=axis, keepdims=True) + y.max(axis=axis, keepdims=True))
    return y


def hardmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    places = xp.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return xp.astype(places == xp.argmax(x, axis=axis, keepdims=True), x.dtype)


def _register(op_type: str, function: Callable[[Array, int], Array]) -> None:
    @kernel(op_type, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        axis = normalize_axis_index(axis, x.ndim)
        return x if 0 in x.shape else function(x, axis)

    @kernel(op_type)
    def flattened(x: Array, *, axis: int = 1) -> Array:
        # Before opset 13, all dimensions from `axis` on are taken together.
        axis = normalize_axis_index(axis, x.ndim)
        return along_axis(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", hardmax)
