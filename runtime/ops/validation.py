"""The checks that every program passes when it is made, whichever format it comes from."""

from opstep.runtime.errors import listed
from opstep.runtime.ir.program import OWN_DOMAIN, Op, Program
from opstep.runtime.ir.validation import check_graph
from opstep.runtime.ops.dialect import control_of, dialect_of, kernel_of


def check_program(program: Program) -> list[str]:
    """Raise for a cycle or an input that nothing produces. Return the notes."""
    notes = check_graph(program, may_overwrite=lambda op: dialect_of(op).overwrites)
    kinds = {(op.domain, op.type, op.version): op for _, op in program.block.walk()}
    if unknown := [op for op in kinds.values() if not _is_known(op)]:
        names = listed(sorted({f"{op.domain}.{op.type}".lstrip(".") for op in unknown}))
        fallback = dialect_of(unknown[0]).fallback
        supplier = f"{fallback} or an" if fallback else "An"
        notes.append(f"opstep has no kernel of its own for {names}. {supplier} @opstep.kernel must supply it.")
    return notes


def _is_known(op: Op) -> bool:
    return op.domain == OWN_DOMAIN or bool(kernel_of(op) or control_of(op)) or dialect_of(op).has_definition(op)
