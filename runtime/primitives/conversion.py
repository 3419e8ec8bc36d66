"""Changing an array's dtype."""

from typing import Any

import ml_dtypes
import numpy as np

from opstep.runtime.primitives.arrays import astype, choose, dtype_of, is_host, native_dtype
from opstep.runtime.primitives.buffers import SMALLEST, lend
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, NARROW_FLOATS, NARROW_INTS, DType, dtype_name, limits

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_TINY_FLOATS = frozenset(dtype for dtype in NARROW_FLOATS if dtype.itemsize == 1)
_UNUSUAL = _TINY_FLOATS | NARROW_INTS | {np.dtype(object), np.dtype(ml_dtypes.bfloat16)}


def convert(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """`x` as another dtype, by the rules of ONNX's Cast."""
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


def widened(x: Array) -> Array:
    return astype(x, np.float32) if dtype_of(x) in NARROW_FLOATS else x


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
