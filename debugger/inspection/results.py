"""What each analysis last found about a session, kept for its panels."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from opstep.analysis.compare.result import Comparison, counterparts_of
from opstep.analysis.findings import Finding
from opstep.analysis.report import Report
from opstep.session import Session, stepper_of


@dataclass(frozen=True, eq=False)
class Stored:
    analysis: str
    """The name of the public call, such as "compare"."""
    result: Any
    """A copy of its `Report` without the session, which could otherwise never be freed."""
    run_mark: object
    """The session's, when the result was stored. If it has another now, the run has changed since."""

    @property
    def findings(self) -> list[Finding]:
        findings: list[Finding] = self.result.findings
        return findings

    @cached_property
    def suspects(self) -> frozenset[str]:
        """The names of a comparison's suspects."""
        return frozenset(op.name for op in self.result.suspects)

    @property
    def unpaired(self) -> frozenset[str]:
        """The names of the ops that ran, and for which a comparison found no counterpart."""
        return counterparts_of(self.result).unpaired

    @property
    def is_comparison(self) -> bool:
        return isinstance(self.result, Comparison)


_stored: WeakKeyDictionary[Session, dict[str, Stored]] = WeakKeyDictionary()


def results_of(session: Session) -> dict[str, Stored]:
    """By analysis, the latest last."""
    return _stored.get(session, {})


def store(session: Session, analysis: str, result: Report) -> None:
    """Keep a result in place of that analysis's last one, and tell the panels."""
    detached: Any = copy.copy(result)
    detached.session = None
    stepper = stepper_of(session)
    with stepper.gate:
        others = {name: stored for name, stored in results_of(session).items() if name != analysis}
        _stored[session] = {**others, analysis: Stored(analysis, detached, stepper.run_mark)}
        stepper.notify()


def forget_results(session: Session) -> None:
    _stored.pop(session, None)
