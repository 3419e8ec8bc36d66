"""Matrix products, in floats and in exact integers."""

import functools
import operator
from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from opstep.runtime.primitives.arrays import astype, broadcast_shape, dtype_of, is_host, readable
from opstep.runtime.primitives.buffers import empty
from opstep.runtime.primitives.conversion import convert
from opstep.runtime.values.device import Array

EXACT = 2**24
"""Up to here float32 holds every integer."""

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


@singledispatch
def product(a: Array, b: Array) -> Array:
    """`a @ b` for any element type."""
    if a.dtype.kind in "iu" and a.size and b.size:
        # BLAS has no integers, but float64 is as good while no sum can pass 2**53.
        largest = max(int(a.max()), -int(a.min())) * max(int(b.max()), -int(b.min()))
        if largest * a.shape[-1] < 2**53:
            return product(a.astype(np.float64), b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    if a.ndim < 2 or b.ndim < 2 or not a.size or not b.size:
        return a @ b
    y = empty(product_shape(a, b), np.promote_types(a.dtype, b.dtype))
    if b.ndim == 2:  # One large product is quicker than a batch of small ones.
        np.matmul(a.reshape(-1, a.shape[-1]), b, out=y.reshape(-1, b.shape[1]))
        return y
    return np.matmul(a, b, out=y)


def product_shape(a: Array, b: Array) -> tuple[int, ...]:
    return (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@singledispatch
def contract(first: Array, others: Sequence[Array], equation: str) -> Array:
    return np.einsum(equation, first, *others, optimize=bool(others)).astype(first.dtype, copy=False)


def centered(x: Array, zero: Array | None) -> tuple[Array, int]:
    """8-bit integers less their zero point, as float32, and a bound on their magnitude."""
    y = convert(x, _FLOAT32)
    if zero is None or (is_host(known := readable(zero)) and not known.any()):
        return y, 128 if dtype_of(x).kind == "i" else 255
    y -= astype(zero, np.float32)
    return y, 255


def exact_matmul(a: Array, b: Array, a_bound: int, b_bound: int) -> Array:
    """The int32 product of two results of `centered`. Neither BLAS nor CUDA multiplies integer matrices."""
    depth = EXACT // (a_bound * b_bound)
    # Real rows are mostly far from the bound, and then no sum can pass it at any depth.
    if a.shape[-1] <= depth or (
        is_host(known := readable(a)) and known.size and np.abs(known).sum(axis=-1).max() < EXACT // b_bound
    ):
        return convert(product(a, b), _INT32)
    parts = [slice(start, start + depth) for start in range(0, a.shape[-1], depth)]
    terms = (convert(product(a[..., part], b[..., part, :] if b.ndim > 1 else b[part]), _INT32) for part in parts)
    return functools.reduce(operator.iadd, terms)
