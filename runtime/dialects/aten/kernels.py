"""A kernel for any op that torch's dispatcher has. It is made when it is first asked for."""

import functools
from dataclasses import dataclass

from opstep.runtime.dialects.aten.added_ops import ADDED_OPS
from opstep.runtime.dialects.aten.allowed import reaches_outside
from opstep.runtime.dialects.aten.overloads import overload_named
from opstep.runtime.dialects.aten.replay import replay
from opstep.runtime.dialects.aten.semantics import declared, semantics_for
from opstep.runtime.ops.registry import Kernel


@dataclass(frozen=True, eq=False)
class _TorchKernel(Kernel):
    @functools.cached_property
    def keywords(self) -> frozenset[str] | None:
        """An overload of torch's has a schema in place of a Python signature."""
        return frozenset(self.signature.parameters)


def kernel_for(op_type: str) -> Kernel | None:
    if op_type in ADDED_OPS:
        return Kernel(ADDED_OPS[op_type], semantics=declared(op_type), runner=replay)
    overload = overload_named(op_type)
    if overload is None or reaches_outside(overload):
        return None
    return _TorchKernel(overload.function, signature=overload, semantics=semantics_for(overload), runner=replay)
