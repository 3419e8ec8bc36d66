"""How a variable changes over the iterations of a loop, as lines of bounded length."""

import json
import math
from typing import Any

import numpy as np

from opstep.session import Session
from opstep.widgets.views.base import Data

_POINTS = 400


def loop_plot(session: Session, name: str) -> Data | None:
    """The least, the greatest and the mean element at each write. In a long loop a point covers several writes."""
    writes = session.writes(name, _summary)
    if not writes:
        return None
    width = math.ceil(len(writes) / _POINTS)
    starts = np.arange(0, len(writes), width)
    least, greatest, mean = np.array(list(writes.values())).T
    with np.errstate(all="ignore"):
        lines = [
            np.minimum.reduceat(least, starts),
            np.maximum.reduceat(greatest, starts),
            np.add.reduceat(mean, starts) / np.diff(starts, append=len(writes)),
        ]
    single = np.array_equal(lines[0], lines[1], equal_nan=True)
    remark = "" if single else "mean, least and greatest" + (f" of each {width:,}" if width > 1 else "")
    return {
        "positions": list(writes)[::width],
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
