"""Asking what an op means. `declarations.Semantics` lists the answers."""

import functools
import inspect

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import NEUTRAL, Semantics
from opstep.runtime.ops.dialect import kernel_of
from opstep.runtime.ops.registry import WITHOUT_KERNEL, Kernel
from opstep.runtime.ops.user_kernels import user_kernels


def semantics_of(op: Op, kernel: Kernel | None = None) -> Semantics:
    """What the op declares. That is nothing if a user's kernel or a function of the model gives it its meaning.

    For a step that has run, pass its kernel, which may differ from the one in force.
    """
    if kernel is None:
        if op.blocks or (op.domain, op.type) in user_kernels():
            return NEUTRAL
        kernel = kernel_of(op)
    if kernel is None:
        return WITHOUT_KERNEL.get((op.domain, op.type), NEUTRAL)
    return NEUTRAL if kernel.semantics is NEUTRAL else _with_defaults(kernel)


@functools.lru_cache(maxsize=4096)
def _with_defaults(kernel: Kernel) -> Semantics:
    parameters = inspect.signature(kernel.function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}
    return kernel.semantics.but(defaults={**defaults, **kernel.semantics.defaults})
