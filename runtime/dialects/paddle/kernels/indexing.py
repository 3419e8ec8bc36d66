"""Ops that read at indices that a tensor gives, and ops that find such indices."""

from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import indexing, reduce, shape
from opstep.runtime.dialects.paddle.kernels.declare import number, op
from opstep.runtime.ops.declarations import (
    COPY,
    GATHER,
    InputAxis,
    Semantics,
    axis_of,
    gathered_source,
    one_axis,
    same_axis,
)
from opstep.runtime.ops.failures import IndexOutOfRange
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import (
    any_true,
    astype,
    check_broadcast,
    first_true,
    full,
    namespace,
    normal_axis,
    to_host,
)
from opstep.runtime.primitives.indexing import take, true_positions
from opstep.runtime.values.device import Array

_INDEXED = COPY.but(indexes=True, roles={"indices": ("Index", "index", "indices")})
_SORTED = Semantics(family="pool", decides=True, copies=True, axes=one_axis)


def _gathered_source(operands: Operands, axis: int) -> InputAxis | None:
    """A column of indices counts as a vector."""
    if len(operands.shape("indices") or ()) < 2:
        return gathered_source(operands, axis)
    return axis_of(operands, "indices", 0) if one_axis(operands) == (axis,) else same_axis(operands, axis)


@op(
    "paddle.gather(X, Index, Axis?)",
    "pd_op.gather(x, index, axis)",
    means=GATHER.but(roles={"indices": ("Index", "index"), "axis": ("Axis", "axis")}, source_axis=_gathered_source),
    raw=True,
    lod=None,
    host_inputs=("given",),
)
def gather(x: Array, index: Array, given: Any = None, *, axis: int = 0, overwrite: bool = True) -> Array:
    rows = index.reshape(-1) if index.ndim == 2 and index.shape[1] == 1 else index
    return indexing.gather(x, rows, axis=int(number(given, axis)))


def _looked_up_source(operands: Operands, axis: int) -> InputAxis | None:
    """The first lookup_table drops the last axis of its ids, which has size 1."""
    if axis == len(operands.shape("indices") or ()) - 1:
        return axis_of(operands, "data", 1)
    return axis_of(operands, "indices", axis)


_LOOKUP = GATHER.but(roles={"data": ("W", "weight"), "indices": ("Ids", "x")}, defaults={"axis": 0})


@op("paddle.lookup_table_v2(Ids, W)", "pd_op.embedding(x, weight)", means=_LOOKUP, raw=True)
def embedding(ids: Array, table: Array, *, padding_idx: int = -1) -> Array:
    ids = astype(ids, np.int64)
    if any_true(ids < 0):  # Paddle does not count these from the end.
        where, count = tuple(first_true(ids < 0)), table.shape[0]
        message = f"ids must be from 0 to {count - 1}, but some are negative"
        raise IndexOutOfRange(message, where, tuple(ids.shape), int(to_host(ids[where])), count, 0)
    rows = indexing.gather(table, ids)
    return (
        rows if padding_idx == -1 else namespace(rows).where((ids == padding_idx)[..., None], full(rows, (), 0), rows)
    )


@op("paddle.lookup_table(Ids, W)", means=_LOOKUP.but(source_axis=_looked_up_source), raw=True)
def lookup_table(ids: Array, table: Array, *, padding_idx: int = -1) -> Array:
    return embedding(shape.squeeze(ids, [-1]), table, padding_idx=padding_idx)


@op("paddle.gather_nd(X, Index)", "pd_op.gather_nd(x, index)", means=_INDEXED, raw=True, lod=None)
def gather_nd(x: Array, index: Array) -> Array:
    return indexing.gather_nd(x, index)


@op(
    "paddle.index_select(X, Index)",
    "pd_op.index_select(x, index)",
    means=GATHER.but(roles={"indices": ("Index", "index"), "axis": ("dim", "axis")}, defaults={"axis": 0}),
    raw=True,
    lod=None,
)
def index_select(x: Array, index: Array, *, dim: int | None = None, axis: int = 0) -> Array:
    return indexing.gather(x, index.reshape(-1), axis=axis if dim is None else dim)


@op(
    "paddle.take_along_axis(Input, Index) -> Result",
    "pd_op.take_along_axis(arr, indices)",
    means=_INDEXED.but(roles={"axis": ("Axis", "axis")}, axes=one_axis),
    raw=True,
    lod=None,
)
def take_along_axis(x: Array, index: Array, *, Axis: int | None = None, axis: int = 0) -> Array:
    return indexing.gather_elements(x, index, axis=axis if Axis is None else Axis)


@op(
    "paddle.masked_select(X, Mask) -> Y",
    "pd_op.masked_select(x, mask)",
    means=COPY.but(roles={"condition": ("Mask", "mask"), "mask": ()}),
    raw=True,
    lod=None,
)
def masked_select(x: Array, mask: Array) -> Array:
    check_broadcast(x, mask)
    x, mask = namespace(x).broadcast_arrays(x, mask)
    return take(x.reshape(-1), true_positions(mask.reshape(-1))[0], 0)


@op("paddle.where_index(Condition)", "pd_op.nonzero(condition)", means=Semantics(family="data", decides=True), lod=None)
def nonzero(x: Array) -> Array:
    return indexing.non_zero(x).T


@op(
    "paddle.top_k_v2|top_k(X, K?) -> Out, Indices",
    "pd_op.topk(x, k) -> out, indices",
    means=_SORTED.but(roles={"amounts": ("K", "k")}),
    lod_outputs=2,
    host_inputs=("given",),
)
def top_k(
    x: Array, given: Any, *, k: int = 1, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    if not x.ndim:
        return x, full(x, (), 0, np.int64)
    return reduce.top_k(x, number(given, k), axis=axis, largest=largest)


@op("paddle.argsort(X) -> Out, Indices", "pd_op.argsort(x) -> out, indices", means=_SORTED, lod_outputs=2)
def argsort(x: Array, *, axis: int = -1, descending: bool = False, stable: bool = False) -> tuple[Array, Array]:
    count = x.shape[normal_axis(axis, x.ndim)] if x.ndim else 1
    return top_k(x, None, k=count, axis=axis, largest=descending)
