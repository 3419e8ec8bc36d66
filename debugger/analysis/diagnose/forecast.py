"""Which ops of a run in a wider type would overflow in float16."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opstep.analysis.diagnose.health import FLOAT16_LIMIT, Health, health, pinned_health
from opstep.analysis.diagnose.meaning import meaning
from opstep.analysis.elements import Element, arrays, first_element
from opstep.analysis.findings import Finding
from opstep.recording.record import Record
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.ir.program import Op


@dataclass
class _Excess:
    element: Element
    value: float
    position: int
    path: dict[str, Op] = field(default_factory=dict)
    """The op that first exceeds the range, then those that read such numbers from it."""


class Forecast:
    def __init__(self) -> None:
        self._excesses: dict[str, _Excess] = {}
        self._large: dict[int, _Excess | None] = {}
        """By key. None stands for a value that is large only through a constant, which float16 would clamp."""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, op = record.step, record.op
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
                    self._excesses[op.name] = _Excess(element, value, step.position + 1, {op.name: op})
                self._large[ref.key] = self._excesses[op.name]

    def findings(self) -> list[Finding]:
        return [
            Finding(
                "warning",
                "forecast",
                excess.path[name],
                f"{excess.path[name]} will overflow in float16, which ends at 65504: "
                f"{excess.element} is {excess.value:.6g}.",
                excess.position,
                excess.element.ref.name,
                excess.element.index,
                tuple(excess.path.values()),
            )
            for name, excess in self._excesses.items()
        ]

    @staticmethod
    def _overflows(record: Record, slot: int) -> bool:
        given = (pinned_health(ref) for ref in record.step.inputs if ref.key < 0)
        if not any(found and found.peak >= FLOAT16_LIMIT for found in given):
            return True
        narrow = record.again(record.inputs, Precision(PRECISIONS["float16"]))
        return narrow is not None and health(narrow[slot]) is not None
