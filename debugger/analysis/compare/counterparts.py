"""The reference's side of a finished comparison, for a view that shows it beside the session's."""

from collections.abc import Callable
from typing import NamedTuple

from opstep.analysis.compare.guided import GuidedRun
from opstep.analysis.compare.layouts import Layout
from opstep.analysis.compare.steps import written
from opstep.recording.record import is_port
from opstep.runtime.values.tensor import Value


class Counterpart(NamedTuple):
    name: str
    """What the reference calls it."""
    matched_by: str
    error: float
    layout: Layout
    load: Callable[[], Value]

    def value(self) -> Value:
        """In the session's layout. A session's is computed again if need be, which may take as long as its run."""
        return self.layout.apply(self.load())


class Counterparts:
    """It holds nothing of the first session, which can therefore be freed."""

    def __init__(self, guided: GuidedRun | None = None) -> None:
        pairs = guided.pairs.values() if guided else ()
        self._found = {
            (pair.step.position, pair.ref.name): Counterpart(
                pair.item.name, pair.how, pair.error, pair.layout, pair.item.load
            )
            for pair in pairs
        }
        ran = {step.op.name for step, _ in written(guided.run) if not is_port(step.op)} if guided else set()
        self.unpaired = frozenset(ran - {pair.step.op.name for pair in pairs})
        """The names of the ops that ran, and none of whose results has a counterpart."""

    def at(self, position: int, variable: str) -> Counterpart | None:
        """For the value of this name that was written by the step with so many steps before it."""
        return self._found.get((position, variable))
