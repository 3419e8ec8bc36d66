"""Ops that read or write at indices that a tensor gives.

Indices are checked before anything is launched, since a failed assertion on a GPU ends its context.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.ops.declarations import COPY, GATHER, Semantics, axis_of, one_axis, same_axis
from opstep.runtime.ops.failures import SizeMismatch, differing
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    along,
    any_true,
    arange,
    astype,
    beside,
    check_fits,
    choose,
    dtype_of,
    full,
    is_host,
    namespace,
    normal_axis,
    on_axis,
    readable,
    scalar,
    size,
)
from opstep.runtime.primitives.indexing import REDUCTIONS, checked, put_rows, take, take_along, true_positions
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import INTS
from opstep.runtime.values.tensor import format_shape

_LOOKUP = COPY.but(indexes=True, roles={"indices": 1})
_SCATTER = Semantics(family="data", indexes=True, roles={"indices": 1, "updates": 2}, source_axis=same_axis)


@kernel("Gather", GATHER.but(roles={"indices": 1}), raw=True)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    if is_host(known := readable(indices)) and not known.ndim and -length <= (index := known.item()) < length:
        return x[along(axis, index) if axis else (index, ...)]
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if is_host(known) and known.size == 1 and -length <= (index := known.item()) < length:
        return x[along(axis, index)].reshape(shape)
    check_fits(x, shape)
    return take(x, checked(indices, axis, length).reshape(-1), axis).reshape(shape)


def _element_indices(x: Array, indices: Array, axis: int) -> Array:
    if indices.ndim != x.ndim or any(indices.shape[i] > n for i, n in enumerate(x.shape) if i != axis):
        raise ValueError(f"the indices must have the rank of the data, and be no larger on any axis but {axis}")
    return checked(indices, axis, x.shape[axis])


@kernel(
    "GatherElements",
    _LOOKUP.but(axes=one_axis, source_axis=lambda operands, axis: axis_of(operands, "indices", axis)),
    raw=True,
)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normal_axis(axis, x.ndim)
    indices = _element_indices(x, indices, axis)
    return take_along(x[tuple([slice(None if i == axis else n) for i, n in enumerate(indices.shape)])], indices, axis)


def _rows(x: Array, indices: Array, batch_dims: int) -> tuple[Array, Array, tuple[int, ...]]:
    """`x` as a matrix, the row that each tuple of indices names, and the shape of all those rows together."""
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the indices must have the data's first {batch_dims} sizes, and at least one more axis")
    depth = batch_dims + indices.shape[-1]
    if depth > x.ndim:
        raise ValueError(f"an index can have {x.ndim - batch_dims} components at most, got {indices.shape[-1]}")
    shape = (*indices.shape[:-1], *x.shape[depth:])
    check_fits(x, shape)
    rows = x.reshape((math.prod(x.shape[:depth]), math.prod(x.shape[depth:])))
    indices = readable(indices)
    if is_host(indices) and indices.size and not batch_dims:
        with contextlib.suppress(ValueError):  # An index is negative or out of range.
            return rows, beside(x, np.ravel_multi_index(tuple(indices.reshape(-1, depth).T), x.shape[:depth])), shape
    batches = arange(indices, math.prod(x.shape[:batch_dims]))
    batches = batches.reshape((*x.shape[:batch_dims], *[1] * (indices.ndim - 1 - batch_dims)))
    row = batches if indices.shape[-1] else namespace(indices).broadcast_to(batches, indices.shape[:-1])
    for component, axis in enumerate(range(batch_dims, depth)):
        row = row * x.shape[axis] + checked(indices, axis, x.shape[axis], component)
    return rows, beside(x, row.reshape(-1)), shape


@kernel("GatherND", _LOOKUP, raw=True)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    rows, chosen, shape = _rows(x, indices, batch_dims)
    return take(rows, chosen, 0).reshape(shape)


@kernel("ScatterND", _SCATTER)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    rows, chosen, shape = _rows(x, indices, 0)
    _check_updates(updates, shape)
    return _scatter(rows, chosen, updates.reshape((size(chosen), rows.shape[1])), reduction).reshape(x.shape)


@kernel("Scatter", _SCATTER.but(axes=one_axis))
@kernel("ScatterElements", _SCATTER.but(axes=one_axis))
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    axis = normal_axis(axis, x.ndim)
    indices = _element_indices(x, indices, axis)
    _check_updates(updates, indices.shape)
    flat: Array = 0
    for i, length in enumerate(x.shape):
        flat = flat * length + (indices if i == axis else on_axis(arange(x, indices.shape[i]), i, x.ndim))
    return _scatter(x.reshape(-1), flat.reshape(-1), updates.reshape(-1), reduction).reshape(x.shape)


def _check_updates(updates: Array, shape: Sequence[int]) -> None:
    if tuple(updates.shape) != tuple(shape):
        message = f"the updates must have shape {format_shape(shape)}, got {format_shape(updates.shape)}"
        raise SizeMismatch(message, differing(updates.shape, shape))


def _scatter(rows: Array, indices: Array, updates: Array, reduction: str) -> Array:
    if choose("reduction", reduction, ("none", *REDUCTIONS, "mean")) != "mean":
        return put_rows(rows, indices, updates, reduction)
    dtype = dtype_of(rows)
    if dtype.kind not in "iuf":
        raise ValueError(f'the reduction "mean" needs real numbers, got {dtype}')
    ones = full(indices, rows.shape[:1], 1), full(indices, indices.shape, 1)
    count = on_axis(put_rows(ones[0], indices, ones[1], "add"), 0, rows.ndim)
    # The mean always fits the dtype and the sum may not, so each term is divided first.
    if dtype not in INTS:
        terms = astype(rows, "float64") / count, astype(updates, "float64") / take(count, indices, 0)
        return astype(put_rows(terms[0], indices, terms[1], "add"), dtype)
    wide = dtype if dtype.itemsize == 8 else "int64"
    rows, updates, count = astype(rows, wide), astype(updates, wide), astype(count, wide)
    shares = take(count, indices, 0)
    whole = put_rows(rows // count, indices, updates // shares, "add")
    return astype(whole + put_rows(rows % count, indices, updates % shares, "add") // count, dtype)


@kernel("NonZero", Semantics(family="data", decides=True))
def non_zero(x: Array) -> Array:
    mask = x != "" if dtype_of(x).kind == "O" else x != 0
    return true_positions(mask) if x.ndim else true_positions(namespace(x).reshape(mask, (1,)))[:0]


@kernel("Compress", COPY.but(roles={"condition": 1}), raw=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise ValueError(f"the condition must have rank 1, got rank {condition.ndim}")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    length = x.shape[axis]
    if size(condition) > length and any_true(condition[length:]):
        raise IndexError(f"the condition selects elements past the {length} of axis {axis}")
    return take(x, true_positions(condition)[0], axis)


@kernel("OneHot", Semantics(family="data", roles={"amounts": 1}), raw=True, host_inputs=("depth",))
def one_hot_from_zero(indices: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    axis, classes = normal_axis(axis, indices.ndim + 1), int(scalar(depth, "depth"))
    if classes < 1 or size(values) != 2:
        raise ValueError(f"needs a positive depth and 2 values, got depth {classes} and {size(values)} values")
    before, after = indices.shape[:axis], indices.shape[axis:]
    check_fits(values, (*before, classes, *after))
    labels = on_axis(arange(indices, classes), axis, indices.ndim + 1)
    hot = astype(indices, "int64").reshape((*before, 1, *after)) == labels
    return namespace(values).where(hot, values.reshape(2)[1:], values.reshape(2)[:1])


@kernel("OneHot", Semantics(family="data", roles={"amounts": 1}), since=11, raw=True, host_inputs=("depth",))
def one_hot(indices: Array, depth: Any, values: Array, *, axis: int = -1) -> Array:
    indices = astype(indices, "int64")
    return one_hot_from_zero(indices + (indices < 0) * int(scalar(depth, "depth")), depth, values, axis=axis)


@kernel("ReverseSequence", COPY.but(source_axis=same_axis), raw=True, host_inputs=("lengths",))
def reverse_sequence(x: Array, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"needs rank 2 or more, and 0 and 1 as its axes, got {batch_axis} and {time_axis}")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"needs {batch} lengths between 0 and {steps}, got {lengths}")
    time, ends = on_axis(np.arange(steps), time_axis, x.ndim), on_axis(lengths, batch_axis, x.ndim)
    sources = beside(x, np.where(time < ends, ends - 1 - time, time))
    return take_along(x, namespace(x).broadcast_to(sources, x.shape), time_axis)


@kernel("Unique", Semantics(family="data", decides=True), host_only=True)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    # Ranks stand in for the elements, because NumPy cannot compare slices of strings.
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, count = np.unique(keys, True, True, True, axis=axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first)
        first, inverse, count = first[order], np.argsort(order)[inverse], count[order]
    return x.take(first, axis), *(part.reshape(-1).astype(np.int64) for part in (first, inverse, count))
