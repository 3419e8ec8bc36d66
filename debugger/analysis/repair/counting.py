"""The ops that work out integers from other integers by way of floats, as for sizes and relative positions.

A narrow float has few digits, so their result jumps by one at some length, which the feeds need not have.
"""

from collections.abc import Sequence

from opstep.analysis.diagnose.health import Health
from opstep.analysis.diagnose.meaning import is_feed, meaning
from opstep.recording.record import Record
from opstep.runtime.values.dtypes import FLOATS, INTS


class Counting:
    """Is shown each step in turn."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        """By an op's name, why it needs float32."""
        self._makers: dict[int, frozenset[str]] = {}
        """By key, the floats that come from integers and constants alone, each with the ops that led to it."""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, semantics = record.step, meaning(record.step)
        floats = [ref.key for ref in step.inputs if ref.dtype in FLOATS and ref.key >= 0]
        is_plain = semantics.elementwise or semantics.copies
        if is_feed(step) or not is_plain or not all(key in self._makers for key in floats):
            return
        if not floats and not (semantics.casts and step.inputs[0].dtype in INTS):
            return
        makers = frozenset([step.op.name]).union(*(self._makers[key] for key in floats))
        for ref in step.outputs:
            if ref.dtype in FLOATS:
                self._makers[ref.key] = makers
            elif floats and semantics.casts and ref.dtype in INTS:
                reason = f"it helps to work out the integers of {step.op} from others, and rounding would shift them"
                self.reasons.update(dict.fromkeys(makers, reason))
