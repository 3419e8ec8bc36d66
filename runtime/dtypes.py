"""Element types. They are NumPy dtypes everywhere, whatever device holds the data."""

from typing import Any

import ml_dtypes
import numpy as np

NARROW_FLOATS: frozenset[np.dtype[Any]] = frozenset(
    [np.dtype(np.float16)]
    + [np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))]
)
"""The floats of fewer than 32 bits."""

FLOATS: frozenset[np.dtype[Any]] = NARROW_FLOATS | {np.dtype(np.float32), np.dtype(np.float64)}


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind == "O" else dtype.name
