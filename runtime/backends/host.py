"""The NumPy backend."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from opstep.runtime.backends.base import Backend, Occurrence, Result
from opstep.runtime.backends.dispatch import call_kernel
from opstep.runtime.backends.fallback import run_without_kernel
from opstep.runtime.device import HOST
from opstep.runtime.dtypes import FLOATS, NARROW_FLOATS
from opstep.runtime.program import Op
from opstep.runtime.registry import Kernel
from opstep.runtime.tensor import Tensor, Value, array_of, device_of, to_python, wrap


class NumpyBackend(Backend):
    name = "numpy"

    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        if kernel is None:
            return run_without_kernel(op, inputs)
        arguments = [_argument(value) for value in inputs]
        start = perf_counter()
        with np.errstate(all="ignore"):
            if kernel.raw or not any(type(v) is Tensor and v.dtype in NARROW_FLOATS for v in inputs):
                results = call_kernel(op, kernel, arguments, occurrence)
            else:
                results = _call_widened(op, kernel, arguments, occurrence)
        return [_value(result) for result in results], "", perf_counter() - start


def _call_widened(op: Op, kernel: Kernel, arguments: list[Any], occurrence: Occurrence) -> tuple[Any, ...]:
    """Compute in float32 and round once, as a GPU does. Left alone, NumPy sums 4,096 bfloat16 ones to 256."""
    target = next(a.dtype for a in arguments if getattr(a, "dtype", None) in FLOATS)
    wide = [a.astype(np.float32) if getattr(a, "dtype", None) in NARROW_FLOATS else a for a in arguments]
    results = call_kernel(op, kernel, wide, occurrence)
    return tuple(r.astype(target) if getattr(r, "dtype", None) == np.float32 else r for r in results)


def _argument(value: Value) -> Any:
    if type(value) is Tensor and device_of(value) is HOST:
        return array_of(value)
    return to_python(value)


def _value(result: Any) -> Value:
    if type(result) is np.ndarray:
        return wrap(result)
    if isinstance(result, list):
        return tuple(_value(item) for item in result)
    return result if result is None or isinstance(result, dict) else wrap(np.asarray(result))
