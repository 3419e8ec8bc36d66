"""What the name of an op or a variable means, given the blocks that are open."""

from collections.abc import Sequence

from opstep.runtime.errors import UnknownName, UsageError, did_you_mean
from opstep.runtime.execution.state import Frame, State
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.values.ref import Ref


def find_op(program: Program, frames: Sequence[Frame], op: Op | str) -> Op:
    """The program's own op of this name. The ops that define a standard op are known only while its frame is open."""
    if not isinstance(op, Op | str):
        raise UsageError(f"An op is an Op or its name, not a {type(op).__name__}.")
    name = op if isinstance(op, str) else op.name
    inner = (candidate for frame in frames[1:] for candidate in frame.block.ops if candidate.name == name)
    return next(inner, None) or program.op(name)


def known_blocks(program: Program, frames: Sequence[Frame]) -> list[Block]:
    """The open blocks, outermost first, and then the program's others."""
    inner = (block for _, op in program.block.walk() for block in op.blocks.values())
    return list(dict.fromkeys([*(frame.block for frame in frames), *inner]))


def find_ref(state: State, frames: Sequence[Frame], name: str) -> Ref | None:
    """The value that the last of `frames` sees under this name, if it has one."""
    try:
        return state.find(frames, name) if name else None
    except LookupError:
        return None


def require_ref(state: State, frames: Sequence[Frame], name: str) -> Ref:
    if ref := find_ref(state, frames, name):
        return ref
    raise no_value(frames, name)


def no_value(frames: Sequence[Frame], name: str) -> UnknownName:
    """The error for a name that has no value in these frames."""
    for frame in reversed(frames):
        if writers := frame.plan.writers.get(name):
            return UnknownName(f'"{name}" has not been written yet: {frame.block.ops[writers[0]]} writes it.')
    names = (known for frame in frames for known in frame.block.variables)
    return UnknownName(f'There is no variable "{name}" in this scope.{did_you_mean(str(name), names)}')
