"""What the readers of both Paddle formats share: making ops, and turning Paddle's blocks into opstep's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import opstep.runtime.dialects.paddle.kernels  # noqa: F401 (It registers what `built_in` finds.)
from opstep.runtime.dialects.paddle.slots import Signature
from opstep.runtime.dialects.paddle.weights import read_weights
from opstep.runtime.errors import ModelError
from opstep.runtime.ir.plan import column
from opstep.runtime.ir.program import EMPTY, MAX_DEPTH, OWN_DOMAIN, Block, Op, Program, Slots, Variable
from opstep.runtime.ir.wiring import ports, wired
from opstep.runtime.ops.registry import built_in
from opstep.runtime.ops.validation import check_program

_HINTS = frozenset(
    [
        *("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr", "struct_name"),
        *("use_cudnn", "use_mkldnn", "use_onednn", "mkldnn_data_type", "onednn_data_type", "use_quantizer"),
        *("workspace_size_MB", "exhaustive_search", "use_addto", "x_data_format", "y_data_format", "out_threshold"),
        *("force_cpu", "place", "place_type", "force_fp32_output", "fuse_brelu_threshold", "fuse_alpha", "fuse_beta"),
        *("sparse", "is_sparse", "is_distributed", "remote_prefetch", "grad_inplace", "trainer_id", "table_names"),
        *("epmap", "height_sections", "stop_gradient", "persistable", "skip_eager_deletion_vars"),
        *("entry", "entry_config", "slot", "table_class"),
    ]
)
"""Attributes that say how or where Paddle runs or trains an op, and never what it computes."""

_SWITCHED_OFF = {False, "", (), 1.0, (1.0,)}
_OPTIMISATIONS = ("fuse_", "fused_", "Scale_", "scale_x", "scale_y", "scale_out")
"""The starts of attributes that Paddle's optimiser sets. One that is in use stays, for the kernel to refuse."""


def signature_of(domain: str, op_type: str) -> Signature | None:
    kernel = built_in(domain, op_type, 0)
    return None if kernel is None else kernel.signature


def meaningful(domain: str, op_type: str, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attributes that bear on the result."""
    kernel = built_in(domain, op_type, 0)
    taken = None if kernel is None else kernel.keywords

    def matters(name: str, value: Any) -> bool:
        if name in _HINTS:
            return False
        if name.startswith(_OPTIMISATIONS):
            return value is True or value not in _SWITCHED_OFF
        # Old files put these on ops that make no use of them.
        return taken is None or name in taken or name not in ("is_test", "data_format")

    return MappingProxyType({name: value for name, value in attrs.items() if matters(name, value)})


def port(op_type: str, name: str, holder: str, col: Any) -> Op:
    if type(col) is not int:
        raise ModelError(f'The {op_type} op of "{name}" has no col.')
    ends = ((holder,), (name,)) if op_type == "feed" else ((name,), (holder,))
    return Op(f"{op_type}:{name}", op_type, *ends, MappingProxyType({"col": col}), OWN_DOMAIN)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ModelError(f"The model's blocks are nested more than {MAX_DEPTH} deep, which is the limit.")


def assemble(draft: Block, stored: Mapping[str, Variable], path: Path, combined: Path | None) -> Program:
    """A program from its main block as Paddle has it, where inner blocks write to the variables around them."""
    weights, notes = read_weights(stored, path, combined)
    ops = list(draft.ops)
    sides = []
    for op_type in ("feed", "fetch"):
        # Paddle often lists feed ops backwards. They keep their places as a group.
        in_order = ports(draft, op_type)
        places = [index for index, op in enumerate(ops) if (op.domain, op.type) == (OWN_DOMAIN, op_type)]
        seen: set[str] = set()
        side = {}
        for index, op in zip(places, in_order, strict=True):
            ops[index] = replace(op, name=f"{op.name}#{op.attrs['col']}") if op.name in seen else op
            seen.add(op.name)
            (holder,), (name,) = (op.inputs, op.outputs) if op_type == "feed" else (op.outputs, op.inputs)
            side[column(holder, op.attrs["col"])] = draft.variables.get(name) or Variable(name)
        sides.append(side)
    feeds, fetches = sides
    if not fetches:
        raise ModelError(f'"{path}" has no fetch op, so it is not an inference model. Save it with paddle.jit.save.')
    variables = {**draft.variables, **{name: Variable(name, w.dtype, w.shape) for name, w in weights.items()}}
    main = _sealed(Block(draft.name, (*ops,), (), (), variables, MappingProxyType(weights)), (), {}, set())
    columns = {name: replace(variable, name=name) for name, variable in (feeds | fetches).items()}
    main = replace(
        main, inputs=(*feeds,), outputs=(*fetches,), variables=MappingProxyType(columns | {**main.variables})
    )
    name = path.name if path.suffix else path.absolute().parent.name
    program = Program(name, main, (*feeds.values(),), (*fetches.values(),))
    program = replace(program, notes=(*notes, *check_program(program)))
    return wired(program)  # This checks the holders and the cols.


def _sealed(draft: Block, carried: Sequence[str], outer: Mapping[str, Variable], known: Collection[str]) -> Block:
    """A block that takes the outer variables that it overwrites as its last inputs, and returns them.

    `known` are the outer names that have been written by the time that the block runs.
    """
    declared = {**outer, **draft.variables}
    own = {*draft.inputs, *carried, *draft.weights}
    known = {name for name in known if name not in draft.variables} | own
    ops = []
    for op in draft.ops:
        if op.blocks:
            op = _opener(op, declared, known)
        elif any(name not in known and _is_array(declared, name) for name in op.inputs):
            op = replace(op, inputs=tuple("" if n not in known and _is_array(declared, n) else n for n in op.inputs))
        written = [] if (op.domain, op.type) == (OWN_DOMAIN, "fetch") else op.outputs
        known.update(written)
        own.update(written)
        ops.append(op)
    order = dict.fromkeys([*draft.inputs, *carried, *(name for op in ops for name in op.outputs), *draft.weights])
    variables = {name: declared.get(name) or Variable(name) for name in order if name and name in own}
    inputs, outputs = (*draft.inputs, *carried), (*draft.outputs, *carried)
    return Block(draft.name, tuple(ops), inputs, outputs, MappingProxyType(variables), draft.weights or EMPTY)


def _is_array(declared: Mapping[str, Variable], name: str) -> bool:
    """An array is there from the start, empty. Until it is written, an op reads it as an omitted input."""
    return name in declared and declared[name].kind == "sequence"


def _opener(op: Op, declared: Mapping[str, Variable], known: Collection[str]) -> Op:
    assert op.slots is not None
    carried = list(
        dict.fromkeys(name for block in op.blocks.values() for name in _outer_writes(block) if name in declared)
    )
    operands = list(zip(op.inputs, op.slots.inputs, strict=True))
    slot = "carried"
    if op.domain == "paddle":
        # After the condition, the file lists whatever the block touches, with or without a value.
        operands[1:] = [pair for pair in operands[1:] if pair[0] in known and pair[0] not in carried]
        slot = "X" if op.type == "while" else "Input"
    operands += [(name if name in known else "", slot) for name in carried]
    return replace(
        op,
        inputs=tuple(name for name, _ in operands),
        outputs=(*op.outputs, *carried),
        slots=Slots(tuple(slot for _, slot in operands), op.slots.outputs + ("Out",) * len(carried)),
        blocks=MappingProxyType({role: _sealed(block, carried, declared, known) for role, block in op.blocks.items()}),
    )


def _outer_writes(draft: Block) -> Iterator[str]:
    for op in draft.ops:
        inner = (name for block in op.blocks.values() for name in _outer_writes(block))
        yield from (name for name in (*op.outputs, *inner) if name and name not in draft.variables)
