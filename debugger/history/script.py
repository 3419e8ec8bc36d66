"""What the user decided along a run. With the feed, this is enough to repeat the run from any checkpoint."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field

from opstep.history.edits import Edit
from opstep.runtime.errors import OpError
from opstep.runtime.execution.state import Choice, Setup, State


@dataclass
class Script:
    choices: dict[int, Choice] = field(default_factory=dict)
    """By position, the steps that were taken out of turn."""
    setups: list[tuple[int, Setup]] = field(default_factory=list)
    """The positions from which another backend, or other user kernels, ran the ops."""
    edits: dict[int, tuple[Edit, ...]] = field(default_factory=dict)
    """By position, in order of position. The state at a position includes the edits made there."""

    def choice(self, state: State) -> Choice:
        choice = self.choices.get(state.position)
        if choice is None:
            return state.first_choice()
        if choice not in state.choices():
            raise OpError(
                f"Step {state.position + 1:,} cannot be repeated: an earlier op gave another result this time."
            )
        return choice

    def setup(self, position: int) -> Setup:
        return self.setups[bisect_right(self.setups, position, key=lambda change: change[0]) - 1][1]

    def apply_edits(self, state: State) -> None:
        for edit in self.edits.get(state.position, ()):
            edit.apply(state)

    def revert_edits(self, state: State) -> None:
        for edit in reversed(self.edits.get(state.position, ())):
            edit.revert(state)

    def until(self, position: int) -> Script:
        """A copy that ends at `position`, with the edits made there."""
        return Script(
            {at: choice for at, choice in self.choices.items() if at < position},
            [change for change in self.setups if change[0] < position],
            {at: edits for at, edits in self.edits.items() if at <= position},
        )
