"""Reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import named_dtype, number, numbers, onnx_kernel, op
from opstep.runtime.primitives.arrays import astype, dtype_of
from opstep.runtime.values.device import Array


def _register(name: str, reducer: Callable[..., Array]) -> None:
    @op(f"pd_op.{name}(x, axis?)", lod=None, host_inputs=("given",))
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

    @op(f"paddle.reduce_{name}(X)", lod=None)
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


for _name in ("Sum", "Mean", "Max", "Min", "Prod"):
    _register(_name.lower(), onnx_kernel(f"Reduce{_name}"))


def _position(finder: Callable[..., Array]) -> Callable[..., Array]:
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

    return position


op("paddle.arg_max(X)", "pd_op.argmax(x, axis)", lod=None, host_inputs=("given",))(_position(onnx_kernel("ArgMax")))
op("paddle.arg_min(X)", "pd_op.argmin(x, axis)", lod=None, host_inputs=("given",))(_position(onnx_kernel("ArgMin")))
