"""Sums, means, and the normalisations that are built on them."""

import math
from functools import cache, singledispatch

import numpy as np

from opstep.runtime.ops.declarations import Axes
from opstep.runtime.primitives.arrays import library, namespace, on_axis
from opstep.runtime.primitives.buffers import room
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import DType

FEW_TERMS = 16
"""A running sum of this many float32 numbers is off by less than 5e-7 of their total size."""

SHORT_ROW = 1024
"""Up to this length BLAS, which sums in many lanes, is as exact as NumPy's pairwise sum and starts much sooner."""


@singledispatch
def add_up(x: Array, axes: Axes) -> Array:
    """The sum over some axes, which are kept with size 1. Every sum of floats in a kernel should be this one."""
    if axes == (x.ndim - 1,) and x.dtype.char in "fd" and x.shape[-1] <= SHORT_ROW and x.strides[-1] == x.itemsize:
        return np.vecdot(x, _ones(x.dtype)[: x.shape[-1]])[..., None]
    if x.dtype.char == "f" and not _sums_well(x, axes):
        return np.add.reduce(x, axes, np.float64, keepdims=True).astype(x.dtype)
    return np.add.reduce(x, axes, x.dtype, keepdims=True)


def _sums_well(x: Array, axes: Axes) -> bool:
    """NumPy adds in pairs only along neighbours in memory. Elsewhere it keeps one running sum, which loses digits."""
    if math.prod([x.shape[axis] for axis in axes]) <= FEW_TERMS:
        return True
    return bool(x.flags.c_contiguous) and axes == tuple(range(x.ndim - len(axes), x.ndim))


@singledispatch
def running_total(x: Array, axis: int) -> Array:
    """For each element, the sum up to it along the axis."""
    return np.cumsum(x, axis, np.float64 if x.dtype.char == "f" else x.dtype).astype(x.dtype, copy=False)


@cache
def _ones(dtype: DType) -> Array:
    return np.ones(SHORT_ROW, dtype)


def average(x: Array, axes: Axes) -> Array:
    """The mean of floats over some axes, which are kept with size 1."""
    return add_up(x, axes) / math.prod([x.shape[axis] for axis in axes]) if axes else x


@singledispatch
def standardize(rows: Array, epsilon: float) -> tuple[Array, Array, Array]:
    """A new matrix whose rows have mean 0 and variance 1, and columns of the means and inverse deviations."""
    mean = average(rows, (1,))
    y = library(rows).subtract(rows, mean, out=room(rows))
    inverse = 1 / namespace(y).sqrt(average(y * y, (1,)) + epsilon)
    y *= inverse
    return y, mean, inverse


@singledispatch
def normalize_channels(x: Array, scale: Array, bias: Array, mean: Array, var: Array, epsilon: float) -> Array:
    """Batch normalisation of [N, C, ...] with the given statistics."""
    y = np.subtract(x, on_axis(mean, 1, x.ndim), out=room(x))
    y *= on_axis(scale / namespace(x).sqrt(var + epsilon), 1, x.ndim)
    y += on_axis(bias, 1, x.ndim)
    return y
