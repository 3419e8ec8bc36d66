"""Asking what an op means. `declarations.Semantics` lists the answers.

semantics = semantics_of(op)
if semantics.indexes:
    indices = semantics.operands(op, inputs).array("indices")
"""

import functools
import inspect

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.declarations import NEUTRAL, Semantics
from opstep.runtime.ops.registry import WITHOUT_KERNEL, Kernel, built_in
from opstep.runtime.ops.user_kernels import user_kernels


def semantics_of(op: Op, kernel: Kernel | None = None) -> Semantics:
    """What the op declares. That is nothing if a user's kernel or a function of the model gives it its meaning.

    For a step that has run, pass its kernel, which may differ from the one in force.
    """
    if kernel is not None:
        return _with_defaults(kernel)
    if op.blocks or (op.domain, op.type) in user_kernels():
        return NEUTRAL
    kernel = built_in(op.domain, op.type, op.version)
    return WITHOUT_KERNEL.get((op.domain, op.type), NEUTRAL) if kernel is None else _with_defaults(kernel)


def _with_defaults(kernel: Kernel) -> Semantics:
    return NEUTRAL if kernel.semantics is NEUTRAL else _declared(kernel)


@functools.lru_cache(maxsize=4096)
def _declared(kernel: Kernel) -> Semantics:
    parameters = inspect.signature(kernel.function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}
    return kernel.semantics.but(defaults={**defaults, **kernel.semantics.defaults})
