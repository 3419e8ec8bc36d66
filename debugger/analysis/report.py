"""What the results of these analyses share: a headline and findings, as text, as HTML and as JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

from opstep.analysis.findings import Finding
from opstep.session import Session

_ORDER = ("fault", "warning", "note")
_COLORS = {"fault": "#d93025", "warning": "#c77700", "note": "#808080"}
_SHOWN = 12


Show = Callable[[Session, "Report"], None]
"""Hands a report to a session's panels."""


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
        rows, rest = self._shown()
        lines = [
            self.summary,
            *(f"  {label}: {text}" for label, _, text in rows),
            *filter(None, [rest and f"  {rest}"]),
        ]
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)

    def _repr_html_(self) -> str:
        rows, rest = self._shown()
        cell = "text-align:left;vertical-align:top"
        body = "".join(
            f'<tr><td style="{cell};white-space:nowrap;font-weight:600;color:{_COLORS[severity]}">{escape(label)}</td>'
            f'<td style="{cell};overflow-wrap:anywhere">{escape(text)}</td></tr>'
            for label, severity, text in rows
        )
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

    def _rows(self) -> Sequence[tuple[str, str, str]]:
        """A label, a severity and a text for each line under the headline."""
        return [(finding.severity, finding.severity, finding.message) for finding in self.findings]

    def _shown(self) -> tuple[Sequence[tuple[str, str, str]], str]:
        rows = self._rows()
        return rows[:_SHOWN], f"and {len(rows) - _SHOWN:,} more" if len(rows) > _SHOWN else ""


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


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
