"""opstep: a step debugger for neural-network graphs.

The names listed here are the public interface, with `opstep.examples` and `opstep.widgets`.
"""

from opstep import examples
from opstep.analysis.comparing.comparison import compare
from opstep.analysis.comparing.optimized import check_optimized
from opstep.analysis.diagnosing.diagnosis import diagnose
from opstep.analysis.diagnosing.mixed_precision import keep_float32
from opstep.analysis.diagnosing.sweeping import sweep
from opstep.breakpoints import Breakpoint
from opstep.profile import Profile
from opstep.runtime.building.builder import Builder
from opstep.runtime.errors import Error
from opstep.runtime.execution.launch import run
from opstep.runtime.gradients.backward import append_backward
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import load
from opstep.runtime.ops.user_kernels import kernel, load_op_library
from opstep.runtime.values.tensor import Tensor
from opstep.saving import restore
from opstep.scope import Scope
from opstep.session import Session, debug
from opstep.stop import Stop
from opstep.watches import Watch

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
