"""The families of ops that share a colour in the drawing."""

from opstep.inspection.own_ops import is_own, port_of
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.semantics import semantics_of


def family_of(op: Op) -> str:
    if port_of(op):
        return "port"
    return "control" if is_own(op) or op.blocks else semantics_of(op).family
