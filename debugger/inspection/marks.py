"""The positions of a run at which something happened."""

from opstep.control.breakpoints import Breakpoint
from opstep.control.stop import Stop
from opstep.inspection.inspector import Inspector
from opstep.inspection.steps import StepRecord
from opstep.runtime.ir.program import Op

_MOST = 4000


class Marks:
    """Positions on the timeline, as far as the journal knows them."""

    def __init__(self) -> None:
        self.breakpoints: list[int] = []
        """Just before an op at which an enabled breakpoint stops."""
        self.non_finite: list[int] = []
        """Just after an op that made a NaN or an Inf from finite inputs."""
        self.edits: list[int] = []
        self._key: object = None
        self._next = 0
        self._certain: list[int] = []
        self._stop: Stop | None = None
        self._stops_of_run: object = None
        self._stops: dict[int, list[Breakpoint]] = {}
        """Where the run has stopped, each with the breakpoints that could have stopped it."""

    def note_stop(self, seen: Inspector) -> None:
        """A breakpoint with a condition is marked only where it has stopped: a panel must not call predicates."""
        stop = seen.stop
        if self._stops_of_run != (seen.run_mark, seen.call):
            self._stops_of_run, self._stops = (seen.run_mark, seen.call), {}
        if stop is not self._stop and stop.reason == "breakpoint" and stop.op and len(self._stops) < _MOST:
            causes = [each for each in seen.breakpoints.on(stop.op) if each.enabled]
            if causes:
                self._stops[seen.position] = causes
        self._stop = stop

    def update(self, seen: Inspector) -> None:
        """Each call looks only at the steps that are new since the last."""
        armed, plain = seen.breakpoints.enabled(), seen.breakpoints.unconditional()
        if (key := (seen.revision, plain)) != self._key:
            self._key, self._next, self._certain, self.non_finite = key, 0, [], []
        for step in seen.steps.since(self._next):
            if plain and step.begins and any(each in plain for each in seen.breakpoints.on(step.op)):
                self._certain.append(step.position)
            if _makes_non_finite(step):
                self.non_finite.append(step.position + 1)
            self._next = step.position + 1
        for positions in (self._certain, self.non_finite):
            if len(positions) > _MOST:  # An endless loop must not fill the memory with marks.
                del positions[1::2]
        self.note_stop(seen)
        stopped = (position for position, causes in self._stops.items() if all(each in armed for each in causes))
        self.breakpoints = sorted({*self._certain, *stopped})
        self.edits = sorted({edit.position for edit in seen.steps.edits()})

    def non_finite_origins(self, seen: Inspector) -> list[Op]:
        """The ops so far that made a NaN or an Inf from finite inputs."""
        self.update(seen)
        steps = (seen.steps.at(at - 1) for at in self.non_finite if at <= seen.position)
        return [step.op for step in steps if step]


def _makes_non_finite(step: StepRecord) -> bool:
    """A mask among the weights or the feed does not excuse the op that reads it."""
    if all(output.is_finite() is not False for output in step.outputs):
        return False
    return all(given.is_finite() is not False for given in step.inputs if given.written_at is not None)
