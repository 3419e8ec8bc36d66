"""What the results of these analyses share: a headline and findings, as text, as HTML and as JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

from opstep.analysis.findings import Finding
from opstep.runtime.ir.program import Op
from opstep.session import Session

_ORDER = ("fault", "warning", "note")
_COLORS = {"fault": "#d93025", "warning": "#c77700", "note": "#808080"}
_SHOWN = 12


Show = Callable[[Session, "Report"], None]
"""Hands a report to a session's panels."""


class Line(NamedTuple):
    """One entry under a report's headline."""

    label: str
    severity: str
    text: str
    advice: str = ""

    @classmethod
    def of(cls, finding: Finding) -> "Line":
        return cls(finding.severity, finding.severity, finding.message, finding.advice)


class Report(ABC):
    findings: list[Finding]
    """The most important first."""
    interrupted: bool
    _show: Show | None = None
    """Set by `show_with`."""

    @property
    @abstractmethod
    def summary(self) -> str: ...

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. Ops are given by name."""
        findings = [finding_to_dict(finding) for finding in self.findings]
        return {"summary": self.summary, "interrupted": self.interrupted, "findings": findings}

    def __repr__(self) -> str:
        shown, rest = self._shown()
        lines = [self.summary]
        for line in shown:
            lines.append(f"  {line.label}: {line.text}")
            if line.advice:
                lines.append(f"    advice: {line.advice}")
        if rest:
            lines.append(f"  {rest}")
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)

    def _repr_html_(self) -> str:
        shown, rest = self._shown()
        body = "".join(map(_html_row, shown))
        # Without these classes, JupyterLab typesets whatever stands between two dollar signs in a name.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.summary)}</b>{self._lead()}</p>'
            f'<table style="margin-left:0;table-layout:auto">{body}</table>{rest and f"<p>{rest}</p>"}</div>'
        )

    def _show_now(self) -> None:
        if self._show is not None:
            self._show(vars(self)["session"], self)

    def _lead(self) -> str:
        """The way to the panel, if that has these findings."""
        if not self.findings or self._show is None:
            return ""
        return "<br>Display this result's <code>.session</code>, and click a finding there to go to its step."

    def _rows(self) -> Sequence[Line | tuple[str, str, str]]:
        """The lines under the headline."""
        return [Line.of(finding) for finding in self.findings]

    def _shown(self) -> tuple[list[Line], str]:
        """The first lines, in which no advice is given twice, and a count of the rest."""
        rows, shown, given = self._rows(), [], set()
        for line in (Line(*row) for row in rows[:_SHOWN]):
            shown.append(line._replace(advice="") if line.advice in given else line)
            given.add(line.advice)
        return shown, f"and {len(rows) - _SHOWN:,} more" if len(rows) > _SHOWN else ""


def _html_row(line: Line) -> str:
    cell = "text-align:left;vertical-align:top"
    label = f"{cell};white-space:nowrap;font-weight:600;color:{_COLORS[line.severity]}"
    advice = f"<br><i>{escape(line.advice)}</i>" if line.advice else ""
    return (
        f'<tr><td style="{label}">{escape(line.label)}</td>'
        f'<td style="{cell};overflow-wrap:anywhere">{escape(line.text)}{advice}</td></tr>'
    )


def show_with(report: Report, show: Show) -> None:
    """Have `show` put a report in the panels of its session, as soon as it has one."""
    report._show = show
    report._show_now()


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """By severity, and otherwise in the order given."""
    return sorted(findings, key=lambda finding: _ORDER.index(finding.severity))


def finding_to_dict(finding: Finding) -> dict[str, Any]:
    return {
        **vars(finding),
        "op": finding.op and finding.op.name,
        "index": None if finding.index is None else list(finding.index),
        "path": [op.name for op in finding.path],
    }


def described(op: Op) -> str:
    """The op, with its module or its forward op, and its line of source if the model tells them."""
    text = str(op)
    if op.forward is not None:
        text += f', in the backward pass of "{op.forward}"'
    elif op.module and op.module[-1] not in op.name:
        text += f" in {'.'.join(op.module)}"
    if op.source:
        text += f", from {op.source.file}:{op.source.line}"
    return text


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
