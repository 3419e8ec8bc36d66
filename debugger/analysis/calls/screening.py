"""Which call `diagnose` should look at: the first that has a fault.

A full examination takes several times as long as a call. So each call is first only run, and examined if that shows
a failure, a NaN or an infinity.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing

from opstep.analysis.calls.marks import CallMark
from opstep.analysis.calls.wording import spanned
from opstep.analysis.diagnose.examination import Examination
from opstep.analysis.diagnose.health import health
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.recording.calls import RecordedCalls
from opstep.runtime.errors import FeedError, listed
from opstep.runtime.execution.state import Step
from opstep.runtime.values.tensor import Value
from opstep.session import Session, record_run

STEPS_SCANNED = 200_000
"""Up to so many steps in all, which take some seconds, every value is seen even where calls could run whole."""


class Screening:
    def __init__(self, session: Session, calls: RecordedCalls, progress: Progress) -> None:
        self._session, self._calls, self._progress = session, calls, progress
        self._signs: set[tuple[str, bool]] = set()
        """Of the call that is being screened: each variable that is not finite, and whether it has a NaN."""
        self._stepped = False
        self._unseen: list[int] = []
        """The calls that ran in one piece."""
        self.marks: dict[int, CallMark] = {}

    def first_faulty(self) -> int:
        """Where no call shows a fault, this is the present one, unless that has a fault which screening cannot see."""
        calls = self._calls
        harmless: set[tuple[str, bool]] = set()
        passed: list[int] = []
        patience = 1
        whole = len(calls.numbers) * len(calls.program.ops) > STEPS_SCANNED
        for outcome in calls.outcomes(self._look, whole=whole):
            self._progress.advance(f"call {outcome.call:,} of {calls.numbers[-1]:,}", 0)
            for name, value in (outcome.outputs or {}).items():
                self._note(name, value)
            if outcome.outputs is not None and not self._stepped:
                self._unseen.append(outcome.call)
            signs, self._signs, self._stepped = self._signs, set(), False
            if outcome.outputs is None:
                return self._earliest(passed, outcome.call)
            if not signs:
                self.marks[outcome.call] = CallMark("fine", "no NaN or infinity")
                continue
            self.marks[outcome.call] = CallMark("close", f"not finite: {listed(sorted({name for name, _ in signs}))}")
            # What was harmless once, as a mask is, is looked at again after ever longer pauses.
            if signs <= harmless and len(passed) < patience:
                passed.append(outcome.call)
            elif self._has_fault(outcome.call):
                return self._earliest(passed, outcome.call)
            else:
                harmless, passed, patience = harmless | signs, [], 2 * len(passed) + 1
        if passed and self._has_fault(passed[-1]):
            return self._earliest(passed[:-1], passed[-1])
        if self._has_fault(calls.present):
            return self._earliest(range(calls.numbers.start, calls.present), calls.present)
        return calls.present

    def notes(self, call: int) -> list[Finding]:
        """What the screening could not see, for a diagnosis of `call`."""
        if not (unseen := [number for number in self._unseen if number != call]):
            return []
        message = (
            f"In {spanned(unseen[0], unseen[-1])}, only the outputs were looked at. A NaN or an overflow that a later "
            "op hides would not show there."
        )
        advice = 'To look at every value, call seek_call(1), watch("nan"), watch("inf") and cont().'
        return [Finding("note", "screened", None, message, advice=advice, call=call)]

    def _look(self, step: Step, values: Sequence[Value]) -> None:
        self._stepped = True
        for ref, value in zip(step.outputs, values, strict=False):
            self._note(ref.name, value)

    def _note(self, name: str, value: Value) -> None:
        if (found := health(value)) and (found.nan or found.inf):
            self._signs.add((name, found.nan))

    def _earliest(self, before: Sequence[int], faulty: int) -> int:
        """The call at which a fault sets in, of one that has it and those before that were not examined."""
        if not before or not self._has_fault(before[-1]):
            return faulty
        return before[bisect_left(before, True, hi=len(before) - 1, key=self._has_fault)]

    def _has_fault(self, call: int) -> bool:
        examination = Examination(self._session.program, self._progress)
        try:
            with closing(record_run(self._session, examination.visit, call=call)) as run:
                examination.judge(run)
        except FeedError:
            return True
        return any(finding.severity == "fault" for finding in examination.findings(call))
