"""The rows of the latest comparison, and its errors along the run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opstep.analysis.compare.result import Row
from opstep.inspection.results import Stored
from opstep.runtime.errors import UsageError
from opstep.widgets.text import number, op_label, shortened
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.workspace import Named, Selection

_POINTS = 800
_FIGURES = ("error", "introduced", "inherited", "effect")


class ComparisonView(ListView):
    name = "comparison"
    _column, _descending = "", True
    """With no column, the rows are in the comparison's own order, the likeliest to be at fault first."""
    _stored: Stored | None = None
    _sorted_for: object = None

    def render(self) -> Data:
        stored = self.seen.comparison
        if stored is None:
            empty = "Run opstep.compare on this session first."
            return {**self.window([], self._row, empty), "summary": "", "sort": None, "position": None}
        rows: Sequence[Row] = stored.result.rows
        if stored is not self._stored:
            self._stored, self._plot = stored, _plot(rows, stored.suspects)
            self.rearranged()
        if self._sorted_for != self._arrangement:
            self._order, self._sorted_for = self._sorted(rows), self._arrangement
        self._subject = self.workspace.subject(self.seen).variable
        stale = "" if self.seen.is_current(stored) else "The run has changed since this comparison. "
        return {
            **self.window(self._order, self._row, "No op has a counterpart in the reference."),
            "summary": shortened(stale + stored.result.summary, 600),
            "stale": bool(stale),
            "sort": {"column": self._column, "descending": self._descending},
            "position": self.seen.position if stored.result.call == self.seen.call else None,
            "stable": self._plot,
        }

    def on_sort(self, column: str) -> None:
        """Figures sort from the largest at first, and steps and names from the start."""
        self._descending = not self._descending if column == self._column else column in _FIGURES
        self._column = column
        self.rearranged()

    def on_show(self, number: int) -> None:
        with self.seen.reading():
            stored = self.seen.comparison
            if stored is None or stored is not self._stored:
                raise UsageError("The comparison has changed since that row was drawn.")
            row: Row = stored.result.rows[number]

        def selection() -> Selection:
            block = self.seen.blocks.of(row.op) or self.seen.blocks.open()[-1].block
            return Selection(row.op, Named(self.seen.blocks.owner(block, row.variable), row.variable), reveal=True)

        self.go_and_select(stored.result.call, row.position, selection)

    def _sorted(self, rows: Sequence[Row]) -> list[int]:
        """Rows without the figure come last, in either direction."""
        keys: dict[str, Callable[[Row], Any]] = {"step": lambda row: row.position, "op": lambda row: op_label(row.op)}
        if self._column not in (*keys, *_FIGURES):
            return list(range(len(rows)))
        key = keys.get(self._column, lambda row: _figure(getattr(row, self._column)))
        values = list(map(key, rows))
        known = [place for place, value in enumerate(values) if value is not None]
        unknown = [place for place, value in enumerate(values) if value is None]
        return sorted(known, key=values.__getitem__, reverse=self._descending) + unknown

    def _row(self, place: int) -> Data:
        assert self._stored is not None
        row: Row = self._stored.result.rows[place]
        return {
            "number": place,
            "step": f"{row.position:,}",
            "type": shortened(row.op.type, 40),
            "label": shortened(op_label(row.op), 300, "end"),
            "pairing": shortened(f'"{row.variable}" is paired with "{row.reference}", by {row.matched_by}', 600),
            "suspect": row.op.name in self._stored.suspects,
            "selected": self._subject is not None and self._subject.name == row.variable,
            **{name: number(getattr(row, name), 2) for name in _FIGURES},
        }


def _figure(value: float | None) -> float | None:
    """An error that is not a number is as bad as can be."""
    return math.inf if value is not None and math.isnan(value) else value


def _plot(rows: Sequence[Row], suspects: frozenset[str]) -> Data:
    """A point for each row, in the order of the run. In a long run a point has the worst figures of several rows."""
    order = sorted(range(len(rows)), key=lambda place: rows[place].position)
    width = max(math.ceil(len(order) / _POINTS), 1)

    def worst(places: list[int], name: str) -> float | str | None:
        figures = [figure for place in places if (figure := _figure(getattr(rows[place], name))) is not None]
        largest = max(figures, default=None)
        return "Infinity" if largest == math.inf else largest  # A message cannot hold an infinity.

    def point(places: list[int]) -> Data:
        place = max(places, key=lambda at: (rows[at].op.name in suspects, _figure(rows[at].introduced) or 0))
        row = rows[place]
        return {
            "number": place,
            "position": row.position,
            "label": shortened(str(row.op), 70, "end"),
            "suspect": row.op.name in suspects,
            **{name: worst(places, name) for name in ("error", "introduced", "inherited")},
        }

    return {"points": [point(order[start : start + width]) for start in range(0, len(order), width)], "width": width}
