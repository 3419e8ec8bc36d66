"""All that `diagnose` finds in one recorded run."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from opstep.analysis.diagnose.declared_types import DeclaredTypes
from opstep.analysis.diagnose.failure import failure_findings
from opstep.analysis.diagnose.forecast import Forecast
from opstep.analysis.diagnose.nonfinite import Spread
from opstep.analysis.diagnose.quantization import Quantizers
from opstep.analysis.diagnose.scan import scanning
from opstep.analysis.diagnose.severity import Judge
from opstep.analysis.diagnose.sums import SumForecast
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import counted, ranked
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.program import Program


class Examination:
    """Of one call. Show `visit` each step while its values are at hand, then let `judge` weigh what it saw.

    `findings` computes nothing, so after an interrupt it gives what was found by then.
    """

    def __init__(self, program: Program, progress: Progress) -> None:
        self._progress = progress
        self._spread, self._forecast, self._sums = Spread(), Forecast(), SumForecast()
        self._quantizers, self._types = Quantizers(), DeclaredTypes(program.block)
        watchers = (self._spread, self._forecast, self._sums, self._quantizers, self._types)
        self.visit = scanning([watcher.visit for watcher in watchers], progress)
        self._failure: list[Finding] = []
        self._non_finite: list[Finding] = []
        self._destroyed: list[Finding] = []

    def judge(self, run: RecordedRun) -> None:
        self._failure = failure_findings(run)
        self._non_finite.extend(Judge(run, self._spread, self._progress).findings())
        self._destroyed = self._quantizers.findings(run, self._progress)

    def findings(self, call: int) -> list[Finding]:
        """The most important first: a failure, else the earliest fault, else the most harmful quantizer."""
        non_finite = sorted(self._non_finite, key=lambda found: math.inf if found.position is None else found.position)
        overflowed = {finding.op for finding in non_finite if finding.kind == "overflow"}
        forecasts = [*self._forecast.findings(), *self._sums.findings(self._forecast.is_mixed, overflowed)]
        every = [*self._failure, *_once_per_line(non_finite), *self._destroyed, *self._types.findings(), *forecasts]
        return ranked(replace(finding, call=call) for finding in every)


def _once_per_line(findings: Iterable[Finding]) -> Iterator[Finding]:
    """A line of source that makes a harmless infinity, as for a mask, does so in every layer and for every token."""
    groups: dict[Hashable, list[Finding]] = {}
    for number, finding in enumerate(findings):
        op = finding.op
        line = (op.type, op.source) if finding.kind == "harmless" and op and op.source else number
        groups.setdefault(line, []).append(finding)
    for first, *others in groups.values():
        more = f" So it is with {counted(len(others), 'more op')} of the same type and line." if others else ""
        yield replace(first, message=first.message + more)
