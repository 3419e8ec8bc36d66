"""Reading the sizes of a tensor that lies on a device."""

from collections.abc import Sequence
from time import perf_counter

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import Occurrence, Result, call_kernel
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.tensor import Tensor, Value, wrap


def measure(op: Op, kernel: Kernel, inputs: Sequence[Value], occurrence: Occurrence) -> Result | None:
    """Run an op whose kernel reads only `.shape`, which a Tensor has too, and leave the data where it is."""
    if not kernel.semantics.measures or len(inputs) != 1 or type(inputs[0]) is not Tensor:
        return None
    start = perf_counter()
    return [wrap(call_kernel(op, kernel, inputs, occurrence)[0])], "", perf_counter() - start
