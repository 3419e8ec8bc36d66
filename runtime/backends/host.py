"""The NumPy backend."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from opstep.runtime.backends.base import Backend
from opstep.runtime.errors import UsageError
from opstep.runtime.files.weight_file import guard_views
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import QUIET, Caller, Occurrence, Result, call_kernel
from opstep.runtime.ops.dialect import dialect_of
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Tensor, Value, host_copy, host_operands, to_python, wrap


class NumpyBackend(Backend):
    name = "numpy"

    def __init__(self) -> None:
        self.shape_results = {}
        self._callers: dict[tuple[Kernel, int, tuple[DType | None, ...]], Caller] = {}
        """What each op's dialect has answered, since asking it again takes as long as a small kernel does."""

    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        if kernel is None:
            return dialect_of(op).run_without_kernel(op, inputs)
        if kernel.user:
            return _run_for_user(op, kernel, inputs, occurrence)
        arguments, dtypes = host_operands(inputs)
        key = kernel, op.version, dtypes
        call = self._callers.get(key)
        if call is None:
            call = self._callers[key] = dialect_of(op).caller(op, kernel, dtypes)
        context = QUIET.copy()
        start = perf_counter()
        results = context.run(call, op, kernel, arguments, occurrence)
        seconds = perf_counter() - start
        if len(results) == 1 and type(results[0]) is np.ndarray:
            outputs: Sequence[Value] = (wrap(results[0]),)
            if results[0].base is None:
                return outputs, "", seconds
        else:
            outputs = list(map(_value, results))
        return guard_views(outputs, inputs), "", seconds


def _value(result: Any) -> Value:
    if type(result) is np.ndarray:
        return wrap(result)
    if isinstance(result, list):
        return tuple(map(_value, result))
    return result if result is None or isinstance(result, dict) else wrap(np.asarray(result))


@np.errstate(all="ignore")
def _run_for_user(op: Op, kernel: Kernel, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
    """The function sees read-only views, and whatever it returns is copied, since it may keep and change that."""
    arguments = [to_python(value) for value in inputs]
    start = perf_counter()
    results = call_kernel(op, kernel, arguments, occurrence)
    seconds = perf_counter() - start
    outputs = [_from_user(result, name) if name else None for result, name in zip(results, op.outputs, strict=True)]
    return outputs, "", seconds


def _from_user(result: Any, name: str) -> Value:
    if result is None:
        raise ValueError(f'the kernel returned None for "{name}"')
    if isinstance(result, list) and all(isinstance(item, np.ndarray | Tensor | dict) for item in result):
        return tuple(_from_user(item, name) for item in result)
    try:
        return dict(result) if isinstance(result, dict) else wrap(host_copy(result))
    except UsageError as error:
        raise ValueError(f'for "{name}", the kernel returned {error}') from error
