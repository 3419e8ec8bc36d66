"""Sequences, which are lists, and optionals, which are their element or None."""

from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels.shape import concat, unsqueeze
from opstep.runtime.ops.declarations import COPY, Semantics
from opstep.runtime.ops.failures import IndexOutOfRange, WrongDtype
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import along, counts, dtype_of, normal_axis, scalar
from opstep.runtime.primitives.indexing import cut
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import dtype_name


def _index(sequence: list[Array], position: Any, last: int) -> int:
    index = last if position is None else int(scalar(position, "position"))
    if not -len(sequence) <= index <= last or last < 0:
        message = f"position {index} is out of range for a sequence of {len(sequence)}"
        raise IndexOutOfRange(message, (), (), index, len(sequence))
    return index + len(sequence) if index < 0 else index


@kernel("SequenceEmpty", raw=True)
def empty(*, dtype: int = 1) -> list[Array]:
    return []


@kernel("SequenceConstruct", COPY.but(roles={"data": ...}), raw=True)
def construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@kernel("SequenceLength", raw=True)
def length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@kernel("SequenceAt", COPY.but(indexes=True, roles={"indices": 1}), raw=True, host_inputs=("position",))
def at(sequence: list[Array], position: Any) -> Array:
    return sequence[_index(sequence, position, len(sequence) - 1)]


@kernel(
    "SequenceInsert",
    Semantics(family="data", indexes=True, roles={"updates": 1, "indices": 2}),
    raw=True,
    host_inputs=("position",),
)
def insert(sequence: list[Array], tensor: Array, position: Any = None) -> list[Array]:
    if sequence and sequence[0].dtype != tensor.dtype:
        held, given = dtype_name(dtype_of(sequence[0])), dtype_name(dtype_of(tensor))
        message = f"the tensor must have the sequence's dtype, {held}, got {given}"
        raise WrongDtype(message, [dtype_of(sequence[0]), dtype_of(tensor)])
    index = _index(sequence, position, len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@kernel("SequenceErase", COPY.but(indexes=True, roles={"indices": 1}), raw=True, host_inputs=("position",))
def erase(sequence: list[Array], position: Any = None) -> list[Array]:
    index = _index(sequence, position, len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@kernel("ConcatFromSequence", COPY, raw=True)
def concat_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise ValueError("the sequence must not be empty")
    return concat(*([unsqueeze(part, [axis]) for part in sequence] if new_axis else sequence), axis=axis)


@kernel("SplitToSequence", COPY.but(roles={"amounts": 1}), raw=True, host_inputs=("split",))
def split_to_sequence(x: Array, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = normal_axis(axis, x.ndim)
    total = x.shape[axis]
    if split is None:
        return [x[along(axis, slice(i, i + 1) if keepdims else i)] for i in range(total)]
    if split.ndim:
        return cut(x, counts(split, "sizes"), axis)
    if (chunk := int(split)) < 1:
        raise ValueError(f"the size of a part must be positive, got {chunk}")
    return cut(x, [min(chunk, total - start) for start in range(0, total, chunk)], axis)


@kernel("Optional", raw=True)
def optional(element: Any = None, *, type: object = None) -> Any:
    return element


@kernel("OptionalHasElement", raw=True)
def has_element(optional: Any = None) -> Array:
    return np.array(optional is not None)


@kernel("OptionalGetElement", raw=True)
def get_element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional
