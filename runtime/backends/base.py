"""What the executor asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import SupportsFloat, TypeAlias

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.device import HOST, Device
from opstep.runtime.values.tensor import Value

Occurrence: TypeAlias = tuple[int, ...]
"""The session's seed, then the iteration of each enclosing block. With the op's name it seeds random ops."""

Result: TypeAlias = tuple[Sequence[Value], str, SupportsFloat]
"""The outputs; where the op ran and why, if not on this backend, else ""; and the seconds that it took.

A device may put off measuring the time until someone calls `float` on it.
"""


class Backend(ABC):
    """Runs single ops. The executor adds the op and its operands to the message of any exception."""

    name: str
    device: Device = HOST
    """Where tensors stay between steps."""
    repeatable = True
    """Whether running an op again is sure to give the same bits."""

    def place(self, value: Value) -> Value:
        """`value` where this backend keeps it: on its device, unless that lacks the dtype."""
        return value

    def runs_whole(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value]) -> bool:
        """Whether to run `op` in one piece, rather than step through the function that defines it."""
        return kernel is not None

    @abstractmethod
    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        """Run `op` on inputs that may live on any device. There is one output for each of `op.outputs`."""

    def __str__(self) -> str:
        return self.name
