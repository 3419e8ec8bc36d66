"""Copies of the executor's state, from which any later position can be reached."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field

from opstep.runtime.execution.state import State
from opstep.runtime.values.sequences import nbytes_of
from opstep.runtime.values.tensor import Value

MIN_SPACING = 512


@dataclass
class Checkpoints:
    """They are taken before the edits at their position. The first, at position 0, is always kept."""

    states: list[State]
    limit: int
    sizes: list[int] = field(default_factory=lambda: [0])
    nbytes: int = 0
    spacing: int = field(default_factory=lambda: MIN_SPACING)
    due: int = field(default_factory=lambda: MIN_SPACING)

    def offer(self, state: State) -> None:
        """Keep a copy of `state` if it fits. When they outgrow their share, every second one goes."""
        entries = _entries_in(state)
        self.due = state.position + max(self.spacing, entries // 4)  # Copying must stay cheap beside the steps.
        size = 1000 + 50 * entries
        if size <= self.limit:
            size += sum(map(_bytes_of, state.live.values()))
        if size > self.limit:
            return
        self.states.append(state.copy())
        self.sizes.append(size)
        self.nbytes += size
        while self.nbytes > self.limit:
            self._keep(slice(None, None, 2))
            self.spacing *= 2

    def before(self, position: int) -> State:
        """The last one at or before `position`."""
        return self.states[self._count_until(position) - 1]

    def around(self, position: int) -> list[State]:
        count = self._count_until(position)
        return self.states[count - 1 : count + 1]

    def drop_after(self, position: int) -> None:
        self._keep(slice(self._count_until(position)))
        self.due = min(self.due, position + self.spacing)

    def _count_until(self, position: int) -> int:
        return bisect_right(self.states, position, key=lambda state: state.position)

    def _keep(self, which: slice) -> None:
        self.states, self.sizes = self.states[which], self.sizes[which]
        self.nbytes = sum(self.sizes)


def copying_cost(state: State) -> int:
    """How many recorded steps can be applied in the time that it takes to copy `state`."""
    return 4 + _entries_in(state) // 50


def _entries_in(state: State) -> int:
    """A measure of the work of copying `state`."""
    return len(state.live) + sum(len(frame.refs) + len(frame.waiting) // 4 for task in state.tasks for frame in task)


def _bytes_of(value: Value) -> int:
    """With what Python needs for each tensor."""
    return nbytes_of(value) + 300 * (len(value) if isinstance(value, tuple) else 1)
