"""Shape arithmetic, which every backend with a device leaves on the host."""

import math
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, Result, call_kernel
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.device import HOST
from opstep.runtime.values.tensor import Tensor, Value, wrap

_SHAPE_DTYPES = frozenset(map(np.dtype, ("int64", "int32", "bool")))
_SHAPE_SIZE = 64


def is_about_shapes(value: Value) -> bool:
    """A tensor on the host is taken to be about shapes if it has few elements, and they are integers or truths."""
    return (
        type(value) is Tensor
        and value.dtype in _SHAPE_DTYPES
        and value.place == HOST.name
        and math.prod(value.shape) <= _SHAPE_SIZE
    )


def measure(op: Op, kernel: Kernel, inputs: Sequence[Value], occurrence: Occurrence) -> Result | None:
    """Run an op whose kernel reads only `.shape`, which a Tensor has too, and leave the data where it is."""
    if not kernel.semantics.measures or len(inputs) != 1 or type(inputs[0]) is not Tensor:
        return None
    start = perf_counter()
    return [wrap(call_kernel(op, kernel, inputs, occurrence)[0])], "", perf_counter() - start
