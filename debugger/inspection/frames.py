"""Which frame an op or a block is looked up in. The other parts of the inspector share this; panels never see it."""

from collections.abc import Sequence

from opstep.control import navigation
from opstep.control.stepper import Stepper
from opstep.runtime.execution.state import Frame
from opstep.runtime.ir.program import Block, Op


class Frames:
    def __init__(self, stepper: Stepper, task: int | None) -> None:
        self._stepper, self._task = stepper, task

    def of_block(self, block: Block) -> Frame | None:
        """The block's frame in the chosen task, around the next op, or else in the latest task that has it open."""
        tasks = self._stepper.state.tasks
        for frames in (self._chosen(), self._stepper.frames, *reversed(tasks)):
            for frame in frames:
                if frame.block is block:
                    return frame
        return None

    def of_op(self, op: Op) -> tuple[Frame, int] | None:
        """The open frame that the op belongs to, and its index there."""
        for frame in reversed(self._chosen()):
            if (index := frame.plan.indices.get(op.name)) is not None:
                return frame, index
        return navigation.locate(self._stepper, op)

    def _chosen(self) -> Sequence[Frame]:
        tasks = self._stepper.state.tasks
        if self._task is None or self._task >= len(tasks):
            return ()
        return tasks[self._task]
