"""How many ops of each group are done, and how many are ready."""

import numpy as np

from opstep.control.stepper import Stepper
from opstep.inspection.links import Indices
from opstep.runtime.execution.state import DONE, Frame

_FEW_STEPS = 64


class Tally:
    """`groups` numbers the group of each of a block's ops. `Blocks.count_into` keeps the counts up to date.

    After a few steps in either direction it looks only at their ops, and at those that waited for them.
    """

    def __init__(self, groups: Indices, size: int) -> None:
        self._groups, self._size = groups, size
        self._key: object = None
        self._position = 0
        self._waiting = np.zeros(0, int)
        self.done = self.ready = np.zeros(size, int)

    def update(self, stepper: Stepper, frame: Frame) -> None:
        groups = self._groups
        touched = self._touched(stepper, frame)
        if touched is None:
            self._waiting = np.array(frame.waiting, int)
            self.done = np.bincount(groups[self._waiting == DONE], minlength=self._size)
            self.ready = np.bincount(groups[self._waiting == 0], minlength=self._size)
        for index in touched or ():
            before, now = int(self._waiting[index]), frame.waiting[index]
            self._waiting[index] = now
            self.done[groups[index]] += (now == DONE) - (before == DONE)
            self.ready[groups[index]] += (now == 0) - (before == 0)
        self._key, self._position = (frame, stepper.revision), stepper.state.position

    def _touched(self, stepper: Stepper, frame: Frame) -> set[int] | None:
        low, high = sorted((self._position, stepper.state.position))
        if self._key != (frame, stepper.revision) or high - low > _FEW_STEPS:
            return None
        touched: set[int] = set()
        for step in map(stepper.history.recorded, range(low, high)):
            if step is None:
                return None
            if (index := frame.plan.indices.get(step.op.name)) is not None:
                touched.update([index], frame.plan.successors[index])
        return touched
