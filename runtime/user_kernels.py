"""Kernels that users supply from a cell."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from opstep.runtime.errors import UsageError
from opstep.runtime.registry import F, Kernel

UserKernels: TypeAlias = Mapping[tuple[str, str], Kernel]

_current: UserKernels = {}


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
    return Kernel(function, raw=True, host_only=True, user=True)
