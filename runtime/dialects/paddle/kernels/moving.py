"""Ops that hand values on: assignments, the choice between branches, lists and tensor arrays.

An array that nothing has written to yet arrives as None.
"""

from typing import Any

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import op
from opstep.runtime.dialects.paddle.kernels.shape import concat, stack
from opstep.runtime.ops.declarations import COPY, IDENTITY, Semantics
from opstep.runtime.ops.failures import IndexOutOfRange
from opstep.runtime.values.device import Array
from opstep.runtime.values.sequences import appended
from opstep.runtime.values.tensor import Tensor, Value, describe, wrap

Values = tuple[Value, ...]

_ITEM = COPY.but(indexes=True, roles={"indices": ("I", "i")})
_WRITE = _ITEM.but(copies=False)


@op("paddle.assign|share_data(X?)", "pd_op.assign|share_data(x)", means=IDENTITY, moves=True)
@op("pd_op.assign_out(x, output?)", means=IDENTITY.but(elementwise=False), moves=True)
def assign(x: Value, output: Value = None) -> Values:
    return (x,)


@op("paddle.select_input(X*?, Mask)", means=_ITEM.but(roles={"indices": "Mask"}), moves=True)
def select_input(choices: Value, mask: Value) -> Values:
    return (_items(choices)[_index(mask, len(_items(choices)))],)


@op("builtin.combine(x*?)", means=COPY, moves=True)
def combine(items: Value) -> Values:
    return (_items(items),)


@op("builtin.split(x)", means=COPY, moves=True)
def unpack(items: Value) -> Values:
    return _items(items)


@op("pd_op.create_array()", means=Semantics(family="data"), moves=True)
def create_array(*, dtype: str) -> Values:
    return ((),)


@op("pd_op.array_write(array?, x, i)", means=_WRITE.but(roles={"updates": "x"}), moves=True)
def array_write(array: Value, x: Value, i: Value) -> Values:
    items = _items(array)
    index = _index(i, len(items) + (1 << 16))  # Paddle leaves a gap before a later index. This bounds it.
    if index == len(items) and isinstance(x, Tensor):
        return (appended(items, x),)
    return ((*items[:index], *[None] * (index - len(items)), x, *items[index + 1 :]),)


@op("paddle.write_to_array(X, I, Out?)", means=_WRITE.but(roles={"data": "Out", "updates": "X"}), moves=True)
def write_to_array(x: Value, i: Value, array: Value) -> Values:
    return array_write(array, x, i)


@op("paddle.read_from_array(X?, I)", "pd_op.array_read(array, i)", means=_ITEM, moves=True)
def array_read(array: Value, i: Value) -> Values:
    index = _index(i, len(_items(array)))
    if (item := _items(array)[index]) is None:
        raise ValueError(f"nothing was written at index {index}")
    return (item,)


@op("paddle.lod_array_length(X?)", "pd_op.array_length(x)", means=Semantics(family="data"), moves=True)
def array_length(array: Value) -> Values:
    return (wrap(np.array([len(_items(array))], np.int64)),)


@op(
    "paddle.tensor_array_to_tensor(X?) -> Out, OutIndex",
    "pd_op.array_to_tensor(x) -> out, out_index",
    means=COPY,
    lod=None,
)
def array_to_tensor(array: list[Array] | None, *, axis: int = 0, use_stack: bool = False) -> tuple[Array, Any]:
    if not array or any(item is None for item in array):
        raise ValueError("the array is empty, or has a gap")
    joined = stack(array, axis=axis) if use_stack else concat(array, axis=axis)
    return joined, np.array([item.shape[axis] if axis < item.ndim else 1 for item in array], np.int32)


def _items(value: Value) -> Values:
    if value is not None and not isinstance(value, tuple):
        raise ValueError(f"a list of tensors is needed, got {describe(value)}")
    return value or ()


def _index(value: Value, limit: int) -> int:
    if not isinstance(value, Tensor) or value.size != 1:
        raise ValueError(f"the index must have one element, got {describe(value)}")
    if not 0 <= (index := int(value.numpy().item())) < limit:
        message = f"the index must be at least 0 and below {limit:,}, got {index}"
        raise IndexOutOfRange(message, (), (), index, limit)
    return index
