"""What each analysis last found, and the button that starts a diagnosis."""

import re
from collections.abc import Sequence

from opstep.analysis.diagnose.diagnosis import examine
from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.results import Stored, store
from opstep.runtime.errors import UsageError
from opstep.widgets.text import counted, shortened
from opstep.widgets.views.base import CardsView, Data
from opstep.widgets.workspace import Named, Selection

_SEVERITIES = ("fault", "warning", "note")
_NAME = 34
_FIRST_SENTENCE = re.compile(r'(?:[^".]|"[^"]*"|\.(?!\s))*\.(?=\s)')
"""A full stop inside quotes is part of a name."""


class FindingsView(CardsView):
    name = "findings"
    _listed: Stored | None = None

    def render(self) -> Data:
        shown, twin = self.workspace.result(self.seen), self.workspace.diagnosing
        if shown is not self._listed:
            self._listed = shown
            self.rearranged()
        findings = shown.findings if shown else []
        return {
            **self.cards(range(len(findings)), lambda number: self._card(number, findings[number])),
            "analyses": [
                {"name": name, "count": len(stored.findings), "shown": stored is shown}
                for name, stored in sorted(self.seen.results.items())
            ],
            "busy": twin is not None,
            "summary": self._summary(shown) if twin is None else f"Diagnosing, step {Inspector(twin).position:,}…",
        }

    def on_choose(self, analysis: str) -> None:
        self.workspace.choose_result(self.seen, analysis)

    def on_show(self, number: int) -> None:
        with self.seen.reading():
            shown = self.workspace.result(self.seen)
            if shown is None or not 0 <= number < len(shown.findings):
                raise UsageError("The findings have changed since that one was drawn.")
            finding = shown.findings[number]

        def select() -> Selection:
            self.workspace.finding = finding
            return self._selection(finding)

        self.go_and_select(finding.call, finding.position, select)

    def on_diagnose(self) -> None:
        """It runs a fork, which can be stopped by itself and leaves the session free to be stepped meanwhile."""
        workspace = self.workspace
        if workspace.diagnosing is not None:
            return
        with self.seen.reading():
            twin, run = self.session.fork(), self.seen.run_mark
        workspace.diagnosing = twin

        def progressed() -> None:
            workspace.diagnoser.keep_pausing(twin)
            self.draw_soon()

        def diagnose() -> None:
            with workspace.refusing():
                diagnosis = examine(twin, own=True, quiet=True)
                if diagnosis.interrupted:
                    raise UsageError("The diagnosis was stopped before its end.")
                with self.seen.reading():
                    if run != self.seen.run_mark:
                        raise UsageError("The run changed while it was being diagnosed. Diagnose it again.")
                    store(self.session, "diagnose", diagnosis)
            unsubscribe()
            workspace.diagnosing = None
            self.seen.announce()

        unsubscribe = Inspector(twin).subscribe(progressed)
        workspace.diagnoser.start(twin, diagnose)

    def on_stop(self) -> None:
        if (twin := self.workspace.diagnosing) is not None:
            self.workspace.diagnoser.pause(twin)

    def _summary(self, shown: Stored | None) -> str:
        if shown is None:
            return "Diagnose looks at the whole run for failures, NaN, Inf and overflow."
        stale = "" if self.seen.is_current(shown) else " The run has changed since."
        return f"{_tally(shown.findings) or 'Nothing was found'}.{stale}"

    def _card(self, number: int, finding: Finding) -> Data:
        first = _FIRST_SENTENCE.match(finding.message)
        lead = first[0] if first else finding.message
        return {
            "number": number,
            "severity": finding.severity,
            "lead": _with_short_names(lead),
            "evidence": _with_short_names(finding.message[len(lead) :].strip()),
            "advice": shortened(finding.advice, 1500),
            "message": shortened(finding.message, 3000),
            "step": "" if finding.position is None else f"step {finding.position:,}",
            "selected": finding is self.workspace.finding,
        }

    def _selection(self, finding: Finding) -> Selection:
        """Without a variable, the workspace picks the op's output, or the input at fault if the op has none."""
        seen, op, name = self.seen, finding.op, finding.variable
        if name is None and op and seen.ops.status(op) != "done":
            name = next(iter(seen.ops.inputs_by_interest(op)), None)
        blocks = filter(None, [seen.blocks.of(op) if op else None, seen.blocks.open()[-1].block])
        variables = [Named(seen.blocks.owner(block, name), name) for block in blocks] if name else []
        known = (each for each in variables if each.name in each.block.variables or seen.values.in_block(*each))
        return Selection(op, next(known, None), reveal=True, index=finding.index, item=finding.item)


def _with_short_names(text: str) -> str:
    """An exporter's names fill lines, and differ at their ends. The advice keeps them whole, since it may be code."""
    return shortened(re.sub(r'"([^"]*)"', lambda name: f'"{_end_of(name[1])}"', text), 1500)


def _end_of(name: str) -> str:
    """Whole parts of a path, where those are of a usual length."""
    start = name.rfind("/", max(len(name) - 2 * _NAME, 0), max(len(name) - _NAME, 0))
    return f"…{name[start:]}" if start > 0 else shortened(name, 2 * _NAME, "end")


def _tally(findings: Sequence[Finding]) -> str:
    counts = {severity: sum(each.severity == severity for each in findings) for severity in _SEVERITIES}
    return ", ".join(counted(count, severity) for severity, count in counts.items() if count)
