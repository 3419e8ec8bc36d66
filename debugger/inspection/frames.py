"""Which frame an op or a block is looked up in. The other parts of the inspector share this; panels never see it.

A block that has finished has no open frame, but the record of the step that left it keeps the frame. So one run of a
block is known by the position of that step, its "exit".
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opstep.control import navigation
from opstep.control.stepper import Stepper
from opstep.inspection.structure import structure_of
from opstep.runtime.execution.state import Frame, Step
from opstep.runtime.ir.program import Block, Op


class Viewpoint(NamedTuple):
    """Which run of a block is meant, where there are several."""

    task: int | None = None
    exit: int | None = None
    """That of a finished run. The blocks around it are then seen in the runs that held it."""


class _Exits:
    """By block, the exits that the journal has. Each update looks only at the steps that are new."""

    def __init__(self) -> None:
        self.by_block: dict[Block, list[int]] = defaultdict(list)
        self._key: object = None
        self._read = 0

    def update(self, stepper: Stepper) -> None:
        history = stepper.history
        if self._key != (key := (stepper.revision, history.journal_start)) or len(history.journal) < self._read:
            self._key, self._read = key, 0
            self.by_block.clear()
        for step in history.journal[self._read :]:
            if step.left is not None:
                self.by_block[step.left.block].append(step.position)
        self._read = len(history.journal)


_exits: WeakKeyDictionary[Stepper, _Exits] = WeakKeyDictionary()


class Frames:
    def __init__(self, stepper: Stepper, viewpoint: Viewpoint) -> None:
        self._stepper, self._viewpoint = stepper, viewpoint

    def of_block(self, block: Block) -> Frame | None:
        """The block's frame at the viewpoint, around the next op, or else in the latest task that has it open."""
        tasks = self._stepper.state.tasks
        for frames in (self._chosen, self._stepper.frames, *reversed(tasks)):
            for frame in frames:
                if frame.block is block:
                    return frame
        return None

    def of_op(self, op: Op) -> tuple[Frame, int] | None:
        """The frame that the op belongs to, and its index there."""
        for frame in reversed(self._chosen):
            if (index := frame.plan.indices.get(op.name)) is not None:
                return frame, index
        return navigation.locate(self._stepper, op)

    def task_of(self, frame: Frame) -> int | None:
        tasks = self._stepper.state.tasks
        own = next((task for task, frames in enumerate(tasks) if frame in frames), None)
        return self._exit.task if own is None and self._exit else own

    def exits(self, block: Block) -> Sequence[int]:
        """Those of the block's runs that finished before the present position, as far as the journal has them."""
        exits = self._exits_by_block().get(block, [])
        return exits[: bisect_left(exits, self._stepper.state.position)]

    def last_exits(self) -> dict[Block, int]:
        """For each block that has finished before the present position."""
        position = self._stepper.state.position
        exits = self._exits_by_block().items()
        return {block: each[bisect_left(each, position) - 1] for block, each in exits if each[0] < position}

    def _exits_by_block(self) -> dict[Block, list[int]]:
        exits = _exits.setdefault(self._stepper, _Exits())
        exits.update(self._stepper)
        return exits.by_block

    @cached_property
    def _exit(self) -> Step | None:
        position = self._viewpoint.exit
        if position is None or position >= self._stepper.state.position:
            return None
        step = self._stepper.history.recorded(position)
        return step if step and step.left else None

    @cached_property
    def _chosen(self) -> Sequence[Frame]:
        """The frames at the viewpoint, outermost first. An inspector with a viewpoint is made for one drawing."""
        tasks = self._stepper.state.tasks
        task = self._exit.task if self._exit else self._viewpoint.task
        opened = tasks[task] if task is not None and task < len(tasks) else []
        finished = [] if self._exit is None else self._finished_around(self._exit)
        blocks = {frame.block for frame in finished}
        return [*(frame for frame in opened if frame.block not in blocks), *reversed(finished)]

    def _finished_around(self, step: Step) -> list[Frame]:
        """The frame that a step left, and those around it that have finished since, innermost first."""
        assert step.left is not None
        frame = step.left
        for block, exits in self._exits_by_block().items():
            if step.op.name not in structure_of(block).indices:
                continue
            for position in exits[bisect_left(exits, step.position) :]:
                later = self._stepper.history.recorded(position)
                if position < self._stepper.state.position and later and later.task == step.task:
                    return [frame, *self._finished_around(later)]
        return [frame]
