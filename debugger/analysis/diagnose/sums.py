"""Which ops would overflow on a device that keeps its running sums in float16, though their results fit.

opstep's own kernels, like most, add up float16 numbers in float32. Some GPU kernels do not.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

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
from opstep.runtime.values.tensor import Tensor

_LISTED = 3
"""A model that has one such op has it in every layer. So many get a warning each, and the rest share a note."""
_CUTS = 8
"""Where a product's terms may cancel, its running sum is looked at after each of so many equal parts of them."""
_SAME_SUM = 1e-3
"""Two ways to add up the same terms in float32 differ by far less than this share of the sum on the way."""
_FLOAT32 = PRECISIONS["float32"]
_WATCHED = frozenset(PRECISIONS[name] for name in ("float16", "float32", "float64"))
"""bfloat16 has the range of float32, and a model in it is not on its way to float16."""


@dataclass(frozen=True)
class _LargeSum:
    step: Step
    size: float
    result_peak: float


class _Row(NamedTuple):
    """The elements of one factor of a product that go into one sum."""

    terms: int
    norm: float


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
    if semantics.accumulates is None or position is None:
        return 0.0
    data, result = record.inputs[position], record.outputs[0]
    if not (isinstance(data, Tensor) and isinstance(result, Tensor) and data.size):
        return 0.0
    norm = norm_of(record.step.inputs[position], data)
    if weights is not None and not semantics.normalizes:
        # No sum of products exceeds the product of the two norms, and that rules out nearly every op.
        factor = record.inputs[weights]
        if not isinstance(factor, Tensor) or norm * norm_of(record.step.inputs[weights], factor) < FLOAT16_LIMIT:
            return 0.0
        return _running_product(record, data, result)
    whole = _peak(semantics.accumulates(operands, result.numpy()))
    # A norm adds up squares, and those never cancel.
    if whole >= FLOAT16_LIMIT or semantics.normalizes or semantics.axes is None:
        return whole
    axes = [axis for axis in semantics.axes(operands) or () if data.shape[axis] > 1]
    if not axes or norm * math.sqrt(math.prod(data.shape[axis] for axis in axes)) < FLOAT16_LIMIT:
        return whole
    return _running_total(data.numpy(), axes, whole)


def _running_total(data: HostArray, axes: Sequence[int], whole: float) -> float:
    """For an op whose largest whole sum is `whole`: the largest sum on the way, if its terms are the data itself."""
    first, *others = axes
    by_position = data.sum(tuple(others), dtype=np.promote_types(data.dtype, np.float32), keepdims=True)
    running = by_position.cumsum(first, dtype=np.float64)
    is_plain_sum = abs(_peak(running.take(-1, first)) - whole) <= _SAME_SUM * _peak(running)
    return _peak(running) if is_plain_sum else whole


def _running_product(record: Record, factor: Tensor, result: Tensor) -> float:
    """The largest sum of the first terms along the data's first summed axis, found by making the others 0."""
    operands = operands_of(record.step)
    data, weights = operands.positions("data")[0], operands.positions("weights")[0]
    row = _longest_row(record, "weights")
    # The first bound is the closer for a convolution, whose sums take in few of the data's elements.
    if peak_of(factor) * math.sqrt(row.terms) * row.norm < FLOAT16_LIMIT:
        return 0.0
    if _longest_row(record, "data").norm * row.norm < FLOAT16_LIMIT:
        return 0.0
    shape = operands.inputs[data].shape
    axis = next((axis for axis in _lost_axes(record, "data") or () if shape[axis] > 1), None)
    if axis is None:
        return 0.0
    # No sum of some terms exceeds that of all the terms of one sign, which takes one run of the op to bound.
    magnitudes = _peak_with(record, [data, weights], lambda _, array: np.abs(array))
    if (magnitudes + peak_of(result)) / 2 < FLOAT16_LIMIT:
        return 0.0
    counts = {shape[axis] * part // _CUTS for part in range(1, _CUTS)} - {0}
    return max(_peak_with(record, [data], partial(_first_terms, axis, count)) for count in counts)


def _peak_with(record: Record, positions: Sequence[int], change: Callable[[int, HostArray], HostArray]) -> float:
    """The largest element of the op's result in float32, with these inputs changed."""
    inputs = list(record.unrounded)
    for position in positions:
        inputs[position] = mapped(converted(inputs[position], _FLOAT32), change)
    outputs = record.again(inputs, Precision(_FLOAT32))
    return 0.0 if outputs is None else _peak(np.asarray(outputs[0]))


def _first_terms(axis: int, count: int, item: int, array: HostArray) -> HostArray:
    kept = np.array(array)
    np.moveaxis(kept, axis, 0)[count:] = 0
    return kept


def _peak(array: HostArray) -> float:
    return float(np.abs(array).max(initial=0))


def _lost_axes(record: Record, role: Role) -> tuple[int, ...] | None:
    """The operand's axes that are none of the result's. None if the op does not say."""
    source_axis, operands = meaning(record.step).source_axis, operands_of(record.step, record.inputs)
    if source_axis is None:
        return None
    kept = {source_axis(operands, axis) for axis in range(len(record.step.outputs[0].shape or ()))}
    position, rank = operands.position(role), len(operands.shape(role) or ())
    return tuple(axis for axis in range(rank) if (position, axis) not in kept)


def _longest_row(record: Record, role: Role) -> _Row:
    """A stored weight is measured once."""
    position, axes = operands_of(record.step).positions(role)[0], _lost_axes(record, role)
    ref, array = record.step.inputs[position], np.asarray(record.inputs[position])
    row: _Row | None = ref.known(("row", axes))
    if row is None:
        squares = np.asarray(np.square(array, dtype=np.float32).sum(axes))
        row = ref.remember(("row", axes), _Row(array.size // max(squares.size, 1), math.sqrt(squares.max(initial=0))))
    return row


def _finding(found: _LargeSum) -> Finding:
    step, op = found.step, found.step.op
    text = (
        f"{op} will overflow on a device that sums in float16. Its result fits, at up to {found.result_peak:.6g}, "
        f"but its running sum reaches {found.size:.6g}, and float16 ends at 65504."
    )
    advice = f"Keep {op} in float32 on such a device, or check the device with `opstep.compare`."
    return Finding("warning", "forecast", op, text, step.position + 1, step.outputs[0].name, None, (op,), advice)
