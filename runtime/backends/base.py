"""What the executor asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.device import HOST, Device
from opstep.runtime.values.tensor import Tensor, Value

WholeRun: TypeAlias = Callable[[Sequence[Tensor]], list[Value] | None]
"""Takes a program's feeds and gives its fetches, both in order, or None if it fails."""


class Backend(ABC):
    """Runs single ops. The executor adds the op and its operands to the message of any exception."""

    name: str
    device: Device = HOST
    """Where tensors stay between steps."""
    repeatable = True
    """Whether running an op again is sure to give the same bits."""
    has_whole_runs = False
    """Whether `whole_run` is worth asking."""
    shape_results: dict[Hashable, Value] | None = None
    """Where the executor keeps what shape arithmetic gave on this backend. With None, it runs every op."""

    def place(self, value: Value) -> Value:
        """`value` where this backend keeps it: on its device, unless that lacks the dtype."""
        return value

    def runs_whole(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value]) -> bool:
        """Whether to run `op` in one piece, rather than step through the function that defines it."""
        return kernel is not None

    def whole_run(self, program: Program) -> WholeRun | None:
        """A way to run all of a program at once, if that gives the very bits that its steps give."""
        return None

    @abstractmethod
    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        """Run `op` on inputs that may live on any device. There is one output for each of `op.outputs`."""

    def __str__(self) -> str:
        return self.name
