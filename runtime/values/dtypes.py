"""Element types. They are NumPy dtypes everywhere, whatever device holds the data."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

NARROW_FLOATS: frozenset[DType] = frozenset(
    [np.dtype(np.float16)]
    + [np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))]
)
"""The floats of fewer than 32 bits."""

FLOATS: frozenset[DType] = NARROW_FLOATS | {np.dtype(np.float32), np.dtype(np.float64)}

NARROW_INTS: frozenset[DType] = frozenset(np.dtype(name) for name in ("int2", "uint2", "int4", "uint4"))
"""The integers of fewer than 8 bits. Each element still takes a byte."""

INTS: frozenset[DType] = NARROW_INTS | {np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)}


def dtype_name(dtype: DType) -> str:
    return "string" if dtype.kind == "O" else dtype.name


DTYPES_BY_NAME = {dtype_name(d): d for d in (*FLOATS, *INTS, *map(np.dtype, ("bool", "O", "complex64", "complex128")))}


@functools.cache
def limits(dtype: DType) -> Any:
    """The `iinfo` or `finfo` of an integer or float dtype, the narrow ones included."""
    info: Any = ml_dtypes.iinfo if dtype in INTS else ml_dtypes.finfo
    return info(dtype)


_ONNX_NAMES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "float64"),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn"),
    "float6_e3m2fn",
)
ONNX_DTYPES: dict[int, DType] = {code: DTYPES_BY_NAME[name] for code, name in enumerate(_ONNX_NAMES, 1)}
"""By their numbers in ONNX. onnx's own table has float32 in place of the narrow floats before version 1.19."""

_ONNX_CODES = {dtype: code for code, dtype in ONNX_DTYPES.items()}


def onnx_dtype(code: int) -> DType:
    """The dtype that an attribute such as Cast's `to` names by its number."""
    if code not in ONNX_DTYPES:
        raise ValueError(f"{code!r} is not the number of an element type")
    return ONNX_DTYPES[code]


def onnx_code(dtype: DType) -> int:
    if dtype not in _ONNX_CODES:
        raise ValueError(f"ONNX has no element type {dtype_name(dtype)}")
    return _ONNX_CODES[dtype]
