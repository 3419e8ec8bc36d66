"""The table of kernels, by domain, op type and the opset from which each applies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import NEUTRAL, Semantics

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Kernel:
    """A pure function that takes an op's inputs by position and its attributes by keyword.

    A tensor arrives as an array, a sequence as a list and an omitted input as None. The result is one such
    value, or a tuple of them. Two keyword parameters are filled in when the function has them: `n_outputs`,
    the number of outputs that the op names, and `rng`, a NumPy generator seeded for this run of the op.
    """

    function: Callable[..., Any]
    since: int = 1
    raw: bool = False
    """Narrow floats arrive as they are, and outputs are not rounded: the kernel moves data or sets types itself."""
    host_inputs: tuple[str, ...] = ()
    """The parameters that steer the op (shapes, axes, pads). They arrive as NumPy arrays on every backend."""
    host_only: bool = False
    """The kernel is written for NumPy alone."""
    user: bool = False
    """The function is a user's, so it is trusted neither to leave its inputs alone nor to repeat itself."""
    signature: Any = None
    """What the op's dialect needs in order to call the function, such as the slot that each parameter takes."""
    semantics: Semantics = NEUTRAL
    covers: Callable[[Op], bool] | None = None
    """For a kernel that implements only some forms of its op: whether this is one. The others go to the fallback."""
    runner: Callable[..., Any] | None = None
    """For a kernel that brings its own library and device: what runs the op in place of `Backend.run`."""

    @functools.cached_property
    def keywords(self) -> frozenset[str] | None:
        """The names that the function takes by keyword, or None when it takes any."""
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except ValueError:  # A function written in C, such as a ufunc of an older NumPy, need not tell.
            return None
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return None
        return frozenset(p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))

    @functools.cached_property
    def is_random(self) -> bool:
        return "rng" in (self.keywords or ())

    @functools.cached_property
    def wants_context(self) -> bool:
        """Whether the function takes `n_outputs` or `rng`."""
        return not {"n_outputs", "rng"}.isdisjoint(self.keywords or ())


KERNELS: dict[tuple[str, str], list[Kernel]] = {}

WITHOUT_KERNEL: dict[tuple[str, str], Semantics] = {}
"""For ops that run as their standard's definition, or on the dialect's fallback."""


def kernel(
    op_type: str, semantics: Semantics = NEUTRAL, *, domain: str = "", since: int = 1, **traits: Any
) -> Callable[[F], F]:
    """Register a built-in kernel, with what its op means. `traits` are fields of `Kernel`."""

    def register(function: F) -> F:
        KERNELS.setdefault((domain, op_type), []).append(Kernel(function, since, semantics=semantics, **traits))
        return function

    return register


def declare(op_type: str, semantics: Semantics, *, domain: str = "") -> None:
    """Say what an op means that has no kernel."""
    WITHOUT_KERNEL[domain, op_type] = semantics


def built_in(domain: str, op_type: str, version: int) -> Kernel | None:
    """Of the kernels imported so far, the one for this opset. It is for dialects: others ask `dialect.kernel_of`."""
    candidates = [k for k in KERNELS.get((domain, op_type), ()) if k.since <= version]
    return max(candidates, key=lambda k: k.since, default=None)
