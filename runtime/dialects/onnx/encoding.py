"""The elements of a `TensorProto`, to and from an array.

onnx's own `numpy_helper` gives the narrow types their right dtypes only from version 1.19 on, so those are done here.
"""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import NARROW_FLOATS, NARROW_INTS, DType, limits, onnx_code, onnx_dtype

_NARROW = NARROW_FLOATS | NARROW_INTS


def stored_size(dtype: DType, shape: tuple[int, ...]) -> int:
    """How many bytes of raw data such a tensor has."""
    return (math.prod(shape) * _bits(dtype) + 7) // 8


def from_raw(raw: HostArray, dtype: DType, shape: tuple[int, ...]) -> HostArray:
    """The array that these bytes hold. It shares their memory, unless several elements share a byte."""
    if dtype in _NARROW and _bits(dtype) < 8:
        raw = _regrouped(raw, 8, _bits(dtype))[: math.prod(shape)]
    return raw.view(dtype).reshape(shape)


def read_array(proto: onnx.TensorProto) -> HostArray:
    """The elements that the message itself holds."""
    dtype, shape = onnx_dtype(proto.data_type), tuple(proto.dims[:])
    if dtype.kind != "O" and (raw := proto.raw_data):
        return from_raw(np.frombuffer(raw, np.uint8), dtype, shape)
    if dtype not in _NARROW:
        return numpy_helper.to_array(proto)
    # Each number has the bits of one element or, for the types of 2 and 4 bits, of one byte of raw data.
    units = np.array(proto.int32_data, np.int32).astype(f"u{dtype.itemsize}")
    if _bits(dtype) == 6:
        codes: HostArray = units & 0b111111
        return codes.view(dtype).reshape(shape)
    return from_raw(units, dtype, shape)


def write_tensor(array: HostArray, name: str = "") -> onnx.TensorProto:
    if array.dtype not in _NARROW:
        return numpy_helper.from_array(array, name)
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := _bits(array.dtype)) < 8:
        raw = _regrouped(raw & ((1 << bits) - 1), bits, 8)[: stored_size(array.dtype, array.shape)]
    return onnx.TensorProto(
        name=name or None, data_type=onnx_code(array.dtype), dims=array.shape, raw_data=raw.tobytes()
    )


def _bits(dtype: DType) -> int:
    return int(limits(dtype).bits) if dtype in _NARROW else 8 * dtype.itemsize


def _regrouped(units: HostArray, old_bits: int, new_bits: int) -> HostArray:
    """The same stream of bits, lowest first, cut into units of another width. Each unit is held in a byte."""
    word_bits = math.lcm(old_bits, new_bits)
    word = np.min_scalar_type((1 << word_bits) - 1)
    groups = np.pad(units, (0, -len(units) % (word_bits // old_bits))).reshape(-1, word_bits // old_bits)
    words = np.zeros(len(groups), word)
    for column, shift in enumerate(range(0, word_bits, old_bits)):
        words |= groups[:, column].astype(word) << shift
    pieces = [(words >> shift) & ((1 << new_bits) - 1) for shift in range(0, word_bits, new_bits)]
    return np.stack(pieces, axis=1).astype(np.uint8, copy=False).reshape(-1)
