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

LONG_SUM = 1 << 14
"""The layers of a network have no longer inner dimension. Past it, BLAS can be off by over 5e-5 on positive data."""
_PIECE = 512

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


def long_product(a: Array, b: Array, longest: int = LONG_SUM) -> Array:
    """`product`, in halves where BLAS would keep too long a running sum in float32."""
    depth = a.shape[-1]
    if depth <= longest or dtype_of(a) != _FLOAT32:
        return product(a, b)
    halves = slice(depth // 2), slice(depth // 2, None)
    first, second = (long_product(a[..., part], _rows(b, part), _PIECE) for part in halves)
    return first + second


def _rows(b: Array, part: slice) -> Array:
    return b[..., part, :] if b.ndim > 1 else b[part]


def product_shape(a: Array, b: Array) -> tuple[int, ...]:
    return (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@singledispatch
def contract(first: Array, others: Sequence[Array], equation: str) -> Array:
    operands = [first, *others]
    if first.dtype == _FLOAT32 and not _sums_in_blas(equation, operands):
        operands = [operand.astype(np.float64) for operand in operands]
    return np.einsum(equation, *operands, optimize=bool(others)).astype(first.dtype, copy=False)


def _sums_in_blas(equation: str, operands: Sequence[Array]) -> bool:
    """Whether NumPy leaves every sum to BLAS. Its own loops keep one running sum, which loses digits."""
    terms, arrow, output = equation.replace("...", "").partition("->")
    summed = [letter for letter in set(terms) - set(output) - {","} if arrow or terms.count(letter) > 1]
    return not summed or (
        len(operands) == 2 and all(term.count(letter) == 1 for letter in summed for term in terms.split(","))
    )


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
    terms = (convert(product(a[..., part], _rows(b, part)), _INT32) for part in parts)
    return functools.reduce(operator.iadd, terms)
