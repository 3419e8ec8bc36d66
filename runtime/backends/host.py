"""The NumPy backend."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from opstep.runtime.backends.base import Backend, Occurrence, Result
from opstep.runtime.backends.dispatch import call_kernel, call_widened
from opstep.runtime.backends.fallback import run_without_kernel
from opstep.runtime.device import HOST
from opstep.runtime.dtypes import NARROW_FLOATS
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
                results = call_widened(op, kernel, arguments, occurrence)
        return [_value(result) for result in results], "", perf_counter() - start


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
