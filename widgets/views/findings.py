"""What the last analysis found, and the button that starts one."""

from opstep.analysis.diagnose.diagnosis import examine
from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.results import store
from opstep.runtime.errors import UsageError
from opstep.widgets.text import counted, shortened
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.workspace import Named, Selection

_SEVERITIES = ("fault", "warning", "note")


class FindingsView(ListView):
    name = "findings"

    def render(self) -> Data:
        findings, twin = self.seen.findings, self.workspace.diagnosing
        page = self.window(range(len(findings)), self._row, "")
        start, end = page["start"], page["start"] + len(page["rows"])
        return {
            "rows": page["rows"],
            "earlier": start - self._count if start else None,
            "later": end if end < len(findings) else None,
            "busy": twin is not None,
            "summary": self._summary() if twin is None else f"Diagnosing, step {Inspector(twin).position:,}…",
        }

    def on_show(self, number: int) -> None:
        with self.seen.reading():
            if not 0 <= number < len(self.seen.findings):
                raise UsageError("The findings have changed since that one was drawn.")
            finding = self.seen.findings[number]

        def move() -> None:
            if finding.position not in (None, self.seen.position):
                self.session.seek(finding.position or 0)
            with self.seen.reading():
                self.workspace.chosen(self.seen)  # A stop that has not been drawn yet would undo the selection.
                self.workspace.finding, self.workspace.selection = finding, self._selection(finding)
            self.seen.announce()

        self.in_background(move)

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

    def _summary(self) -> str:
        findings = self.seen.findings
        if not self.seen.analysed:
            return "Diagnose looks at the whole run for failures, NaN, Inf and overflow."
        counts = {severity: sum(each.severity == severity for each in findings) for severity in _SEVERITIES}
        parts = [counted(count, severity) for severity, count in counts.items() if count]
        stale = " The run has changed since." if self.workspace.findings_are_stale(self.seen) else ""
        return f"{', '.join(parts) or 'Nothing was found'}.{stale}"

    def _row(self, number: int) -> Data:
        finding = self.seen.findings[number]
        return {
            "number": number,
            "severity": finding.severity,
            "message": shortened(finding.message, 1500),
            "step": "" if finding.position is None else f"step {finding.position:,}",
            "selected": finding is self.workspace.finding,
        }

    def _selection(self, finding: Finding) -> Selection:
        """An op that fails has no output to show, so its first input stands in."""
        seen, op, name = self.seen, finding.op, finding.variable
        if name is None and op and seen.ops.status(op) != "done":
            name = next(filter(None, op.inputs), None)
        blocks = filter(None, [seen.blocks.of(op) if op else None, seen.blocks.open()[-1].block])
        variables = [Named(seen.blocks.owner(block, name), name) for block in blocks] if name else []
        variable = next(
            (each for each in variables if each.name in each.block.variables or seen.values.in_block(*each)), None
        )
        return Selection(op, variable, reveal=True, index=finding.index, item=finding.item)
