"""Colouring the graph by a figure for each op."""

import math
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from opstep.inspection import Inspector
from opstep.inspection.results import Stored
from opstep.inspection.steps import StepRecord
from opstep.inspection.structure import structure_of
from opstep.runtime.ir.program import Block
from opstep.runtime.values.dtypes import FLOATS
from opstep.widgets.graph.picture import Picture
from opstep.widgets.text import byte_size, duration, number, stored_bytes

_PATIENCE = 0.1
_PALEST = 0.1


class Measure(NamedTuple):
    title: str
    spell: Callable[[float], str]
    span: float
    """The palest colour stands for no less than the darkest's figure divided by this."""
    adds_up: bool = False
    """A module has the sum of its ops' figures, or else the largest."""


def _rounded(value: float) -> str:
    return number(value, 2) if value < math.inf else "not finite"


MEASURES = {
    "time": Measure("Time", duration, 1e3, adds_up=True),
    "memory": Measure("Bytes written", lambda size: byte_size(round(size)), 1e3, adds_up=True),
    "range": Measure("Largest magnitude", _rounded, 1e6),
    "error": Measure("Relative error", _rounded, 1e6),
    "introduced": Measure("Error introduced", _rounded, 1e6),
}


class Heat:
    """One measure of one block. Each step is measured once, and counts for the op of the block that it ran in."""

    def __init__(self, block: Block, measure: str) -> None:
        self.block, self.measure = block, measure
        self.unfinished = False
        """Whether measuring ran out of time, and should be asked again."""
        self._indices = structure_of(block).indices
        self._start(None, 0)

    def of(self, seen: Inspector, picture: Picture) -> dict[str, Any]:
        """For each node with a figure, its share of the full colour and the figure in words; and the legend."""
        comparison = seen.comparison
        stale = comparison is not None and not seen.is_current(comparison)
        measure, compared = MEASURES[self.measure], self.measure in ("error", "introduced")
        count = 0
        if not compared:
            count = self._read_steps(seen)
        elif comparison and not stale:
            count = self._read_rows(seen, comparison)
        owners, values = picture.owners[np.array(self._ops[:count], int)], np.array(self._values[:count])
        totals = np.zeros(len(picture.members) + 1)
        (np.add if measure.adds_up else np.maximum).at(totals, owners, values)
        measured = np.flatnonzero(np.bincount(owners, minlength=len(totals))[:-1])
        figures = {picture.nodes[owner].id: float(totals[owner]) for owner in measured}
        scaled = [figure for figure in figures.values() if 0 < figure < math.inf]
        least, high = min(scaled, default=0.0), (most := max(scaled, default=0.0))
        if scaled and self.measure == "range":  # An attention mask of 1e38 would leave all else pale.
            high = min(most, 1e3 * median_low(scaled))
        low = max(least, high / measure.span)

        def share(figure: float) -> float:
            if figure <= 0 or figure >= high:
                return float(figure > 0)
            along = math.log(figure / low) / math.log(high / low) if figure > low else 0
            return round(_PALEST + (1 - _PALEST) * along, 2)

        notes = {
            "Measuring…": self.unfinished,
            "Run opstep.compare on this session first.": compared and comparison is None,
            "The run has changed. Compare it again.": compared and stale,
            "No op in sight has a figure yet.": not figures,
            f"From step {seen.steps.first_kept + 1:,} on.": not compared and seen.steps.first_kept > 0,
        }
        least_text = f"≤ {measure.spell(low)}" if low > least else measure.spell(low)
        most_text = f"≥ {measure.spell(high)}" if high < most else measure.spell(high)
        legend = {
            "title": measure.title,
            "low": least_text if scaled else "",
            "high": most_text if scaled else "",
            "note": next((note for note, holds in notes.items() if holds), ""),
        }
        return {"heat": {id: [share(x), measure.spell(x)] for id, x in figures.items()}, "legend": legend}

    def _start(self, key: object, position: int) -> None:
        self._key, self._next = key, position
        self._positions, self._ops, self._values = array("q"), array("q"), array("d")
        self._inside: dict[int, int] = {}
        """By task, the op whose block it is in."""

    def _read_rows(self, seen: Inspector, comparison: Stored) -> int:
        if self._key is not comparison:
            self._start(comparison, 0)
            for row in comparison.result.rows:
                index, error = seen.blocks.index_around(row.op, self.block), getattr(row, self.measure)
                if index is not None and error is not None:
                    self._ops.append(index)
                    self._values.append(math.inf if math.isnan(error) else error)
        return len(self._ops)

    def _read_steps(self, seen: Inspector) -> int:
        if self._key != (key := (seen.revision, seen.steps.first_kept)):
            self._start(key, seen.steps.first_kept)
        deadline = time.monotonic() + _PATIENCE
        while self._next < seen.position and (step := seen.steps.at(self._next)) and time.monotonic() < deadline:
            index = own = self._indices.get(step.op.name)
            if own is None:
                index = self._inside.get(step.task)
            elif not step.enters:
                self._inside.pop(step.task, None)
            else:
                self._inside[step.task] = own
            if index is not None and (figure := self._figure(step)) is not None:
                self._positions.append(step.position)
                self._ops.append(index)
                self._values.append(figure)
            self._next += 1
        self.unfinished = self._next < seen.position and time.monotonic() >= deadline
        return bisect_left(self._positions, seen.position)

    def _figure(self, step: StepRecord) -> float | None:
        if self.measure == "time":
            return step.seconds
        outputs = () if step.enters else step.outputs
        if self.measure == "memory":
            return sum(stored_bytes(self.block.variables.get(each.name), each) for each in outputs)
        at_hand = [each for each in outputs if each.dtype in FLOATS and (each.known_statistics or each.is_kept)]
        magnitudes = [
            max(abs(found.min or 0), abs(found.max or 0)) if found.first_non_finite is None else math.inf
            for found in filter(None, (each.statistics() for each in at_hand))
        ]
        return max(magnitudes, default=None)
