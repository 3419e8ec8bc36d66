"""Changing a tensor's element type."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import (
    CAST,
    ELEMENTWISE,
    Semantics,
    same_axis,
)
from opstep.runtime.ops.failures import WrongDtype
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import astype, choose, dtype_of, is_host, native_dtype
from opstep.runtime.primitives.buffers import SMALLEST, lend
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, NARROW_FLOATS, NARROW_INTS, DType, dtype_name, limits, onnx_dtype

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_WITHOUT_SIGNED_ZERO = frozenset(map(np.dtype, (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz)))
_TINY_FLOATS = frozenset(dtype for dtype in NARROW_FLOATS if dtype.itemsize == 1)
_UNUSUAL = _TINY_FLOATS | NARROW_INTS | {np.dtype(object), np.dtype(ml_dtypes.bfloat16)}


def _target(op: Op) -> DType:
    return onnx_dtype(op.attrs["to"])


def _with_target(op: Op, dtype: DType) -> Op:
    return replace(op, attrs=MappingProxyType({**op.attrs, "to": int(helper.np_dtype_to_tensor_dtype(dtype))}))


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


def convert(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """`x` as another dtype, by Cast's rules."""
    source = dtype_of(x)
    if source == dtype:
        return x
    if not is_host(x) or not (dtype in _UNUSUAL or source in _UNUSUAL):
        if x.nbytes < SMALLEST or (y := lend(x, x.shape, native_dtype(x, dtype))) is None:
            return astype(x, dtype)
        y[...] = x
        return y
    if x.dtype in _UNUSUAL:
        x = _parse(x, dtype) if x.dtype == object else x.astype(np.int8 if x.dtype in INTS else np.float32)
    if dtype.kind == "O":
        return np.array([_spell(number) for number in x.flat], object).reshape(x.shape)
    if dtype in NARROW_INTS and x.dtype not in FLOATS:
        return x.astype(np.int64).astype(dtype)
    if dtype == _POWERS_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if dtype in _TINY_FLOATS and saturate:
        limit = float(limits(dtype).max)
        x = (x if x.dtype == np.float64 else x.astype(np.float32, copy=False)).clip(-limit, limit)
    return x.astype(dtype)


def _spell(number: Any) -> str:
    if number.dtype.kind != "f":
        return str(int(number))
    text = np.format_float_positional(number, trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parse(x: HostArray, dtype: DType) -> HostArray:
    def parse(text: str) -> int | float:
        try:
            if dtype not in INTS:
                return float(text)
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise ValueError(f"{text!r} is not a number that {dtype_name(dtype)} can hold") from None

    return np.array([parse(text) for text in x.flat], np.uint64 if dtype in INTS else np.float64).reshape(x.shape)


def _to_power_of_two(x: HostArray, saturate: int, round_mode: str) -> Array:
    """To float8e8m0, which is an exponent with a bias of 127, and 255 for NaN."""
    magnitude = np.abs(x.astype(np.float64))
    lowest, highest = 2.0**-127, 2.0**127
    fraction, exponent = np.frexp(magnitude.clip(lowest, highest))
    up = choose("round_mode", round_mode, {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False})
    valid = ~np.isnan(magnitude) if saturate else (magnitude >= lowest) & (magnitude <= highest)
    return np.where(valid, exponent + 126 + up, 255).astype(np.uint8).view(_POWERS_OF_TWO)
