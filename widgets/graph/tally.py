"""How many of each node's ops are done, and how many are ready."""

import numpy as np

from opstep.inspection import Inspector
from opstep.runtime.execution.state import DONE, Frame
from opstep.widgets.graph.picture import Picture

_FEW_STEPS = 64


class Tally:
    """After a few steps in either direction it looks only at their ops, and at those that waited for them."""

    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        self._key: object = None
        self._position = 0
        self._waiting = np.zeros(0, int)
        self.done = self.ready = np.zeros(0, int)

    def update(self, seen: Inspector, frame: Frame) -> None:
        owners, size = self._picture.owners, len(self._picture.members) + 1
        touched = self._touched(seen, frame)
        if touched is None:
            self._waiting = np.array(frame.waiting, int)
            self.done, self.ready = (np.bincount(owners[self._waiting == n], minlength=size) for n in (DONE, 0))
        for index in touched or ():
            before, now = int(self._waiting[index]), frame.waiting[index]
            self._waiting[index] = now
            self.done[owners[index]] += (now == DONE) - (before == DONE)
            self.ready[owners[index]] += (now == 0) - (before == 0)
        self._key, self._position = (frame, seen.revision), seen.position

    def _touched(self, seen: Inspector, frame: Frame) -> set[int] | None:
        low, high = sorted((self._position, seen.position))
        if self._key != (frame, seen.revision) or high - low > _FEW_STEPS:
            return None
        touched: set[int] = set()
        for step in map(seen.recorded, range(low, high)):
            if step is None:
                return None
            if (index := frame.plan.indices.get(step.op.name)) is not None:
                touched.update([index], frame.plan.successors[index])
        return touched
