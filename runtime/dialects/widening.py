"""Calling a kernel on floats of fewer than 32 bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, call_kernel
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.arrays import astype, dtype_of
from opstep.runtime.values.dtypes import NARROW_FLOATS, DType


def call_widened(
    roundings: Sequence[DType | None], op: Op, kernel: Kernel, arguments: Sequence[Any], occurrence: Occurrence
) -> tuple[Any, ...]:
    """Compute in float32 and round once, as a GPU does. Left alone, NumPy sums 4,096 bfloat16 ones to 256.

    `roundings` has, for each output, the dtype that a float32 result is rounded to, if any. Its last entry repeats.
    """
    wide = [astype(a, np.float32) if hasattr(a, "dtype") and dtype_of(a) in NARROW_FLOATS else a for a in arguments]
    results = list(call_kernel(op, kernel, wide, occurrence))
    for position, result in enumerate(results):
        target = roundings[min(position, len(roundings) - 1)]
        if target is not None and hasattr(result, "dtype") and dtype_of(result) == np.float32:
            results[position] = astype(result, target)
    return tuple(results)
