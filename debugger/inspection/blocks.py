"""Which block an op or a variable is in, and which frame has that block open."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opstep.control import navigation
from opstep.inspection.run import RunInspector
from opstep.runtime.execution.state import DONE, Frame
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.dialect import control_of


class _Nesting:
    """Where each inner block and each inner op of a program sits."""

    def __init__(self, main: Block) -> None:
        self.openers = [index for index, op in plan_of(main).special.items() if op.blocks]
        self.parents: dict[Block, tuple[Op, Block]] = {}
        for op in (main.ops[index] for index in self.openers):
            for block, each in [(main, op), *(place for inner in op.blocks.values() for place in inner.walk())]:
                self.parents.update(dict.fromkeys(each.blocks.values(), (each, block)))
        self.homes = {op.name: block for block in self.parents for op in block.ops}


def _nesting(main: Block) -> _Nesting:
    nesting: _Nesting | None = vars(main).get("nesting")
    if nesting is None:
        nesting = vars(main)["nesting"] = _Nesting(main)
    return nesting


class BlockInspector(RunInspector):
    _focus: Sequence[Frame] = ()

    @property
    def has_channels(self) -> bool:
        return bool(self.frames[0].plan.effects)

    def blocks(self) -> list[Block]:
        """All of the program's, the main one first."""
        main = self._stepper.program.block
        return [main, *_nesting(main).parents]

    def may_enter_blocks(self) -> bool:
        """Whether the number of steps to come is still open."""
        main = self.frames[0]
        return len(self.frames) > 1 or any(main.waiting[index] != DONE for index in _nesting(main.block).openers)

    @contextmanager
    def in_task(self, task: int | None) -> Iterator[None]:
        """Several tasks may be in one block. Inside this, its ops and variables are those of `task`."""
        before, tasks = self._focus, self.tasks
        self._focus = tasks[task] if task is not None and task < len(tasks) > 1 else ()
        try:
            yield
        finally:
            self._focus = before

    def _locate(self, op: Op) -> tuple[Frame, int] | None:
        for frame in reversed(self._focus):
            if (index := frame.plan.indices.get(op.name)) is not None:
                return frame, index
        return navigation.locate(self._stepper, op)

    def task_of(self, op: Op) -> int | None:
        """The task whose frame `status` and the values of the op come from."""
        place = self._locate(op)
        return place and next(task for task, frames in enumerate(self.tasks) if place[0] in frames)

    def depth_of(self, block: Block) -> int | None:
        """The index of the block's frame, if it is open."""
        return next((depth for depth, frame in enumerate(self.frames) if frame.block is block), None)

    def index_around(self, op: Op, block: Block) -> int | None:
        """The index in `block` of `op`, or of the op that has it in a block of its own, at any depth."""
        indices = plan_of(block).indices
        if op.name in indices:
            return indices[op.name]
        openers = [opener for opener, _ in self.chain(home) if opener] if (home := self.block_of(op)) else []
        return next((indices[opener.name] for opener in openers if opener.name in indices), None)

    def block_of(self, op: Op) -> Block | None:
        """None for an op of a standard op's definition, once the run has left that."""
        place = self._locate(op)
        return place[0].block if place else _nesting(self._stepper.program.block).homes.get(op.name)

    def chain(self, block: Block) -> list[tuple[Op | None, Block]]:
        """The blocks from the main one down to this, each with the op that runs it."""
        if (depth := self.depth_of(block)) is not None:
            return [(frame.opener.op if frame.opener else None, frame.block) for frame in self.frames[: depth + 1]]
        opener, outer = _nesting(self._stepper.program.block).parents.get(block, (None, None))
        return [*(self.chain(outer) if outer else ()), (opener, block)]

    def owner(self, block: Block, name: str) -> Block:
        """The block that a name in `block` belongs to: that one, or one around it. A task owns what it took along."""
        if name in block.variables:
            return block
        started = {frames[0].block for frames in self.tasks[1:] if name in frames[0].refs}
        outers = (outer for _, outer in reversed(self.chain(block)))
        return next((outer for outer in outers if name in outer.variables or outer in started), block)

    def frame_of(self, block: Block) -> Frame | None:
        """The block's frame in the task in focus, around the next op, or else in the latest task that has it open."""
        frames = (*self._focus, *self.frames, *(frame for task in reversed(self.tasks) for frame in task))
        return next((frame for frame in frames if frame.block is block), None)

    def repeats(self, block: Block) -> bool:
        """Whether the block is a loop's body, or inside one."""
        return any(op and (control := control_of(op)) and control.repeats for op, _ in self.chain(block))
