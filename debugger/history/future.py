"""A recorded future that was dropped, and that Undo can bring back."""

from collections.abc import Sequence
from dataclasses import dataclass

from opstep.history.call import Call
from opstep.history.edits import Edit
from opstep.runtime.execution.state import Setup


@dataclass(frozen=True, eq=False)
class Future:
    """It holds what the user did, and no values: those are computed again."""

    number: int
    position: int
    """The call, and the position in it, from which it was dropped."""
    call: Call
    """That call as it was recorded until then."""
    later: Sequence[Call]
    setup: Setup
    """What was to run the ops beyond its end."""
    last_edit: Edit | None
    """The last edit that was left standing."""
    cause: Edit | None
    """The edit that dropped it. None if the run went another way, by a step out of turn or on another backend."""

    @property
    def edit_count(self) -> int:
        own = [edits for position, edits in self.call.script.edits.items() if position > self.position]
        return sum(map(len, [*own, *(edits for call in self.later for edits in call.script.edits.values())]))

    @property
    def contents(self) -> str:
        """Words to follow "the recorded future", if it holds more than steps."""
        counts = [(self.edit_count, "edit"), (len(self.later), "later call")]
        parts = [f"{count:,} {noun}{'s' if count > 1 else ''}" for count, noun in counts if count]
        return f", with its {' and '.join(parts)}" if parts else ""
