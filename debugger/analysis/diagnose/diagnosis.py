"""`diagnose`: one run, and the op that broke it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from opstep.analysis.diagnose.failure import Failure
from opstep.analysis.diagnose.forecast import Forecast
from opstep.analysis.diagnose.nonfinite import Spread
from opstep.analysis.diagnose.scan import Visitor, scan
from opstep.analysis.diagnose.severity import Judge
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, ranked
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.runtime.errors import FeedError, UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.ir.wiring import ports
from opstep.runtime.loading import Model
from opstep.session import Session, debug


@dataclass(repr=False, eq=False)
class Diagnosis(Report):
    """Made by `opstep.diagnose`."""

    culprit: Op | None
    findings: list[Finding]
    session: Session
    """The one that the findings' positions refer to."""
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        """Whether the whole run was looked at, and no fault was found."""
        return not self.interrupted and all(finding.severity != "fault" for finding in self.findings)

    @property
    def summary(self) -> str:
        lead = "Interrupted, so this is incomplete. " * self.interrupted
        if (op := self.culprit) is None:
            return lead + ("No fault was found." if self.ok else "No op is to blame.")
        module = f" in {'.'.join(op.module)}" if op.module and op.module[-1] not in op.name else ""
        source = f", from {op.source.file}:{op.source.line}" if op.source else ""
        return f"{lead}The culprit is {op}{module}{source}."

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "culprit": self.culprit and self.culprit.name, **super().to_dict()}


def diagnose(source: Model | Session, feed: Any = None, **debug_options: Any) -> Diagnosis:
    """Run a model and name the op that fails, or that makes a NaN, an infinity or a hidden overflow that matters.

    The options are those of `opstep.debug`, and the result's session stands at the culprit. Given a session, this
    looks at its whole run, edits included, and leaves it where it is. A run in float32 also forecasts which ops will
    overflow in float16.
    """
    if not isinstance(source, Session):
        return examine(debug(source, feed, **debug_options), own=True)
    if feed is not None or debug_options:
        raise UsageError("A session has its own feed and options, so pass it alone.")
    return examine(source, own=False)


def examine(session: Session, *, own: bool, quiet: bool = False) -> Diagnosis:
    stepper = (session if own else session.fork())._stepper
    stepper.breakpoints, stepper.watches = [], []
    spread, forecast = Spread(), Forecast()
    visitors: list[Visitor] = [spread.visit]
    if stepper.setup.precision is None or stepper.setup.precision.dtype.itemsize > 2:
        visitors.append(forecast.visit)
    failure: list[Finding] = []
    numeric: list[Finding] = []
    with Progress("Diagnosing, step", quiet=quiet) as progress:
        stop = scan(stepper, visitors, progress)
        with stepper.reading():
            if stop.reason != "done":
                failure.append(_failure(stepper, stop))
            if stop.op is not None and stop.error is not None and not isinstance(stop.error, FeedError):
                failure.extend(Failure(stepper, stop.op, stop.error.__cause__ or stop.error).origins())
            numeric.extend(Judge(stepper, spread, progress).findings())
    numeric.sort(key=lambda finding: math.inf if finding.position is None else finding.position)
    findings = ranked([*failure, *numeric, *forecast.findings()])
    fault = findings[0] if findings and findings[0].severity == "fault" else None
    if own and fault is not None and fault.position is not None and not failure:
        session.seek(fault.position)
    show(session, findings)
    return Diagnosis(fault.op if fault else None, findings, session, progress.interrupted)


def show(session: Session, findings: list[Finding]) -> None:
    """Hand findings to the session's panels."""
    with session._stepper.gate:
        session._stepper.findings = findings
        session._stepper.notify()


def _failure(stepper: Stepper, stop: Stop) -> Finding:
    op, position = stop.op, stepper.state.position
    if isinstance(stop.error, FeedError):
        col, given = next((col, given) for col, given in enumerate(stepper.feed.columns) if given.problem)
        op = ports(stepper.program.block, "feed")[col]
        return Finding("fault", "feed", op, stop.message.replace("\n-", ""), position, given.variable.name)
    return Finding("fault", stop.reason, op, stop.message, position, path=(op,) if op else ())
