"""The .pb files in which ONNX's test data keeps one value each: a tensor, a sequence or an optional."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.tensors import TensorReader, text
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Variable


def read_value(path: Path, variables: Mapping[str, Variable], default: Variable | None) -> tuple[str, Any]:
    """The name in the file, and its array, list of arrays or None. Raises `DecodeError` or `ModelError` for junk.

    A sequence of one tensor and an optional tensor are the same bytes, so the variable that the value is for decides.
    That is the one of its name among `variables`, or else `default`.
    """
    content, reader = path.read_bytes(), TensorReader(path)
    holder = _as_holder(content)
    if holder is None:
        tensor = onnx.TensorProto.FromString(content)
        return text(tensor.name), reader.read(tensor, text(tensor.name)).numpy()
    name = text(holder.name)
    variable = variables.get(name, default)
    if variable is not None and variable.optional and len(holder.sequence_values) == 1:
        holder = holder.sequence_values[0]
    elif variable is not None and variable.optional and not holder.tensor_values:
        is_empty_sequence = variable.kind == "sequence" and holder.elem_type == onnx.SequenceProto.TENSOR
        return name, [] if is_empty_sequence else None
    if holder.sequence_values or holder.map_values or holder.optional_values or holder.sparse_tensor_values:
        raise UsageError(f'"{path}" holds a sequence of something other than tensors, which opstep cannot read.')
    arrays = [reader.read(tensor, name).numpy() for tensor in holder.tensor_values]
    if variable is None or variable.kind == "sequence":
        return name, arrays
    if not variable.optional or len(arrays) != 1:
        raise UsageError(f'"{path}" holds a sequence of {len(arrays)}, but "{variable.name}" is {variable}.')
    return name, arrays[0]


def _as_holder(content: bytes) -> onnx.SequenceProto | None:
    """The content as a sequence, or None if it is not one. An optional is laid out as a sequence of one or none."""
    try:
        holder = onnx.SequenceProto.FromString(content)
    except DecodeError:
        return None
    # A tensor's sizes and data are fields that a sequence does not have.
    size = holder.ByteSize()
    holder.DiscardUnknownFields()
    return holder if holder.ByteSize() == size > 0 else None
