"""What `compare` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from opstep.analysis.comparing.judging import Verdict
from opstep.analysis.findings import Finding
from opstep.runtime.program import Op

if TYPE_CHECKING:
    from opstep.session import Session


@dataclass(repr=False)
class Row:
    """An op whose result has a counterpart in the reference. Errors are relative L2; in a loop they are the worst."""

    op: Op
    ops: tuple[Op, ...]
    """All the ops between this counterpart and the ones before. `op` is the likeliest of them to be at fault."""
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
class Comparison:
    culprit: Op | None
    """An op of the first session. None if the outputs agree, or if no op is to blame."""
    ok: bool
    """Whether the outputs agree within the tolerance."""
    error: float
    """The largest relative L2 error of any output."""
    tolerance: float
    rows: list[Row]
    """By effect on the outputs, then by the error introduced."""
    findings: list[Finding]
    session: Session
    summary: str
    interrupted: bool = False

    def __repr__(self) -> str:
        return "\n".join([self.summary, *map(repr, self.findings), *map(repr, self.rows[:5])])


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
