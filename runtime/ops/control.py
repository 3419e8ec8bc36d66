"""Ops that run blocks: branches, loops and function calls.

Such an op gets a turn when it becomes ready, and another each time its block has finished. Like a kernel, a turn is a
pure function of its values, so the executor can repeat it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opstep.runtime.ir.program import Block, Op
from opstep.runtime.values.tensor import Tensor, Value, describe

Entry = tuple[Block, Sequence[Value]]
Rows = Sequence[Sequence[Value]]


@dataclass(frozen=True, slots=True)
class Turn:
    op: Op
    inputs: Sequence[Value]
    iteration: int
    """How many times a block has run."""
    results: Sequence[Value]
    """What it returned the last time."""


class Control(ABC):
    repeats = True

    @abstractmethod
    def enter(self, turn: Turn) -> Entry | None:
        """The block to run now and its inputs, or None when the op is finished."""

    @abstractmethod
    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        """The op's outputs. `gathered` has a row for each iteration."""

    def first_gathered(self, op: Op) -> int | None:
        """The block's outputs from this index on are kept from every iteration."""
        return None


class Call(Control):
    repeats = False

    def __init__(self, block: Block) -> None:
        self._block = block

    def enter(self, turn: Turn) -> Entry | None:
        omitted = [None] * (len(self._block.inputs) - len(turn.inputs))
        return None if turn.iteration else (self._block, [*turn.inputs, *omitted])

    def leave(self, turn: Turn, gathered: Rows) -> Sequence[Value]:
        return turn.results[: len(turn.op.outputs)]


def block_of(op: Op, role: str) -> Block:
    if role not in op.blocks:
        raise ValueError(f'the attribute "{role}" is missing')
    return op.blocks[role]


def scalar_of(value: Value, what: str) -> Any:
    if not isinstance(value, Tensor) or value.size != 1:
        raise ValueError(f"{what} must have exactly one element, got {describe(value)}")
    return value.numpy().item()
