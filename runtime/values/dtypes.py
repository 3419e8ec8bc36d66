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


@functools.cache
def onnx_dtype(code: int) -> DType:
    """The dtype that an attribute such as Cast's `to` names by its number."""
    from onnx.helper import tensor_dtype_to_np_dtype

    try:
        return np.dtype(tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"{code!r} is not the number of an element type") from None
