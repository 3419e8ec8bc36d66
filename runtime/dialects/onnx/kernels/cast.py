"""Changing a tensor's element type."""

from dataclasses import replace
from types import MappingProxyType

import ml_dtypes
import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import CAST, ELEMENTWISE, Semantics, same_axis
from opstep.runtime.ops.failures import WrongDtype
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import dtype_of, native_dtype
from opstep.runtime.primitives.conversion import convert
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import FLOATS, INTS, DType, dtype_name, limits, onnx_code, onnx_dtype

_WITHOUT_SIGNED_ZERO = frozenset(map(np.dtype, (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz)))


def _target(op: Op) -> DType:
    return onnx_dtype(op.attrs["to"])


def _with_target(op: Op, dtype: DType) -> Op:
    return replace(op, attrs=MappingProxyType({**op.attrs, "to": onnx_code(dtype)}))


_CAST = CAST.but(roles={"dtype": "to"}, result_dtype=_target, with_result_dtype=_with_target)
_CAST_LIKE = Semantics(family="shape", casts=True, roles={"like": 1}, source_axis=same_axis)
_BIT_CAST = ELEMENTWISE.but(family="shape", reinterprets=True, roles={"dtype": "to"}, result_dtype=_target)


@kernel("Cast", _CAST, since=24, raw=True)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, onnx_dtype(to), saturate, round_mode)


@kernel("CastLike", _CAST_LIKE, since=24, raw=True)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, dtype_of(like), saturate, round_mode)


@kernel("Cast", _CAST, raw=True)
def cast_before_24(x: Array, *, to: int, saturate: int = 1) -> Array:
    return _convert_before_24(x, onnx_dtype(to), saturate)


@kernel("CastLike", _CAST_LIKE, raw=True)
def cast_like_before_24(x: Array, like: Array, *, saturate: int = 1) -> Array:
    return _convert_before_24(x, dtype_of(like), saturate)


def _convert_before_24(x: Array, dtype: DType, saturate: int) -> Array:
    """Infinity did not saturate in the two "fnuz" types, but became NaN."""
    y = convert(x, dtype, saturate)
    if dtype in _WITHOUT_SIGNED_ZERO and x.dtype in FLOATS:
        return np.where(np.isinf(x), np.array(np.nan, dtype), y)
    return y


@kernel("BitCast", _BIT_CAST, raw=True)
def bit_cast(x: Array, *, to: int) -> Array:
    source, target = dtype_of(x), onnx_dtype(to)
    if "O" in (source.kind, target.kind) or _bits(source) != _bits(target):
        raise WrongDtype(
            f"needs numbers of the same width, got {dtype_name(source)} and {dtype_name(target)}", [source]
        )
    return x.view(native_dtype(x, target))


def _bits(dtype: DType) -> int:
    return int(limits(dtype).bits) if dtype in INTS or dtype in FLOATS else 8 * dtype.itemsize
