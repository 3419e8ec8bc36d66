"""opstep: a step debugger for neural-network graphs.

The names listed here are the public interface, with `opstep.examples` and `opstep.widgets`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opstep.control.breakpoints import Breakpoint
from opstep.control.scope import Scope
from opstep.control.stop import Stop
from opstep.control.watches import Watch
from opstep.history.profile import Profile
from opstep.runtime.dialects.aten.dialect import record
from opstep.runtime.errors import Error
from opstep.runtime.execution.launch import run
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import load
from opstep.runtime.ops.user_kernels import kernel, load_op_library
from opstep.runtime.values.tensor import Tensor
from opstep.saving.restoring import restore
from opstep.session import Session, debug

if TYPE_CHECKING:
    from opstep import examples
    from opstep.api import (
        check_batch,
        check_cache,
        check_optimized,
        check_runtime,
        compare,
        diagnose,
        keep_float32,
        repair_quantized,
        sweep,
    )
    from opstep.generation.generating import generate
    from opstep.runtime.building.builder import Builder
    from opstep.runtime.gradients.backward import append_backward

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
    "check_batch",
    "check_cache",
    "check_optimized",
    "check_runtime",
    "compare",
    "debug",
    "diagnose",
    "examples",
    "generate",
    "keep_float32",
    "kernel",
    "load",
    "load_op_library",
    "record",
    "repair_quantized",
    "restore",
    "run",
    "sweep",
]

_HOMES = {
    "generate": "opstep.generation.generating",
    "Builder": "opstep.runtime.building.builder",
    "append_backward": "opstep.runtime.gradients.backward",
}
"""Where to find the names that are imported at first use. Those not listed are analyses, in `opstep.api`."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'opstep' has no attribute {name!r}")
    if name == "examples":
        return importlib.import_module("opstep.examples")
    return getattr(importlib.import_module(_HOMES.get(name, "opstep.api")), name)


def __dir__() -> list[str]:
    return __all__
