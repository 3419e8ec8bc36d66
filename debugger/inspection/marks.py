"""The positions of a run at which something happened."""

from opstep.control.breakpoints import BreakRule
from opstep.control.stop import Stop
from opstep.inspection.values import ValueInspector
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
        self._stops: dict[int, list[BreakRule]] = {}
        """Where the run has stopped, each with the breakpoints that could have stopped it."""

    def note_stop(self, seen: ValueInspector) -> None:
        """A breakpoint with a condition is marked only where it has stopped: a panel must not call predicates."""
        stop = seen.stop
        if self._stops_of_run != seen.run_mark:
            self._stops_of_run, self._stops = seen.run_mark, {}
        if stop is not self._stop and stop.reason == "breakpoint" and stop.op and len(self._stops) < _MOST:
            causes = [each for each in seen.breakpoints if each.enabled and each.selects(stop.op)]
            if causes:
                self._stops[seen.position] = causes
        self._stop = stop

    def update(self, seen: ValueInspector) -> None:
        """Each call looks only at the steps that are new since the last."""
        history = seen._stepper.history
        armed = [each for each in seen.breakpoints if each.enabled]
        plain = [each for each in armed if each.when is None and each.hit is None]
        if (key := (seen.revision, plain)) != self._key:
            self._key, self._next, self._certain, self.non_finite = key, 0, [], []
        for step in history.journal[max(self._next - history.journal_start, 0) :]:
            if step.begins and any(each.selects(step.op) for each in plain):
                self._certain.append(step.position)
            if any(seen.is_finite(ref) is False for ref in step.outputs) and not any(
                ref.key >= 0 and seen.is_finite(ref) is False for ref in step.inputs
            ):
                self.non_finite.append(step.position + 1)
            self._next = step.position + 1
        for positions in (self._certain, self.non_finite):
            if len(positions) > _MOST:  # An endless loop must not fill the memory with marks.
                del positions[1::2]
        self.note_stop(seen)
        stopped = (position for position, causes in self._stops.items() if all(each in armed for each in causes))
        self.breakpoints = sorted({*self._certain, *stopped})
        self.edits = sorted({edit.position for edit in seen.edits})

    def non_finite_origins(self, seen: ValueInspector) -> list[Op]:
        """The ops so far that made a NaN or an Inf from finite inputs."""
        self.update(seen)
        steps = (seen.recorded(at - 1) for at in self.non_finite if at <= seen.position)
        return [step.op for step in steps if step]
