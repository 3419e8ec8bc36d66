"""How a variable changes over the iterations of a loop, as lines of bounded length."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from opstep.inspection import Inspector
from opstep.runtime.values.tensor import to_python
from opstep.session import Session
from opstep.widgets.views.base import Data

_POINTS = 400


class _Point(NamedTuple):
    position: int
    edited: bool
    summary: tuple[float, float, float]


def loop_plot(session: Session, name: str) -> Data | None:
    """The least, the greatest and the mean element at each write and edit. In a long loop a point covers several."""
    writes = session.writes(name, _summary)
    if not writes:
        return None
    points = [_Point(position, False, summary) for position, summary in writes.items()]
    for edit in Inspector(session).steps.edits():
        if edit.name == name and edit.value is not None:
            points.append(_Point(edit.position, True, _summary(to_python(edit.value.read()))))
    points.sort(key=lambda point: (point.position, point.edited))
    width = math.ceil(len(points) / _POINTS)
    starts = np.arange(0, len(points), width)
    least, greatest, mean = np.array([point.summary for point in points]).T
    with np.errstate(all="ignore"):
        lines = [
            np.minimum.reduceat(least, starts),
            np.maximum.reduceat(greatest, starts),
            np.add.reduceat(mean, starts) / np.diff(starts, append=len(points)),
        ]
    single = np.array_equal(lines[0], lines[1], equal_nan=True)
    remark = "" if single else "mean, least and greatest" + (f" of each {width:,}" if width > 1 else "")
    return {
        "positions": [point.position for point in points[::width]],
        "edited": sorted({place // width for place, point in enumerate(points) if point.edited}),
        "total": len(writes),
        # As text, which JS reads back, because a message cannot hold NaN or Inf.
        "lines": [[json.dumps(value) for value in line.tolist()] for line in (lines[2:] if single else lines)],
        "remark": remark,
    }


def _summary(value: Any) -> tuple[float, float, float]:
    if not isinstance(value, np.ndarray) or not value.size or value.dtype == object:
        return math.nan, math.nan, math.nan
    numbers = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64)
    with np.errstate(all="ignore"):
        return numbers.min(), numbers.max(), numbers.mean()
