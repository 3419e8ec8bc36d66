"""Kernels that users supply from a cell."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import F, Kernel

UserKernels: TypeAlias = Mapping[tuple[str, str], Kernel]

_current: UserKernels = {}
_libraries: tuple[str, ...] = ()


def user_kernels() -> UserKernels:
    """The kernels in force. Registering makes a new table, so a recorded step can keep the one that it ran with."""
    return _current


def kernel(op_type: str, *, domain: str = "") -> Callable[[F], F]:
    """Supply or replace the kernel of an op type, for every session from its next step on.

    The function takes the op's inputs by position, as read-only NumPy arrays, and its attributes by keyword.
    It returns an array, or a tuple with one for each output.
    """
    if not isinstance(op_type, str):
        raise UsageError('Name the op type, as in @opstep.kernel("MyOp").')

    def register(function: F) -> F:
        global _current
        _current = {**_current, ("" if domain == "ai.onnx" else domain, op_type): from_user(function)}
        return function

    return register


def kernel_decorator(op: Op) -> str:
    """The line that supplies a kernel for the op, for a message to quote."""
    return f'@opstep.kernel("{op.type}", domain="{op.domain}")' if op.domain else f'@opstep.kernel("{op.type}")'


def from_user(function: F) -> Kernel:
    if not callable(function):
        raise UsageError(f"A kernel must be a function, not a {type(function).__name__}.")
    return Kernel(function, raw=True, host_only=True, user=True)


def op_libraries() -> tuple[str, ...]:
    return _libraries


def load_op_library(path: str | os.PathLike[str]) -> None:
    """Load a library of custom ops for ONNX Runtime, which then runs them on every backend.

    The library is native code and runs in this process, so load only one that you trust.
    """
    from opstep.runtime.extras import require

    global _libraries
    require("onnxruntime", "A library of custom ops")
    import onnxruntime

    if not isinstance(path, str | os.PathLike) or not Path(path).is_file():
        raise UsageError(f'There is no file "{path}".')
    library = str(Path(path).resolve())
    try:
        onnxruntime.SessionOptions().register_custom_ops_library(library)
    except Exception as error:
        raise UsageError(f'ONNX Runtime cannot load custom ops from "{path}": {error}') from error
    _libraries = tuple(dict.fromkeys([*_libraries, library]))
