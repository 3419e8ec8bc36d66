"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.ops.declarations import (
    Axes,
    InputAxis,
    Semantics,
    listed_axes,
    one_axis,
    plain_values,
    result_itself,
    same_axis,
    squares,
    sums_of,
)
from opstep.runtime.ops.failures import Size, SizeMismatch
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import along, astype, dtype_of, full, ints, namespace, normal_axis, scalar
from opstep.runtime.primitives.indexing import sorting_order, take_along
from opstep.runtime.primitives.reductions import add_up, average, running_total
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import INTS

Reducer: TypeAlias = Callable[[Array, Axes], Array]
"""Reduces over the axes, which may be none at all, and keeps them with size 1."""


def _reduced_axes(operands: Operands) -> Axes | None:
    if operands.attribute("noop_with_empty_axes") and not operands.numbers("axes"):
        return ()
    return listed_axes(operands)


def _remaining_source(operands: Operands, axis: int) -> InputAxis | None:
    reduced = _reduced_axes(operands)
    if reduced is None:
        return None
    if operands.attribute("keepdims"):
        return None if axis in reduced else same_axis(operands, axis)
    remaining = [each for each in range(len(operands.shape("data") or ())) if each not in reduced]
    return same_axis(operands, remaining[axis])


def _summing(terms: Callable[[HostArray, Axes], HostArray]) -> Semantics:
    return _REDUCE.but(accumulates=sums_of(terms, _reduced_axes))


_REDUCE = Semantics(family="pool", roles={"axes": (1, "axes")}, axes=_reduced_axes, source_axis=_remaining_source)
_CHOICE = Semantics(family="pool", decides=True, axes=one_axis)
_RUNNING = Semantics(roles={"axis": 1}, axes=one_axis, source_axis=same_axis)


def reduction(op_type: str, semantics: Semantics) -> Callable[[Reducer], Reducer]:
    """Register a Reduce op. Its axes were an attribute in older opsets, and one signature takes both forms."""

    def register(reducer: Reducer) -> Reducer:
        @kernel(op_type, semantics, host_inputs=("axes",))
        def reduce(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
            chosen = () if axes is None else _distinct(x.ndim, *ints(axes))
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.ndim))
            y = reducer(x, chosen)
            return y if keepdims else y.reshape([n for axis, n in enumerate(x.shape) if axis not in chosen])

        return reducer

    return register


@lru_cache(maxsize=256)
def _distinct(rank: int, *axes: int) -> Axes:
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


def _kept(shape: Sequence[int], axes: Axes) -> list[int]:
    return [1 if axis in axes else n for axis, n in enumerate(shape)]


def _in_floats(reducer: Reducer) -> Reducer:
    """Let a reducer that needs real numbers take integers, and truncate its result."""

    def reduce(x: Array, axes: Axes) -> Array:
        dtype = dtype_of(x)
        return astype(reducer(astype(x, "float64"), axes), dtype) if dtype in INTS else reducer(x, axes)

    return reduce


@reduction("ReduceSum", _summing(plain_values))
def total(x: Array, axes: Axes) -> Array:
    return add_up(x, axes) if axes else x


@reduction("ReduceProd", _REDUCE)
def product(x: Array, axes: Axes) -> Array:
    for axis in axes:
        x = namespace(x).prod(x, axis=axis, dtype=x.dtype, keepdims=True)
    return x


@reduction("ReduceMean", _summing(plain_values))
def mean(x: Array, axes: Axes) -> Array:
    if dtype_of(x) not in INTS:
        return average(x, axes)
    count = max(math.prod([x.shape[axis] for axis in axes]), 1)
    wide = total(x if dtype_of(x).itemsize == 8 else astype(x, "int64"), axes)
    return astype((wide - namespace(x).fmod(wide, count)) // count, dtype_of(x))


@reduction("ReduceMax", _REDUCE.but(copies=True))
def maximum(x: Array, axes: Axes) -> Array:
    return _extreme(x, axes, "max")


@reduction("ReduceMin", _REDUCE.but(copies=True))
def minimum(x: Array, axes: Axes) -> Array:
    return _extreme(x, axes, "min")


def _extreme(x: Array, axes: Axes, name: str) -> Array:
    if 0 not in x.shape:
        return getattr(namespace(x), name)(x, axis=axes, keepdims=True) if axes else x
    dtype = dtype_of(x)
    ends: tuple[Any, Any] = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    if dtype in INTS:
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    return full(x, _kept(x.shape, axes), ends[name == "min"])


@reduction("ReduceL1", _REDUCE.but(accumulates=result_itself))
def l1_norm(x: Array, axes: Axes) -> Array:
    return total(namespace(x).abs(x), axes)


@reduction("ReduceSumSquare", _summing(squares))
def sum_of_squares(x: Array, axes: Axes) -> Array:
    return total(x * x, axes)


@reduction("ReduceL2", _summing(squares))
@_in_floats
def l2_norm(x: Array, axes: Axes) -> Array:
    return namespace(x).sqrt(total(x * x, axes))


@reduction("ReduceLogSum", _summing(plain_values).but(pole=True))
@_in_floats
def log_sum(x: Array, axes: Axes) -> Array:
    return namespace(x).log(total(x, axes))


@reduction("ReduceLogSumExp", _REDUCE)
@_in_floats
def log_sum_exp(x: Array, axes: Axes) -> Array:
    xp = namespace(x)
    peak = maximum(x, axes)
    shift = xp.where(xp.isfinite(peak), peak, xp.zeros_like(peak))
    return xp.log(total(xp.exp(x - shift), axes)) + shift


def _position_of(name: str) -> Callable[..., Array]:
    def position(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        xp, axis = namespace(x), normal_axis(axis, x.ndim)
        if x.shape[axis] == 0:
            raise ValueError(f"axis {axis} must not be empty")
        found = getattr(xp, name)(xp.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        return astype(x.shape[axis] - 1 - found if select_last_index else found, "int64")

    return position


kernel("ArgMax", _CHOICE)(_position_of("argmax"))
kernel("ArgMin", _CHOICE)(_position_of("argmin"))


def _running(combine: Callable[[Array, int], Array], identity: int) -> Callable[..., Array]:
    def running(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
        xp, axis = namespace(x), normal_axis(int(scalar(axis, "axis")), x.ndim)
        y = combine(xp.flip(x, axis=axis) if reverse else x, axis)
        if exclusive and x.shape[axis]:
            y = xp.concat([full(x, _kept(x.shape, (axis,)), identity), y[along(axis, slice(-1))]], axis=axis)
        return xp.flip(y, axis=axis) if reverse else y

    return running


def _running_product(x: Array, axis: int) -> Array:
    return namespace(x).cumulative_prod(x, axis=axis, dtype=x.dtype)


kernel("CumSum", _RUNNING.but(accumulates=result_itself), host_inputs=("axis",))(_running(running_total, 0))
kernel("CumProd", _RUNNING, host_inputs=("axis",))(_running(_running_product, 1))


@kernel("TopK", _CHOICE.but(copies=True, roles={"amounts": (1, "k")}), host_inputs=("k",))
def top_k(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    # Without `sorted` any order will do, and so the sorted one does.
    axis, count = normal_axis(axis, x.ndim), int(scalar(np.asarray(k), "k"))
    if not 0 <= count <= x.shape[axis]:
        message = f"k must be between 0 and {x.shape[axis]}, the size of axis {axis}, got {count}"
        raise SizeMismatch(message, [Size(x.shape, axis)])
    order = sorting_order(x, axis, bool(largest))[along(axis, slice(count))]
    indices = namespace(x).asarray(astype(order, "int64"), copy=True)  # A view would keep the whole order alive.
    return take_along(x, indices, axis), indices
