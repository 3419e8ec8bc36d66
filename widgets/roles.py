"""What an op's operands are for, such as "indices" or "Filter"."""

import functools
from collections.abc import Sequence
from typing import Any

from onnx import defs

from opstep.runtime.ir.program import Op, Slots


def roles_of(op: Op) -> Slots:
    """Paddle's slots, or the names that the ONNX standard gives. An operand that has none gets ""."""
    return op.slots or _standard(op.domain, op.type, op.version, len(op.inputs), len(op.outputs))


@functools.lru_cache(maxsize=1024)
def _standard(domain: str, op_type: str, version: int, inputs: int, outputs: int) -> Slots:
    if not 0 < version < 1 << 31 or not defs.has(op_type, version, domain):
        return Slots(("",) * inputs, ("",) * outputs)
    schema = defs.get_schema(op_type, version, domain)

    def names(formals: Sequence[Any], count: int) -> tuple[str, ...]:
        """A lone operand needs no name, and those of a list share theirs."""
        single = [formal.name for formal in formals if formal.option.name != "Variadic"] if count > 1 else []
        return (*single, *[""] * count)[:count]

    return Slots(names(schema.inputs, inputs), names(schema.outputs, outputs))
