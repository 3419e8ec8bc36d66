"""Activation functions that each library computes in its own way."""

from functools import singledispatch

import numpy as np

from opstep.runtime.primitives.arrays import full, namespace
from opstep.runtime.primitives.buffers import room
from opstep.runtime.primitives.reductions import add_up
from opstep.runtime.values.device import Array


@singledispatch
def clamp_in_place(x: Array, low: float, high: float) -> Array:
    """Clamp an array that the caller made, without making another."""
    return x.clip(low, high, out=x if x.ndim else None)


@singledispatch
def clamp(x: Array, low: Array, high: Array) -> Array:
    """Each bound is a number, a 0-d array, or None."""
    if x.dtype.kind == "f":  # With one bound NumPy takes a maximum or a minimum, which is twice as slow.
        low, high = -np.inf if low is None else low, np.inf if high is None else high
    return x.clip(low, high, out=room(x))


@singledispatch
def logistic(x: Array) -> Array:
    y = np.asarray(np.negative(x, out=room(x)))
    np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y)


@singledispatch
def leak(x: Array, alpha: float) -> Array:
    if not 0 < alpha <= 1:
        return np.where(x < 0, x * alpha, x)
    # `where` stalls on signs that it cannot predict, and `maximum` does not.
    out = room(x)
    return np.maximum(x, np.multiply(x, alpha, out=out), out=out)


@singledispatch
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
    others = add_up(xp.where(largest, full(x, (), 0), xp.exp(y)), (axis,))
    y -= xp.log1p(others + (add_up(xp.astype(largest, x.dtype), (axis,)) - 1))
    return y
