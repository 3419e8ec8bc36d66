"""A Program, to and from the manifest of a saved file."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from opstep.runtime.archive.container import Archive, Writer
from opstep.runtime.archive.values import read_entries, read_variable, text, write_entries, write_variable
from opstep.runtime.errors import ModelError
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import (
    MAX_DEPTH,
    MAX_OPS,
    Block,
    Op,
    Program,
    Slots,
    Source,
    default_feed_of,
    gradient_note_of,
    ops_by_name,
    overridable_of,
    updates_of,
)
from opstep.runtime.ir.wiring import wired
from opstep.runtime.ops.dialect import dialect_of
from opstep.runtime.ops.validation import check_program
from opstep.runtime.values.tensor import Tensor


def write_program(writer: Writer, program: Program) -> None:
    message = writer.manifest.program
    message.name = program.name
    message.notes.extend(program.notes)
    sides = [
        (message.feeds, program.feeds),
        (message.fetches, program.fetches),
        (message.overridable, overridable_of(program)),
    ]
    for messages, variables in sides:
        for variable in variables:
            write_variable(writer, messages.add(), variable)
    write_entries(writer, message.default_feed, default_feed_of(program))
    message.updates.extend(updates_of(program))
    message.gradient_note = gradient_note_of(program)
    _write_block(writer, program.block)


def read_program(archive: Archive) -> Program:
    message = archive.manifest.program
    if sum(len(block.ops) for block in message.blocks) > MAX_OPS:
        raise ModelError(f"The program has more than {MAX_OPS:,} ops, which is the limit.")
    with archive.decoding():
        block = _read_block(archive, dict(enumerate(message.blocks)), len(message.blocks) - 1, 0)
        feeds, fetches, overridable = (
            tuple(read_variable(archive, variable) for variable in side)
            for side in (message.feeds, message.fetches, message.overridable)
        )
        recorded = MappingProxyType(read_entries(archive, message.default_feed)), _texts(message.updates)
        name, notes, gradient_note = text(message.name), _texts(message.notes), text(message.gradient_note)
        program = Program(name, block, feeds, fetches, notes, overridable, *recorded, gradient_note)
        for _, op in block.walk():
            dialect_of(op).check_saved(op)
        if len(ops_by_name(program)) != sum(1 for _ in block.walk()):
            raise ValueError("two ops have the same name")
        check_program(program)
        check_program(wired(program))
    return program


def _write_block(writer: Writer, block: Block) -> int:
    """Returns the block's index."""
    inner = [{role: _write_block(writer, child) for role, child in op.blocks.items()} for op in block.ops]
    blocks = writer.manifest.program.blocks
    message = blocks.add(name=block.name, inputs=block.inputs, outputs=block.outputs)
    for variable in block.variables.values():
        write_variable(writer, message.variables.add(), variable)
    write_entries(writer, message.weights, block.weights, are_weights=True)
    for op, indices in zip(block.ops, inner, strict=True):
        dialect_of(op).check_saved(op)
        saved = message.ops.add(
            name=op.name,
            type=op.type,
            inputs=op.inputs,
            outputs=op.outputs,
            domain=op.domain,
            version=op.version,
            module=op.module,
            source=op.source and {"file": op.source.file, "line": op.source.line, "code": op.source.code},
            slots=op.slots and op.slots._asdict(),
            forward=op.forward,
        )
        write_entries(writer, saved.attrs, op.attrs)
        write_entries(writer, saved.blocks, indices)
    return len(blocks) - 1


def _read_block(archive: Archive, unread: dict[int, Any], index: int, depth: int) -> Block:
    """Each block is read once at most, so no file can make a cycle of them."""
    if depth > MAX_DEPTH:
        raise ModelError(f"The program's blocks nest more than {MAX_DEPTH} deep, which is the limit.")
    message = unread.pop(index)
    ops = tuple(
        Op(
            text(op.name),
            text(op.type),
            _texts(op.inputs),
            _texts(op.outputs),
            MappingProxyType(read_entries(archive, op.attrs)),
            text(op.domain),
            op.version,
            _texts(op.module),
            Source(text(op.source.file), op.source.line, text(op.source.code)) if op.HasField("source") else None,
            MappingProxyType(
                {
                    role: _read_block(archive, unread, at, depth + 1)
                    for role, at in read_entries(archive, op.blocks).items()
                }
            ),
            Slots(_texts(op.slots.inputs), _texts(op.slots.outputs)) if op.HasField("slots") else None,
            text(op.forward) if op.HasField("forward") else None,
        )
        for op in message.ops
    )
    variables = {variable.name: variable for variable in (read_variable(archive, item) for item in message.variables)}
    weights = read_entries(archive, message.weights)
    inputs, outputs = _texts(message.inputs), _texts(message.outputs)
    block = Block(text(message.name), ops, inputs, outputs, MappingProxyType(variables), MappingProxyType(weights))
    if not all(isinstance(weight, Tensor) for weight in weights.values()):
        raise ValueError("a weight is not a tensor")
    if undeclared := {*inputs, *weights, *plan_of(block).writers} - variables.keys():
        raise ValueError(f'"{min(undeclared)}" is not declared')
    return block


def _texts(strings: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(text, strings))
