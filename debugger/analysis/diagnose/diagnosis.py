"""`diagnose`: one run, and the op that broke it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opstep.analysis.calls.marks import CallMark, with_marks
from opstep.analysis.calls.screening import Screening
from opstep.analysis.calls.tracing import writers
from opstep.analysis.calls.wording import in_their_calls
from opstep.analysis.diagnose.examination import Examination
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, described, ranked
from opstep.runtime.errors import FeedError, UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.ir.wiring import ports
from opstep.runtime.loading import Model
from opstep.session import Session, debug, feed_of, record_run, recorded_calls


@dataclass(repr=False, eq=False)
class Diagnosis(Report):
    """Made by `opstep.diagnose`."""

    culprit: Op | None
    findings: list[Finding]
    session: Session
    """The one that the findings' positions refer to."""
    interrupted: bool = False
    call: int = 1
    """Which call of a stateful model the findings are about, from 1."""
    _of_many: bool = False

    @property
    def suspects(self) -> list[Op]:
        return [self.culprit] if self.culprit else []

    @property
    def ok(self) -> bool:
        """Whether the whole run was looked at, and no fault was found."""
        return not self.interrupted and all(finding.severity != "fault" for finding in self.findings)

    @property
    def summary(self) -> str:
        lead = "Interrupted, so this is incomplete. " if self.interrupted else ""
        if (op := self.culprit) is None:
            return lead + ("No fault was found." if self.ok else "No op is to blame.")
        return f"{lead}The culprit is {described(op)}{f', in call {self.call:,}' if self._of_many else ''}."

    def to_dict(self) -> dict[str, Any]:
        blame = {"culprit": self.culprit and self.culprit.name, "suspects": [op.name for op in self.suspects]}
        return {"ok": self.ok, **blame, "call": self.call, **super().to_dict()}


def diagnose(source: Model | Session, feed: Any = None, **debug_options: Any) -> Diagnosis:
    """Run a model and name the op that fails, or that makes a NaN, an infinity or a hidden overflow that matters.

    A quantizer that destroys its input is a fault too.

    The options are those of `opstep.debug`, and the result's session stands at the culprit. Given a session, this
    looks at its whole run, edits included, and leaves it where it is. A run in float32 also forecasts which ops will
    overflow in float16. Of many calls, the findings are about the first that has a fault.
    """
    if not isinstance(source, Session):
        return examine(debug(source, feed, **debug_options), own=True)
    if feed is not None or debug_options:
        raise UsageError("A session has its own feed and options, so pass it alone.")
    return examine(source, own=False)


def examine(session: Session, *, own: bool, quiet: bool = False) -> Diagnosis:
    """With `own`, the session was opened for this, so it is run itself and left at the culprit."""
    call, of_many = session.call, session.calls > 1
    refused: list[Finding] = []
    across_calls: list[Finding] = []
    marks: dict[int, CallMark] = {}
    progress = Progress("Diagnosing, step", quiet=quiet)
    examination = Examination(session.program, progress)
    with progress:
        if of_many:
            screening = Screening(session, recorded_calls(session, pausable=own), progress)
            marks, call = screening.marks, screening.first_faulty()
            across_calls += screening.notes(call)
        try:
            run = record_run(session, examination.visit, call=call, in_place=own)
        except FeedError as error:
            refused.append(_feed_fault(session, error, call))
        else:
            examination.judge(run)
            across_calls[:0] = writers(session, run, examination.findings(call))
    findings = ranked([*refused, *across_calls, *examination.findings(call)])
    findings = in_their_calls(findings) if of_many else findings
    fault = findings[0] if findings and findings[0].severity == "fault" else None
    # A session whose run has failed stays before the op that failed.
    if own and fault is not None and fault.position is not None and session.done:
        session.seek(fault.position)
    diagnosis = Diagnosis(fault.op if fault else None, findings, session, progress.interrupted, call, of_many)
    return with_marks(diagnosis, marks)


def _feed_fault(session: Session, error: FeedError, call: int) -> Finding:
    if call != session.call:
        session = session.fork()
        session.seek_call(call)
    col, given = next((col, given) for col, given in enumerate(feed_of(session).columns) if given.problem)
    op = ports(session.program.block, "feed")[col]
    advice = "Give the feed the dtypes and shapes that `session.program.feeds` lists."
    message = str(error).replace("\n-", "")
    return Finding("fault", "feed", op, message, 0, given.variable.name, advice=advice, call=call)
