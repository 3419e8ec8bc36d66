"""Kernels that users supply from a cell."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.registry import F, Kernel
from opstep.runtime.tensor import host_copy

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


def from_user(function: F) -> Kernel:
    if not callable(function):
        raise UsageError(f"A kernel must be a function, not a {type(function).__name__}.")

    @functools.wraps(function)
    def guarded(*inputs: Any, **attrs: Any) -> Any:
        # History shares these arrays, so the function may neither write to its inputs nor keep hold of its outputs.
        result = function(*map(_read_only, inputs), **attrs)
        if result is None:
            raise ValueError("the kernel returned nothing")
        return tuple(map(_copied, result)) if isinstance(result, tuple) else _copied(result)

    return Kernel(guarded, raw=True, host_only=True, user=True)


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return [_read_only(item) for item in value] if isinstance(value, list) else value


def _copied(result: Any) -> Any:
    if isinstance(result, list):
        return [_copied(item) for item in result]
    if isinstance(result, dict):
        return dict(result)
    try:
        return None if result is None else host_copy(result)
    except UsageError as error:
        raise ValueError(f"the kernel returned {error}") from error


def op_libraries() -> tuple[str, ...]:
    return _libraries


def load_op_library(path: str | os.PathLike[str]) -> None:
    """Load a library of custom ops for ONNX Runtime, which then runs them on every backend.

    The library is native code and runs in this process, so load only one that you trust.
    """
    from opstep.runtime.backends.extras import require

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
