"""Paddle's element types, which have a number in a ProgramDesc, and both a name and a tag in PIR."""

import ml_dtypes
import numpy as np

from opstep.runtime.values.dtypes import DType

_SPELLINGS = [
    (np.bool, 0, "bool"),
    (np.int16, 1, "i16"),
    (np.int32, 2, "i32"),
    (np.int64, 3, "i64"),
    (np.float16, 4, "f16"),
    (np.float32, 5, "f32"),
    (np.float64, 6, "f64"),
    (np.uint8, 20, "ui8"),
    (np.int8, 21, "i8"),
    (ml_dtypes.bfloat16, 22, "bf16"),
    (np.complex64, 23, "c64"),
    (np.complex128, 24, "c128"),
    (ml_dtypes.float8_e4m3fn, 32, "f8e4m3fn"),
    (ml_dtypes.float8_e5m2, 33, "f8e5m2"),
]

ELEMENT_TYPES: dict[int | str, DType] = {
    key: np.dtype(kind) for kind, code, tag in _SPELLINGS for key in (code, f"0.t_{tag}", np.dtype(kind).name)
}


def element_type(spelling: int | str) -> DType:
    if spelling not in ELEMENT_TYPES:
        raise ValueError(f"{spelling!r} is not an element type that opstep knows")
    return ELEMENT_TYPES[spelling]


def element_code(dtype: DType) -> int:
    """The number that a ProgramDesc has for an element type."""
    return next(code for kind, code, _ in _SPELLINGS if kind == dtype)


def declared_shape(sizes: list[int]) -> tuple[int | None, ...]:
    return tuple([size if size >= 0 else None for size in map(int, sizes)])
