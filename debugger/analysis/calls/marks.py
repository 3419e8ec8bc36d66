"""What an analysis measured in each call that it screened. The strip of calls is coloured by this."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

from opstep.analysis.compare.agreement import Difference
from opstep.analysis.report import Report

R = TypeVar("R", bound=Report)

_CLOSE = 0.25
"""An error of this share of the tolerance is marked, so that a drift shows before it is a fault."""


class CallMark(NamedTuple):
    level: Literal["fine", "close", "warning", "fault"]
    text: str


def mark_for(difference: Difference, tolerance: float) -> CallMark:
    if not difference.ok:
        return CallMark("fault", difference.message)
    return CallMark("close" if difference.error > _CLOSE * tolerance else "fine", f"off by {difference.error:.2g}")


def with_marks(report: R, marks: Mapping[int, CallMark]) -> R:
    vars(report)["_marks"] = marks
    return report


def marks_of(report: Report) -> Mapping[int, CallMark]:
    marks: Mapping[int, CallMark] = vars(report).get("_marks", {})
    return marks
