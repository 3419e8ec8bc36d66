"""Which ops would overflow on a device that keeps its running sums in float16, though their results fit.

opstep's own kernels, like most, add up float16 numbers in float32. Some GPU kernels do not.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opstep.analysis.diagnose.health import FLOAT16_LIMIT, Health, norm_of, peak_of
from opstep.analysis.diagnose.meaning import meaning, operands_of
from opstep.analysis.elements import mapped
from opstep.analysis.findings import Finding
from opstep.analysis.report import counted
from opstep.recording.record import Record
from opstep.runtime.execution.precision import PRECISIONS, Precision, converted
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.operands import Role
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value

_LISTED = 3
"""A model that has one such op has it in every layer. So many get a warning each, and the rest share a note."""
_CUTS = 8
"""Where terms cancel, the running sum is looked at after each of so many equal parts of them."""
_FLOAT32 = PRECISIONS["float32"]
_WATCHED = frozenset(PRECISIONS[name] for name in ("float16", "float32", "float64"))
"""bfloat16 has the range of float32, and a model in it is not on its way to float16."""


@dataclass(frozen=True)
class _LargeSum:
    step: Step
    size: float
    result_peak: float


class SumForecast:
    """Is shown each step in turn."""

    def __init__(self) -> None:
        self._found: dict[str, _LargeSum] = {}
        self._beyond: set[int] = set()
        """The keys of the values that float16 cannot hold, of which other findings tell."""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step = record.step
        if any(healths):
            self._beyond.update(ref.key for ref, found in zip(step.outputs, healths, strict=True) if found)
            return
        if meaning(step).accumulates is None or step.outputs[0].dtype not in _WATCHED:
            return
        if step.op.name in self._found or any(ref.key in self._beyond for ref in step.inputs):
            return
        result = record.outputs[0]
        if isinstance(result, Tensor) and (size := largest_sum(record)) >= FLOAT16_LIMIT:
            self._found[step.op.name] = _LargeSum(step, size, peak_of(result))

    def findings(self, float16_only: bool, known: Collection[Op | None]) -> list[Finding]:
        """The largest sums first. Ops in `known` have a finding already."""
        sums = [found for found in self._found.values() if found.step.op not in known]
        if float16_only:
            sums = [found for found in sums if found.step.outputs[0].dtype == np.float16]
        findings = [_finding(found) for found in sorted(sums, key=lambda found: -found.size)]
        if rest := findings[_LISTED:]:
            text = f"Sums kept in float16 would overflow in {counted(len(rest), 'more op')}. The next is {rest[0].op}."
            path = tuple(finding.op for finding in rest if finding.op)
            findings[_LISTED:] = [replace(rest[0], severity="note", message=text, path=path)]
        return findings


@np.errstate(all="ignore")
def largest_sum(record: Record) -> float:
    """The size that the op's running sum reaches at least. It is sought in earnest only if it may be beyond float16."""
    semantics = meaning(record.step)
    operands = semantics.operands(record.op, record.inputs)
    position, weights = operands.position("data"), operands.position("weights")
    data = None if position is None else record.inputs[position]
    result = record.outputs[0]
    if semantics.accumulates is None or position is None:
        return 0.0
    if not (isinstance(data, Tensor) and isinstance(result, Tensor) and data.size):
        return 0.0
    if semantics.normalizes:  # A norm adds up squares, and those never cancel.
        return _whole_sum(record, record.inputs, result)
    # No sum of products exceeds the product of the two norms, and that rules out nearly every op.
    norm = norm_of(record.step.inputs[position], data)
    if weights is not None:  # The whole sum is the result, which has been looked at already.
        factor = record.inputs[weights]
        if not isinstance(factor, Tensor) or norm * norm_of(record.step.inputs[weights], factor) < FLOAT16_LIMIT:
            return 0.0
        bound = _longest_row(record, "data") * _longest_row(record, "weights")
        return _partial_sum(record, peak_of(result)) if bound >= FLOAT16_LIMIT else 0.0
    whole = _whole_sum(record, record.inputs, result)
    if whole >= FLOAT16_LIMIT or norm * math.sqrt(data.size) < FLOAT16_LIMIT:
        return whole
    terms = math.prod(data.shape[axis] for axis in _summed_axes(record))
    return max(whole, _partial_sum(record, whole)) if peak_of(data) * terms >= FLOAT16_LIMIT else whole


def _whole_sum(record: Record, inputs: Sequence[Value], result: Value) -> float:
    accumulates = meaning(record.step).accumulates
    if accumulates is None or not isinstance(result, Tensor):
        return 0.0
    return float(np.abs(accumulates(operands_of(record.step, inputs), result.numpy())).max(initial=0))


def _partial_sum(record: Record, whole: float) -> float:
    """The largest sum of the first terms along the data's first summed axis, found by making the others 0."""
    operands = operands_of(record.step)
    data, weights = operands.positions("data")[0], operands.positions("weights")
    if not (axes := _summed_axes(record)):
        return 0.0
    axis = axes[0]
    # No sum of some terms exceeds that of all the terms of one sign, which takes one run of the op to bound.
    if (_sum_with(record, (data, *weights), lambda _, array: np.abs(array)) + whole) / 2 < FLOAT16_LIMIT:
        return 0.0
    length = operands.inputs[data].shape[axis]
    counts = {length * part // _CUTS for part in range(1, _CUTS)} - {0}
    return max((_sum_with(record, [data], partial(_first_terms, axis, count)) for count in counts), default=0.0)


def _sum_with(record: Record, positions: Sequence[int], change: Callable[[int, HostArray], HostArray]) -> float:
    inputs = list(record.unrounded)
    for position in positions:
        inputs[position] = mapped(converted(inputs[position], _FLOAT32), change)
    outputs = record.again(inputs, Precision(_FLOAT32))
    return 0.0 if outputs is None else _whole_sum(record, inputs, outputs[0])


def _first_terms(axis: int, count: int, item: int, array: HostArray) -> HostArray:
    kept = np.array(array)
    np.moveaxis(kept, axis, 0)[count:] = 0
    return kept


def _summed_axes(record: Record) -> list[int]:
    """The axes of the data along which the op adds up more than one term."""
    semantics, operands = meaning(record.step), operands_of(record.step, record.inputs)
    shape = operands.shape("data") or ()
    axes = semantics.axes(operands) if semantics.axes else _lost_axes(record, "data")
    return [axis for axis in axes or () if shape[axis] > 1]


def _lost_axes(record: Record, role: Role) -> tuple[int, ...] | None:
    """The operand's axes that are none of the result's. None if the op does not say."""
    source_axis, operands = meaning(record.step).source_axis, operands_of(record.step, record.inputs)
    if source_axis is None:
        return None
    kept = {source_axis(operands, axis) for axis in range(len(record.step.outputs[0].shape or ()))}
    position, rank = operands.position(role), len(operands.shape(role) or ())
    return tuple(axis for axis in range(rank) if (position, axis) not in kept)


def _longest_row(record: Record, role: Role) -> float:
    """The largest norm of the elements of a factor that go into one sum. A stored weight is measured once."""
    position, axes = operands_of(record.step).positions(role)[0], _lost_axes(record, role)
    ref, array = record.step.inputs[position], np.asarray(record.inputs[position])
    if (norm := ref.known(("row norm", axes))) is None:
        norm = ref.remember(("row norm", axes), math.sqrt(np.square(array, dtype=np.float32).sum(axes).max(initial=0)))
    return float(norm)


def _finding(found: _LargeSum) -> Finding:
    step, op = found.step, found.step.op
    text = (
        f"{op} will overflow on a device that sums in float16. Its result fits, at up to {found.result_peak:.6g}, "
        f"but its running sum reaches {found.size:.6g}, and float16 ends at 65504."
    )
    advice = f"Keep {op} in float32 on such a device, or check the device with `opstep.compare`."
    return Finding("warning", "forecast", op, text, step.position + 1, step.outputs[0].name, None, (op,), advice)
