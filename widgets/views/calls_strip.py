"""The strip above the timeline: the tokens around the present call, and a bar of all calls in their colours."""

import math
from collections.abc import Mapping
from typing import Any

from opstep.analysis.calls.marks import CallMark, marks_of
from opstep.inspection import Inspector
from opstep.inspection.results import Stored
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data
from opstep.widgets.workspace import Workspace

_PAGE = 40
"""The tokens of the present call's page and of the one on each side are sent, so a click does not move them."""
_SLOTS = 240
_ORDER = ("fault", "warning", "close", "fine", "")
_VISIBLE = str.maketrans({"\n": "↵", "\t": "⇥", "\r": "␍"})


class CallsStrip:
    def __init__(self) -> None:
        self._drawn: tuple[object, Data] = None, {}

    def render(self, seen: Inspector, workspace: Workspace) -> Data:
        """What stays the same within a page of calls. It is empty unless there are several."""
        numbers, stored = seen.calls.numbers, workspace.result(seen)
        if len(numbers) < 2:
            return {}
        stored = stored if stored and seen.is_current(stored) else None
        page = (seen.call - numbers.start) // _PAGE
        key = seen.run_mark, stored, page, workspace.tokenizer
        if key != self._drawn[0]:
            marks, near = _marks(stored), numbers[max(page - 1, 0) * _PAGE : (page + 2) * _PAGE]
            strip = {
                "first": numbers.start,
                "last": numbers[-1],
                "tokens": [_token(n, seen.calls.token(n), marks.get(n), workspace.tokenizer) for n in near],
                "stretches": _stretches(numbers, marks),
            }
            self._drawn = key, strip
        return self._drawn[1]


def _marks(stored: Stored | None) -> dict[int, CallMark]:
    """What the analysis measured in each call, overlaid by its faults and warnings."""
    if stored is None:
        return {}
    marks = dict(marks_of(stored.result))
    for finding in reversed(stored.findings):
        if finding.severity != "note":
            marks[finding.call] = CallMark(finding.severity, shortened(finding.message, 200))
    return marks


def _token(call: int, token: int | None, mark: CallMark | None, tokenizer: Any) -> Data:
    about = f"Call {call:,}" if token is None else f"Call {call:,}, token {token}"
    text = "" if token is None or tokenizer is None else str(tokenizer.decode([token]))
    label = shortened(text.translate(_VISIBLE), 24) or (f"{call:,}" if token is None else f"#{token}")
    title = f"{about}\n{mark.text}" if mark else about
    return {"call": call, "label": label, "isText": bool(text), "level": mark.level if mark else "", "title": title}


def _stretches(numbers: range, marks: Mapping[int, CallMark]) -> list[Data]:
    """Each stands for a few calls, by the first of the worst among them."""
    width, levels = math.ceil(len(numbers) / _SLOTS), {call: mark.level for call, mark in marks.items()}
    groups = [numbers[start : start + width] for start in range(0, len(numbers), width)]
    worst = [min(group, key=lambda call: _ORDER.index(levels.get(call, ""))) for group in groups]
    return [{"call": call, "level": levels.get(call, "")} for call in worst]
