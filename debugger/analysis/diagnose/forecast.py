"""Which ops of a run in a wider type would overflow in float16."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opstep.analysis.diagnose.health import FLOAT16_LIMIT, Health, health, pinned_health
from opstep.analysis.diagnose.meaning import is_feed, meaning
from opstep.analysis.diagnose.wording import finding_at, keep_in_float32
from opstep.analysis.elements import Element, arrays, first_element
from opstep.analysis.findings import Finding
from opstep.recording.record import Record, is_port
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.values.ref import Ref

_HALF_WIDTH = frozenset([PRECISIONS["float16"], PRECISIONS["bfloat16"]])


@dataclass
class _Excess:
    element: Element
    value: float
    step: Step
    path: dict[str, Op] = field(default_factory=dict)
    """The op that first exceeds the range, then those that read such numbers from it."""


class Forecast:
    """Is shown each step in turn."""

    def __init__(self) -> None:
        self.is_mixed = False
        """Whether the model has narrow floats flowing through it. Then it has chosen to keep its other ops wide."""
        self._narrow: set[int] = set()
        """The keys of the narrow values that do not come from constants alone."""
        self._excesses: dict[str, _Excess] = {}
        self._large: dict[int, _Excess | None] = {}
        """By key. None stands for a value that is large only through a constant, which float16 would clamp."""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, op = record.step, record.op
        if not self.is_mixed:
            self._note_narrow(step)
        if not (self._large or any(healths)):
            return
        if step.setup.precision is not None and step.setup.precision.dtype.itemsize <= 2:
            return
        inherited = [self._large[ref.key] for ref in step.inputs if ref.key in self._large]
        for source in filter(None, inherited):
            source.path.setdefault(op.name, op)
        for slot, (ref, found) in enumerate(zip(step.outputs, healths, strict=True)):
            if found is None or found.nan or found.inf:
                continue
            if inherited:
                self._large[ref.key] = next(filter(None, inherited), None)
            elif meaning(step).fills or step.opener or not self._overflows(record, slot):
                self._large[ref.key] = None
            else:
                if op.name not in self._excesses:
                    masks = [np.abs(array.astype(np.float64)) == found.peak for array in arrays(record.outputs[slot])]
                    element = first_element(ref, masks)
                    assert element is not None
                    value = element.of(record.outputs[slot])
                    self._excesses[op.name] = _Excess(element, value, step, {op.name: op})
                self._large[ref.key] = self._excesses[op.name]

    def findings(self) -> list[Finding]:
        excesses = list(self._excesses.values())
        if self.is_mixed:
            excesses = [excess for excess in excesses if _is_narrow(excess.element.ref)]
        return list(map(_finding, excesses))

    def _note_narrow(self, step: Step) -> None:
        """Weights that are stored narrow, or a last cast of the outputs, do not make a model mixed."""
        if self._narrow and not is_port(step.op) and any(ref.key in self._narrow for ref in step.inputs):
            self.is_mixed = True
        for ref in step.outputs:
            if _is_narrow(ref) and (is_feed(step) or any(given.position is not None for given in step.inputs)):
                self._narrow.add(ref.key)

    @staticmethod
    def _overflows(record: Record, slot: int) -> bool:
        """Whether the output would still be too large with the op's constants clamped to float16."""
        given = (pinned_health(ref) for ref in record.step.inputs if ref.key < 0)
        if not any(found and found.peak >= FLOAT16_LIMIT for found in given):
            return True
        narrow = record.again(record.inputs, Precision(PRECISIONS["float16"]))
        return narrow is not None and health(narrow[slot]) is not None


def _is_narrow(ref: Ref) -> bool:
    return ref.dtype in _HALF_WIDTH


def _finding(excess: _Excess) -> Finding:
    op = excess.step.op
    text = f"{op} will overflow in float16. The type ends at 65504, and {excess.element} is {excess.value:.6g}."
    path = list(excess.path.values())
    return finding_at(excess.element, excess.step, "warning", "forecast", text, keep_in_float32(op), path)
