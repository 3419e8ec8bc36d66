"""How a variable changes over the iterations of a loop, as lines of bounded length."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opstep.inspection import Inspector
from opstep.runtime.values.tensor import to_python
from opstep.session import Session
from opstep.widgets.views.base import Data

_POINTS = 400

Summary = tuple[float, float, float]
"""The least, the greatest and the mean element."""


class _Point(NamedTuple):
    position: int
    edited: bool
    summary: Summary


def loop_plot(session: Session, name: str) -> Data | None:
    """The least, the greatest and the mean element at each write and edit. In a long loop a point covers several."""
    writes = session.writes(name, summary_of)
    if not writes:
        return None
    points = [_Point(position, False, summary) for position, summary in writes.items()]
    for edit in Inspector(session).steps.edits():
        if edit.name == name and edit.value is not None:
            points.append(_Point(edit.position, True, summary_of(to_python(edit.value.read()))))
    points.sort(key=lambda point: (point.position, point.edited))
    width, lines, remark = lines_of([point.summary for point in points])
    return {
        "positions": [point.position for point in points[::width]],
        "edited": sorted({place // width for place, point in enumerate(points) if point.edited}),
        "total": len(writes),
        "lines": lines,
        "remark": remark,
    }


def lines_of(summaries: Sequence[Summary]) -> tuple[int, list[list[str]], str]:
    """How many summaries a point covers, the lines, and what they are."""
    width = math.ceil(len(summaries) / _POINTS)
    starts = np.arange(0, len(summaries), width)
    least, greatest, mean = np.array(summaries).T
    with np.errstate(all="ignore"):
        lines = [
            np.minimum.reduceat(least, starts),
            np.maximum.reduceat(greatest, starts),
            np.add.reduceat(mean, starts) / np.diff(starts, append=len(summaries)),
        ]
    single = np.array_equal(lines[0], lines[1], equal_nan=True)
    remark = "" if single else "mean, least and greatest" + (f" of each {width:,}" if width > 1 else "")
    # As text, which JS reads back, because a message cannot hold NaN or Inf.
    return width, [[json.dumps(value) for value in line.tolist()] for line in (lines[2:] if single else lines)], remark


def summary_of(value: Any) -> Summary:
    if not isinstance(value, np.ndarray) or not value.size or value.dtype == object:
        return math.nan, math.nan, math.nan
    numbers = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64)
    with np.errstate(all="ignore"):
        return numbers.min(), numbers.max(), numbers.mean()
