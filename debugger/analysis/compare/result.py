"""What `compare` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

from opstep.analysis.compare.counterparts import Counterparts
from opstep.analysis.compare.verdicts import Verdict
from opstep.analysis.findings import Finding
from opstep.analysis.report import Line, Report
from opstep.runtime.ir.program import Op
from opstep.session import Session

_SHOWN = 10


@dataclass(repr=False)
class Row:
    """An op whose result has a counterpart in the reference. Errors are relative L2; in a loop they are the worst."""

    op: Op
    ops: tuple[Op, ...]
    """All the ops between this counterpart and the ones before. `op` is the one by which they go."""
    variable: str
    reference: str
    """The counterpart's name."""
    matched_by: str
    """One of "name", "value", "structure" and "position"."""
    position: int
    error: float
    introduced: float | None
    """The error that remains when the op runs on the reference's inputs. None if it cannot."""
    inherited: float | None
    """How far the op's result moves when it gets the reference's inputs in place of its own."""
    verdict: Verdict
    effect: float | None = None
    """How far the outputs move because of what this op introduces. None where that was not measured."""
    nearer: Literal["session", "reference"] | None = None
    """Whose result is nearer to that of the op in float64."""

    def __repr__(self) -> str:
        errors = f"introduced {number(self.introduced)}, inherited {number(self.inherited)}"
        return f"<Row {self.op}: {errors}, effect {number(self.effect)}>"


@dataclass(repr=False)
class Comparison(Report):
    culprit: Op | None
    """An op of the first session. None if the outputs agree, or if no experiment shows an op to be at fault."""
    ok: bool
    """Whether the outputs agree within the tolerance."""
    error: float
    """That of the worst output, in relative L2. Unequal integers never agree, however small this is."""
    tolerance: float
    rows: list[Row]
    """By effect on the outputs, then by the error introduced."""
    findings: list[Finding]
    session: Session
    _summary: str
    interrupted: bool = False
    suspects: list[Op] = field(default_factory=list, kw_only=True)
    """The culprit if there is one, else the fewest ops among or between which the fault lies, else none."""
    call: int = field(default=1, kw_only=True)
    """Which call of a stateful model this is about, from 1."""
    _counterparts: Counterparts = field(default_factory=Counterparts, kw_only=True)

    def __post_init__(self) -> None:
        if self.culprit is not None:
            self.suspects = [self.culprit]

    @property
    def summary(self) -> str:
        return self._summary

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. Ops are given by name, and an infinite error as "inf"."""
        rows = [{**vars(row), "op": row.op.name, "ops": [op.name for op in row.ops]} for row in self.rows]
        blamed = {"culprit": self.culprit and self.culprit.name, "suspects": [op.name for op in self.suspects]}
        own = {**blamed, "ok": self.ok, "error": self.error, "call": self.call}
        return _finite({**own, "tolerance": self.tolerance, **super().to_dict(), "rows": list(map(_finite, rows))})

    def __repr__(self) -> str:
        lines = [
            "  " + "".join(f"{cell:>11}" for cell in cells[:-1]) + "  " + "".join(filter(str.isprintable, cells[-1]))
            for cells in self._table()
        ]
        return "\n".join([super().__repr__(), *[""] * bool(lines), *lines])

    def _repr_html_(self) -> str:
        lines = [
            "<tr>"
            + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells[:-1])
            + f'<{tag} style="text-align:left">{escape(cells[-1])}</{tag}></tr>'
            for tag, cells in zip(["th", *["td"] * _SHOWN], self._table(), strict=False)
        ]
        table = f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0">{"".join(lines)}</table>'
        return super()._repr_html_() + table * bool(lines)

    def _rows(self) -> Sequence[Line]:
        """The table stands for the findings about lesser rows."""
        lesser = [finding for finding in self.findings if finding.kind == "difference"][2:]
        return [Line.of(finding) for finding in self.findings if finding not in lesser]

    def _table(self) -> list[tuple[str, ...]]:
        rows = [row for row in self.rows[:_SHOWN] if row.verdict == "differs" or row.effect is not None]
        cells = [(number(r.effect), number(r.introduced), number(r.inherited), str(r.op)) for r in rows]
        return [("effect", "introduced", "inherited", "op"), *cells] if cells else []


def counterparts_of(comparison: Comparison) -> Counterparts:
    """For the panels: the reference's value for each paired value of the session."""
    counterparts: Counterparts = vars(comparison)["_counterparts"]
    return counterparts


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def _finite(entries: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in entries.items()}
