"""How a program's blocks nest, and which of them the run is in."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from opstep.control.stepper import Stepper
from opstep.inspection.frames import Frames
from opstep.inspection.tally import Tally
from opstep.runtime.execution.state import DONE, Frame, Step
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.dialect import control_of, dialect_of, kernel_of


class BlockRun(NamedTuple):
    block: Block
    opener: Op | None
    """The op that runs it. The main block has none."""
    iteration: int | None
    """None unless that op is a loop."""
    exit: int | None = None
    """For a run that has finished, the position of the step that left it."""


class _Nesting:
    """Where each inner block and each inner op of a program sits."""

    def __init__(self, main: Block) -> None:
        self.openers = [index for index, op in plan_of(main).special.items() if op.blocks]
        self.parents: dict[Block, tuple[Op, Block]] = {}
        for op in (main.ops[index] for index in self.openers):
            for block, each in [(main, op), *(place for inner in op.blocks.values() for place in inner.walk())]:
                self.parents.update(dict.fromkeys(each.blocks.values(), (each, block)))
        self.homes = {op.name: block for block in self.parents for op in block.ops}
        self.openers += _run_by_definition(main)


def _run_by_definition(block: Block) -> list[int]:
    """The ops that have no kernel, and so may open a block that holds their definition."""
    kinds = {(op.domain, op.type, op.version): op for op in block.ops}
    defined = {kind for kind, op in kinds.items() if dialect_of(op).has_definition(op) and kernel_of(op) is None}
    return [i for i, op in enumerate(block.ops) if (op.domain, op.type, op.version) in defined] if defined else []


class Blocks:
    def __init__(self, stepper: Stepper, frames: Frames) -> None:
        self._stepper, self._frames = stepper, frames
        self._main_left = 0
        self._counted_at: object = None
        self._end: tuple[object, bool] = None, False

    def all(self) -> list[Block]:
        """The main one first."""
        return [self._stepper.program.block, *self._nesting.parents]

    def open(self) -> list[BlockRun]:
        """Those around the next op, outermost first."""
        return list(map(_described, self._stepper.frames))

    def finished(self) -> list[BlockRun]:
        """The last run of each of the program's blocks that has run and is not open, the latest first."""
        opened = {frame.block for frames in self._stepper.state.tasks for frame in frames}
        parents = self._nesting.parents
        exits = [exit for block, exit in self._frames.last_exits().items() if block in parents and block not in opened]
        return [run for exit in sorted(exits, reverse=True) if (run := self.left_at(exit))]

    def exits(self, block: Block) -> Sequence[int]:
        """For each run of the block that has finished, and that history has, the position of the step that left it."""
        return self._frames.exits(block)

    def left_at(self, exit: int) -> BlockRun | None:
        step = self._stepper.history.recorded(exit)
        return _described(step.left)._replace(exit=exit) if step and step.left else None

    def run_of(self, block: Block) -> BlockRun | None:
        """The run of the block that this inspector sees, if any."""
        frame = self._frames.of_block(block)
        return None if frame is None else _described(frame)

    def standing(self, block: Block) -> Literal["closed", "running", "finished"]:
        """A block is "closed" if this inspector sees no run of it."""
        frame = self._frames.of_block(block)
        if frame is None:
            return "closed"
        finished = frame.opener is not None and not frame.ready and 0 not in frame.waiting
        return "finished" if finished else "running"

    def may_yet_run(self, block: Block) -> bool:
        """Whether the run could still enter a block, from its start."""
        if self._stepper.state.done:
            return False
        opened = {frame.block: frame for frames in self._stepper.state.tasks for frame in frames}
        if any(frame.opener and frame.opener.control.repeats for frame in self._open_around(block, opened)):
            return True
        for (_, outer), (opener, _) in reversed(list(pairwise(self.chain(block)))):
            if opener and outer in opened:
                frame = opened[outer]
                entered = any(inner in opened for inner in opener.blocks.values())
                return frame.waiting[frame.plan.indices[opener.name]] != DONE and not entered
        return False

    def _open_around(self, block: Block, opened: dict[Block, Frame]) -> list[Frame]:
        return [opened[outer] for _, outer in self.chain(block) if outer in opened]

    def of(self, op: Op) -> Block | None:
        """None for an op of a standard op's definition, once the run has left that."""
        place = self._frames.of_op(op)
        return place[0].block if place else self._nesting.homes.get(op.name)

    def chain(self, block: Block) -> list[tuple[Op | None, Block]]:
        """The blocks from the main one down to this, each with the op that runs it."""
        chain: list[tuple[Op | None, Block]] = []
        for frame in self._stepper.frames:
            chain.append((frame.opener.op if frame.opener else None, frame.block))
            if frame.block is block:
                return chain
        opener, outer = self._nesting.parents.get(block, (None, None))
        return [*(self.chain(outer) if outer else ()), (opener, block)]

    def index_around(self, op: Op, block: Block) -> int | None:
        """The index in `block` of `op`, or of the op that has it in a block of its own, at any depth."""
        indices = plan_of(block).indices
        if op.name in indices:
            return indices[op.name]
        home = self.of(op)
        openers = [opener for opener, _ in self.chain(home) if opener] if home else []
        return next((indices[opener.name] for opener in openers if opener.name in indices), None)

    def owner(self, block: Block, name: str) -> Block:
        """The block that a name in `block` belongs to: that one, or one around it. A task owns what it took along."""
        if name in block.variables:
            return block
        started = {frames[0].block for frames in self._stepper.state.tasks[1:] if name in frames[0].refs}
        outers = (outer for _, outer in reversed(self.chain(block)))
        return next((outer for outer in outers if name in outer.variables or outer in started), block)

    def repeats(self, block: Block) -> bool:
        """Whether the block is a loop's body, or inside one."""
        return any(op and is_loop(op) for op, _ in self.chain(block))

    def count_into(self, tally: Tally, block: Block) -> bool:
        """Bring a tally of the block's ops up to date. False if the block is not open."""
        frame = self._frames.of_block(block)
        if frame is not None:
            tally.update(self._stepper, frame)
        return frame is not None

    def ops_left(self) -> int:
        """In the open blocks. A step forwards finishes no op of the main block but its own, which saves a count."""
        stepper, (main, *inner) = self._stepper, self._stepper.frames
        position = stepper.state.position
        step = stepper.history.recorded(position - 1)
        if step is not None and self._counted_at == (main, stepper.revision, position - 1):
            index = main.plan.indices.get(step.op.name)
            if index is not None and main.waiting[index] == DONE:
                self._main_left -= 1
        elif self._counted_at != (main, stepper.revision, position):
            self._main_left = _unfinished(main)
        self._counted_at = main, stepper.revision, position
        return self._main_left + sum(map(_unfinished, inner))

    def may_add_steps(self) -> bool:
        """Whether the number of steps is open: a block may yet be entered, and the run's end is not recorded."""
        main, *inner = self._stepper.frames
        blocks_ahead = bool(inner) or any(main.waiting[index] != DONE for index in self._nesting.openers)
        return blocks_ahead and not self._end_is_recorded()

    def _end_is_recorded(self) -> bool:
        """Whether the recorded future finishes every op that is left in the main block."""
        stepper, history = self._stepper, self._stepper.history
        position, main = stepper.state.position, stepper.frames[0]
        if position == history.horizon:
            return stepper.state.done
        if self._end[0] != (key := (stepper.revision, history.horizon)):
            future = history.journal[position - history.journal_start :]
            finishing = [step for step in future if step.op.name in main.plan.indices and _finishes(step)]
            self._end = key, len(finishing) == _unfinished(main)
        return self._end[1]

    @property
    def _nesting(self) -> _Nesting:
        main = self._stepper.program.block
        nesting: _Nesting | None = vars(main).get("nesting")
        if nesting is None:
            nesting = vars(main)["nesting"] = _Nesting(main)
        return nesting


def is_loop(op: Op) -> bool:
    control = control_of(op) if op.blocks else None
    return control is not None and control.repeats


def _described(frame: Frame) -> BlockRun:
    if frame.opener is None:
        return BlockRun(frame.block, None, None)
    return BlockRun(frame.block, frame.opener.op, frame.iteration if frame.opener.control.repeats else None)


def _unfinished(frame: Frame) -> int:
    return len(frame.waiting) - frame.waiting.count(DONE)


def _finishes(step: Step) -> bool:
    if step.effect is not None:
        return step.effect.outcome is not None
    return step.entered is None
