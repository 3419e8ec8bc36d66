"""opstep: a step debugger for neural-network graphs.

The names listed here are the public interface, with `opstep.examples` and `opstep.widgets`.
"""

from opstep import examples
from opstep.analysis.checks.optimized import check_optimized
from opstep.analysis.compare.comparison import compare
from opstep.analysis.diagnose.diagnosis import diagnose
from opstep.analysis.diagnose.sweeping import sweep
from opstep.analysis.repair.mixed_precision import keep_float32
from opstep.control.breakpoints import Breakpoint
from opstep.control.scope import Scope
from opstep.control.stop import Stop
from opstep.control.watches import Watch
from opstep.history.profile import Profile
from opstep.runtime.building.builder import Builder
from opstep.runtime.errors import Error
from opstep.runtime.execution.launch import run
from opstep.runtime.gradients.backward import append_backward
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import load
from opstep.runtime.ops.user_kernels import kernel, load_op_library
from opstep.runtime.values.tensor import Tensor
from opstep.saving import restore
from opstep.session import Session, debug

__all__ = [
    "Breakpoint",
    "Builder",
    "Error",
    "Op",
    "Profile",
    "Program",
    "Scope",
    "Session",
    "Stop",
    "Tensor",
    "Watch",
    "append_backward",
    "check_optimized",
    "compare",
    "debug",
    "diagnose",
    "examples",
    "keep_float32",
    "kernel",
    "load",
    "load_op_library",
    "restore",
    "run",
    "sweep",
]
