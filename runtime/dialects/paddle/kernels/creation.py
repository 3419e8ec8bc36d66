"""Ops that make a tensor from numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels.generators import range_
from opstep.runtime.dialects.paddle.kernels.declare import named_dtype, number, numbers, op
from opstep.runtime.ops.declarations import Semantics, axis_of
from opstep.runtime.primitives.arrays import counts, dtype_of, full, normal_axis, scalar
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import INTS

_HOST = np.zeros(())
_FILL = Semantics(family="shape", fills=True, roles={"data": (), "sizes": "shape"})


@op("pd_op.full()", means=_FILL, raw=True, lod=None)
def filled(*, shape: Sequence[int], value: Any, dtype: int | str) -> Array:
    return full(_HOST, counts(shape, "sizes"), np.array(value).astype(named_dtype(dtype)), named_dtype(dtype))


@op(
    "paddle.fill_constant(ShapeTensor?, ShapeTensorList*?, ValueTensor?)",
    means=_FILL.but(roles={"sizes": ("ShapeTensor", "ShapeTensorList", "shape"), "value": ("ValueTensor", "value")}),
    raw=True,
    lod=None,
    host_inputs=("sizes", "each_size", "given"),
)
def fill_constant(
    sizes: Any,
    each_size: Any,
    given: Any,
    *,
    shape: Any = (),
    value: Any = 0,
    str_value: str = "",
    dtype: int | str = 5,
) -> Array:
    if str_value:  # `value` may be a float32, which cannot hold every integer.
        value = int(str_value) if named_dtype(dtype) in INTS and str_value.lstrip("-").isdigit() else float(str_value)
    return filled(shape=numbers(sizes, each_size, shape), value=number(given, value), dtype=dtype)


@op("pd_op.full_with_tensor(value, shape)", means=_FILL, raw=True, lod=None, host_inputs=("value", "shape"))
def full_with_tensor(value: Any, shape: Any, *, dtype: str) -> Array:
    return filled(shape=numbers(shape), value=number(value, None), dtype=dtype)


@op("pd_op.full_int_array()", means=_FILL, raw=True, lod=None)
def full_int_array(*, value: Sequence[int], dtype: str = "int64") -> HostArray:
    return np.array(value, named_dtype(dtype))


@op(
    "paddle.fill_any_like|fill_zeros_like(X)",
    "pd_op.full_like(x, value)",
    means=_FILL.but(roles={"like": ("X", "x")}, source_axis=lambda operands, axis: axis_of(operands, "like", axis)),
    raw=True,
    host_inputs=("given",),
)
def full_like(x: Array, given: Any = None, *, value: Any = 0, dtype: int | str = -1) -> Array:
    wanted = named_dtype(dtype, dtype_of(x))
    return full(x, x.shape, np.array(number(given, value)).astype(wanted).item(), wanted)


@op(
    "paddle.fill_constant_batch_size_like(Input, Input?.lod)",
    "pd_op.full_batch_size_like(input)",
    means=_FILL.but(roles={"like": ("Input", "input"), "sizes": ()}),
    raw=True,
    lod=None,
    host_inputs=("offsets",),
)
def fill_batch(
    x: Array,
    offsets: Any = None,
    *,
    shape: Sequence[int],
    value: Any = 0,
    str_value: str = "",
    dtype: int | str = 5,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Array:
    sizes = list(shape)
    sizes[normal_axis(output_dim_idx, len(sizes))] = x.shape[normal_axis(input_dim_idx, x.ndim)]
    if offsets is not None and input_dim_idx == 0:  # The batch is one of sequences.
        sizes[output_dim_idx] = len(offsets) - 1
    return fill_constant(None, None, None, shape=tuple(sizes), value=value, str_value=str_value, dtype=dtype)


@op("paddle.assign_value()", means=_FILL, raw=True, lod=None)  # No one attribute is its "value".
@op("pd_op.assign_value(output?)", means=_FILL.but(roles={"value": "values"}), raw=True, lod=None)
def assign_value(
    output: Array = None,
    *,
    shape: Sequence[int],
    dtype: int | str,
    values: Any = (),
    bool_values: Any = (),
    fp32_values: Any = (),
    fp64_values: Any = (),
    int32_values: Any = (),
    int64_values: Any = (),
) -> HostArray:
    given = values or bool_values or fp32_values or fp64_values or int32_values or int64_values
    return np.array(given).astype(named_dtype(dtype)).reshape(counts(shape, "sizes"))


@op(
    "paddle.range(Start, End, Step)",
    "pd_op.arange(start, end, step)",
    means=Semantics(
        family="shape",
        roles={"data": (), "starts": ("Start", "start"), "ends": ("End", "end"), "steps": ("Step", "step")},
    ),
    raw=True,
    lod=None,
    host_inputs=("start", "end", "step"),
)
def arange(start: Any, end: Any, step: Any, *, dtype: int | str = -1) -> Array:
    wanted = named_dtype(dtype, start.dtype)
    return range_(*(scalar(bound, "each bound").astype(wanted) for bound in (start, end, step)))
