"""Linear quantization."""

from typing import Any

import numpy as np

from opstep.runtime.ops.declarations import Semantics, same_axis
from opstep.runtime.ops.failures import Size, SizeMismatch, differing
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.activations import clamp_in_place
from opstep.runtime.primitives.arrays import (
    arange,
    astype,
    beside,
    dtype_of,
    full,
    is_host,
    library,
    namespace,
    normal_axis,
    on_axis,
    readable,
    size,
)
from opstep.runtime.primitives.conversion import convert
from opstep.runtime.primitives.indexing import take
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import INTS, NARROW_FLOATS, DType, limits, onnx_dtype
from opstep.runtime.values.tensor import format_shape

_FLOAT32 = np.dtype(np.float32)
_LINEAR = Semantics(family="quantize", roles={"scale": 1, "zero_point": 2}, source_axis=same_axis)


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point, whether for the tensor, an axis or blocks, in a shape that broadcasts to `x`."""
    if size(parameter) == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    axis = normal_axis(axis, x.ndim)
    length = x.shape[axis]
    needed = (*x.shape[:axis], -(-length // block_size), *x.shape[axis + 1 :]) if block_size > 0 else (length,)
    if tuple(parameter.shape) != needed:
        got = format_shape(parameter.shape)
        message = f"a scale or zero point for axis {axis} must have shape {format_shape(needed)}, got {got}"
        raise SizeMismatch(message, [Size(x.shape, axis), *differing(parameter.shape, needed)])
    return (
        take(parameter, arange(x, length) // block_size, axis) if block_size > 0 else on_axis(parameter, axis, x.ndim)
    )


def _rounded(x: Array, precision: DType) -> Array:
    """The values that `x` has in this precision, held in a dtype that is fit for arithmetic."""
    return convert(convert(x, precision), _FLOAT32) if precision in NARROW_FLOATS else convert(x, precision)


def _to_integers(ratio: Array, zero: Array, dtype: DType) -> Array:
    """`ratio` is overwritten."""
    y = library(ratio).round(ratio, out=ratio if ratio.ndim else None)
    y += zero
    ends = limits(dtype)
    return convert(clamp_in_place(y, int(ends.min), int(ends.max)), dtype)


@kernel("QuantizeLinear", _LINEAR.but(quantizes=True), raw=True)
def quantize(
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = onnx_dtype(output_dtype or 2) if zero_point is None else dtype_of(zero_point)
    if output_dtype and onnx_dtype(output_dtype) != dtype:
        raise ValueError(f"output_dtype must be the zero point's, {dtype}, got {onnx_dtype(output_dtype)}")
    division = onnx_dtype(precision) if precision else dtype_of(scale)
    if division in INTS or division.itemsize == 1:
        division = np.dtype(np.float64) if division in INTS else _FLOAT32
    ratio = _rounded(_rounded(x, division) / _spread(_rounded(scale, division), x, axis, block_size), division)
    zero = 0 if zero_point is None else _spread(convert(zero_point, _FLOAT32), x, axis, block_size)
    if dtype in INTS:
        return _to_integers(ratio, zero, dtype)
    return convert(ratio if zero_point is None else ratio + zero, dtype, saturate)


@kernel("DequantizeLinear", _LINEAR.but(dequantizes=True), raw=True)
def dequantize(
    x: Array, scale: Array, zero_point: Array = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    dtype = onnx_dtype(output_dtype) if output_dtype else dtype_of(scale)
    dtype = _FLOAT32 if dtype.itemsize == 1 else dtype
    wide = _FLOAT32 if dtype in NARROW_FLOATS else dtype
    y = convert(x, wide)
    y = y * 1 if y is x else y  # From here on it is written in place.
    if zero_point is not None:
        y -= _spread(convert(zero_point, wide), x, axis, block_size)
    y *= _spread(convert(scale, wide), x, axis, block_size)
    return convert(y, dtype)


@kernel("DynamicQuantizeLinear", Semantics(family="quantize", quantizes=True, source_axis=same_axis), raw=True)
def quantize_dynamically(x: Array) -> tuple[Any, Any, Any]:
    x = astype(x, _FLOAT32)
    seen = x if size(x) else full(x, (), 0)
    low, high = readable(library(x).amin(seen)), readable(library(x).amax(seen))
    if is_host(low):  # NumPy's scalars are much quicker than arrays. A NaN comes first, and so is kept.
        low, high = min(low[()], np.float32(0)), max(high[()], np.float32(0))
        scale = np.float32(1) if high == low else (high - low) / 255
        scale, zero = beside(x, scale), beside(x, np.rint(min(max(-low / scale, np.float32(0)), np.float32(255))))
    else:
        xp, low, high = namespace(x), low.clip(None, 0), high.clip(0, None)
        # A divisor on the device keeps this a true division, which CUDA would turn into a product with 1 / 255.
        scale = xp.where(high == low, xp.ones_like(low), (high - low) / xp.full_like(low, 255))
        zero = xp.round((-low / scale).clip(0, 255))
    return _to_integers(x / scale, zero, np.dtype(np.uint8)), scale, astype(zero, np.uint8)
