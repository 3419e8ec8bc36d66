"""Reductions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import named_dtype, number, numbers, onnx_kernel, op
from opstep.runtime.ops.declarations import (
    Axes,
    InputAxis,
    Semantics,
    listed_axes,
    one_axis,
    plain_values,
    result_itself,
    same_axis,
    sums_of,
)
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import astype, dtype_of
from opstep.runtime.values.device import Array


def _reduced_axes(operands: Operands) -> Axes | None:
    if operands.attribute("reduce_all") or operands.attribute("flatten"):
        shape = operands.shape("data")
        return None if shape is None else tuple(range(len(shape)))
    return listed_axes(operands)


def _remaining_source(operands: Operands, axis: int) -> InputAxis | None:
    reduced = _reduced_axes(operands)
    if reduced is None:
        return None
    if any(map(operands.attribute, ("keep_dim", "keepdim", "keepdims"))):
        return None if axis in reduced else same_axis(operands, axis)
    remaining = [each for each in range(len(operands.shape("data") or ())) if each not in reduced]
    return same_axis(operands, remaining[axis])


_REDUCE = Semantics(family="pool", roles={"axes": ("dim", "axis")}, axes=_reduced_axes, source_axis=_remaining_source)
_SUMMING = _REDUCE.but(accumulates=sums_of(plain_values, _reduced_axes))


def _register(name: str, means: Semantics, reducer: Callable[..., Array]) -> None:
    @op(f"pd_op.{name}(x, axis?)", means=means, lod=None, host_inputs=("given",))
    def reduce(
        x: Array,
        given: Any = None,
        *,
        axis: Sequence[int] = (),
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: int | str = -1,
    ) -> Array:
        counted = name == "sum" and dtype_of(x) in (np.bool, np.int32)
        x = astype(x, named_dtype(dtype, np.int64 if counted else dtype_of(x)))
        return reducer(x, [] if reduce_all or not x.ndim else numbers(given, axis), keepdims=keepdim)

    @op(f"paddle.reduce_{name}(X)", means=means, lod=None)
    def reduce_dim(
        x: Array,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
        in_dtype: int = -1,
        out_dtype: int = -1,
    ) -> Array:
        return reduce(x, axis=dim, keepdim=keep_dim, reduce_all=reduce_all, dtype=out_dtype)


def _of_truths(reducer: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, keepdims: reducer(astype(x, bool), axes, keepdims=keepdims)


_register("sum", _SUMMING, onnx_kernel("ReduceSum"))
_register("mean", _SUMMING, onnx_kernel("ReduceMean"))
_register("max", _REDUCE.but(copies=True), onnx_kernel("ReduceMax"))
_register("min", _REDUCE.but(copies=True), onnx_kernel("ReduceMin"))
_register("prod", _REDUCE, onnx_kernel("ReduceProd"))
_register("any", _REDUCE, _of_truths(onnx_kernel("ReduceMax")))
_register("all", _REDUCE, _of_truths(onnx_kernel("ReduceMin")))


def _register_position(name: str, finder: Callable[..., Array]) -> None:
    @op(
        f"paddle.arg_{name}(X)",
        f"pd_op.arg{name}(x, axis)",
        means=_REDUCE.but(decides=True),
        lod=None,
        host_inputs=("given",),
    )
    def position(
        x: Array,
        given: Any = None,
        *,
        axis: int = 0,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: int | str = -1,
    ) -> Array:
        if flatten:
            found = finder(x.reshape(-1), axis=0).reshape((1,) * x.ndim if keepdims else ())
        else:
            found = finder(x, axis=int(number(given, axis)), keepdims=keepdims)
        return astype(found, named_dtype(dtype, np.int64))


_register_position("max", onnx_kernel("ArgMax"))
_register_position("min", onnx_kernel("ArgMin"))


def _running_axes(operands: Operands) -> Axes | None:
    return _reduced_axes(operands) if operands.attribute("flatten") else one_axis(operands)


@op(
    "paddle.cumsum(X)",
    "pd_op.cumsum(x, axis)",
    means=Semantics(axes=_running_axes, accumulates=result_itself),
    host_inputs=("given",),
)
def cumsum(
    x: Array,
    given: Any = None,
    *,
    axis: int = -1,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Array:
    running = functools.partial(onnx_kernel("CumSum"), exclusive=exclusive, reverse=reverse)
    if flatten:
        return running(x.reshape(-1), np.array(0))
    return running(x if x.ndim else x.reshape(1), np.array(number(given, axis))).reshape(x.shape)
