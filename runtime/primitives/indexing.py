"""Reading and writing at indices, and finding them."""

import itertools
from functools import singledispatch

import numpy as np

from opstep.runtime.ops.failures import IndexOutOfRange, Size, SizeMismatch
from opstep.runtime.primitives.arrays import along, any_true, astype, first_true, is_host, readable, to_host
from opstep.runtime.values.device import Array

REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def checked(given: Array, axis: int, length: int, component: int | None = None) -> Array:
    """Indices into an axis of this length, as int64 and counted from the front.

    With `component`, the last axis of what is given holds one index for each of several axes, and that one is taken.
    """
    indices = astype(given if component is None else given[..., component], "int64")
    if is_host(known := readable(indices)) and known.size and known.view(np.uint64).max() < length:
        return indices  # Seen as unsigned, a negative index is huge, so one pass rules out both.
    outside = (indices < -length) | (indices >= length)
    if any_true(outside):
        position = first_true(outside)
        index = int(to_host(indices[(*position, ...)]))
        if component is not None:
            position.append(component)
        where = f" at {position} of the indices" if position else ""
        message = f"index {index}{where} is out of range for axis {axis}, of size {length}"
        raise IndexOutOfRange(message, tuple(position), tuple(given.shape), index, length, axis)
    return indices % length if length else indices


@singledispatch
def take(x: Array, indices: Array, axis: int) -> Array:
    """The slices at a vector of indices, all of them in range and none negative."""
    return x.take(indices, axis)


@singledispatch
def take_along(x: Array, indices: Array, axis: int) -> Array:
    """The elements at indices that are in range and not negative. On other axes, both shapes are the same."""
    return np.take_along_axis(x, indices, axis)


@singledispatch
def put_rows(rows: Array, indices: Array, updates: Array, reduction: str) -> Array:
    """A copy of `rows` with `updates[i]` written to, or combined into, row `indices[i]`."""
    result = rows.copy()
    if reduction == "none":
        result[indices] = updates
    else:
        REDUCTIONS[reduction].at(result, indices, updates)
    return result


@singledispatch
def true_positions(mask: Array) -> Array:
    """The coordinates of each True, as int64[rank, count]. A device has to report the count."""
    return np.array(mask.nonzero(), np.int64)


@singledispatch
def sorting_order(x: Array, axis: int, descending: bool) -> Array:
    """The indices that sort an axis. Equal elements keep their order, and NaN counts as the largest."""
    if not descending:
        return np.argsort(x, axis=axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis=axis, stable=True), axis)


@singledispatch
def strided(x: Array, slices: tuple[slice, ...]) -> Array:
    """`x[slices]`, with one slice for each axis, whose steps may be negative."""
    return x[(*slices, ...)]


def cut(x: Array, sizes: list[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis]:
        message = f"the sizes must add up to {x.shape[axis]}, the size of axis {axis}, got {sizes}"
        raise SizeMismatch(message, [Size(x.shape, axis)])
    edges = itertools.accumulate(sizes, initial=0)
    return [x[along(axis, slice(start, stop))] for start, stop in itertools.pairwise(edges)]
