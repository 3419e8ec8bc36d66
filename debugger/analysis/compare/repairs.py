"""Experiments on a stretch of ops that differs from the reference: change one op, and see whether all is then right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from opstep.analysis.compare.distance import distance, shared_mask, wide
from opstep.analysis.compare.guided import GuidedRun, Pair, Trial, in_place_of
from opstep.analysis.compare.layouts import layouts, parts
from opstep.analysis.compare.precedents import Precedents
from opstep.analysis.compare.reference import Constant, Item
from opstep.analysis.compare.steps import SETTING, data_of, is_data, is_weight, meaning
from opstep.analysis.compare.verdicts import allowance_for, changed_attributes, changed_constant, shown
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import ops_by_name
from opstep.runtime.ops.dialect import kernel_of
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

_CURED = 0.1
"""A repair must leave no more than rounding, and no more than this share of the error."""
_FIT_STEPS = 8
_FIT_NUDGE, _FIT_LEAST_NUDGE = 0.01, 1e-3
"""To see which way a number must go, it is moved by this share of itself, and at least by that."""
_FIT_PROGRESS = 0.95
"""A fit is given up when a step leaves more than this share of the error."""
_FIT_ELEMENTS = 4
"""One number can be chosen to fit a result with fewer elements than this, whatever is wrong."""

Compute: TypeAlias = Callable[[list[Value]], Sequence[Value]]


@dataclass(frozen=True)
class Repair:
    step: Step
    compute: Compute
    """What the step does instead, given its operands."""
    cause: str
    """A clause on what is wrong with the op as it is."""
    advice: str
    lacks: tuple[Step, ...] = ()
    """If the repair adds an op: the two ends of the gap."""


class Workshop:
    """The repairs for one pair. `steps` lead up to its value, and `theirs` are the items that make its counterpart."""

    def __init__(
        self, guided: GuidedRun, precedents: Precedents, pair: Pair, steps: Sequence[Step], theirs: Sequence[Item]
    ) -> None:
        self._guided, self._precedents, self._pair, self._theirs = guided, precedents, pair, theirs
        self._steps, self._expected = set(steps), pair.theirs()
        self._limit = min(allowance_for(pair, steps), _CURED * (pair.introduced or 0))
        self._constants = [constant for item in theirs for constant in _constants_of(item)]

    def cures(self, repair: Repair) -> bool:
        return distance(self._outcome(repair.step, repair.compute), self._expected) <= self._limit

    def has_foreign_weight(self, step: Step) -> bool:
        """Whether a step reads a weight that the reference's stretch does not have, in any layout or as a part."""
        weights = (value for _, _, value in self._constants_read(step) if is_weight(value.shape))
        return any(all(distance(other, weight) for _, other in self._versions(weight)) for weight in weights)

    def lacks_a_weight(self, step: Step) -> bool:
        """Whether the reference's layer has more weights, as a convolution has a bias once a norm is folded into it.

        Its layer is the op with the largest weight. Those of the ops around it may have been folded into the step's.
        """
        ours = sum(is_weight(value.shape) for _, _, value in self._constants_read(step))
        sizes = ([t.size for _, t in _constants_of(item) if is_weight(t.shape)] for item in self._theirs)
        return len(max(sizes, key=lambda each: max(each, default=0), default=[])) > ours

    def reordered_weights(self, step: Step) -> Iterator[Ref]:
        """The step's weights that the reference's stretch has only in another order."""
        for _, ref, value in self._constants_read(step):
            equal = (
                layout
                for _, theirs in self._constants
                for layout in layouts(theirs.shape, value.shape)
                if is_weight(value.shape) and not distance(value, layout.apply(theirs))
            )
            if (first := next(equal, None)) and first.order:
                yield ref

    def by_kernel(self, step: Step) -> Iterator[Repair]:
        """Take back what is special about how the op ran."""
        op, kernel = ops_by_name(self._guided.run.program).get(step.op.name, step.op), kernel_of(step.op)
        if edits := changed_attributes(step, original := replace(step, op=op)):
            yield Repair(step, partial(repeat, original), f"{edits[0]}, as edited", "Undo the edit.")
        if kernel and step.kernel and step.kernel.user:
            plain = partial(repeat, replace(step, kernel=kernel))
            yield Repair(step, plain, "a user's function runs it", "Check that function against opstep's own kernel.")
        elif kernel and not isinstance(step.setup.backend, NumpyBackend):
            on_host = partial(repeat, replace(step, setup=step.setup._replace(backend=NumpyBackend())))
            cause = f"{step.setup.backend.name} runs it, where NumPy's kernel is right"
            yield Repair(step, on_host, cause, f'Report it, with s.extract("{step.op.name}", folder).')

    def by_reference(self, step: Step) -> Iterator[Repair]:
        """Give the op a weight or the attributes that the reference has here."""
        for position, ref, value in self._constants_read(step):
            versions = list(self._versions(value))
            if is_weight(value.shape) and not all(distance(other, value) for _, other in versions):
                continue
            for name, other in versions:
                for cause in changed_constant(self._stored_name(ref), value, other):
                    advice = f'Give it the value of the reference\'s "{name}".'
                    yield Repair(step, _with_operand(step, position, other), cause, advice)
        for alike in (item.step for item in self._theirs if item.step and item.kind == step.op.type):
            if causes := changed_attributes(step, alike):
                changed = replace(step, op=replace(step.op, attrs=alike.op.attrs))
                yield Repair(step, partial(repeat, changed), "; ".join(causes), f"Set it as in {alike.op}.")

    def by_precedent(self, step: Step) -> Iterator[Repair]:
        """Make the op like one that is right elsewhere in the model."""
        for other in self._precedents.in_place_of(step):
            causes = changed_attributes(step, other)
            for ref, theirs in zip(step.inputs, other.inputs, strict=True):
                if self._is_setting(ref):
                    causes += changed_constant(ref.name, self._guided.value(ref), self._guided.value(theirs))
            cause = "; ".join(causes) if other.op.type == step.op.type else f"it is no {other.op.type}"
            if cause:
                yield Repair(step, partial(self._like, other), cause, f"Make it like {other.op}, which is right.")

    def by_rewiring(self, step: Step) -> Iterator[Repair]:
        """Swap the op's operands, or leave it out."""
        if len(step.inputs) == 2 and all(ref.dtype in FLOATS for ref in step.inputs):
            yield Repair(step, lambda inputs: repeat(step, inputs[::-1]), "its operands are swapped", "Swap them.")
        if len(step.outputs) == 1 and step.inputs and data_of(step).dtype == step.outputs[0].dtype:
            position = list(step.inputs).index(data_of(step))
            yield Repair(step, lambda inputs: [inputs[position]], "the reference has no such op", "Remove it.")

    def by_insertion(self, step: Step) -> Iterator[Repair]:
        """Add an op that stands in such a place elsewhere in the model."""
        for position, ref in enumerate(step.inputs):
            if ref.key >= 0 and not self._guided.is_constant(ref) and is_data(ref.dtype, ref.shape):
                for other in self._precedents.after(ref):
                    compute = partial(self._with_op_before, step, position, other)
                    yield _insertion(step, compute, other, (self._precedents.producer(ref), step))
        if step is self._pair.step and len(step.outputs) == 1:
            ends = (step, *self._precedents.consumers(step.outputs[0]))
            for other in self._precedents.after(step.outputs[0]):
                yield _insertion(step, partial(self._with_op_after, step, other), other, ends)

    def by_fitting(self, step: Step) -> Iterator[Repair]:
        """Find the value that one of the op's numbers would need."""
        for position, ref, value in self._constants_read(step):
            if value.size == 1 and value.dtype in FLOATS:
                make = partial(_with_number, step, position, value)
                yield from self._fitted(step, f'constant "{ref.name}"', float(value.numpy().item()), make)
        for name, number in {**meaning(step).defaults, **step.op.attrs}.items():
            if isinstance(number, float):
                yield from self._fitted(step, f"attribute {name}", number, partial(_with_attribute, step, name))

    def _fitted(self, step: Step, what: str, start: float, make: Callable[[float], Compute]) -> Iterator[Repair]:
        if (number := self._best_number(step, start, make)) != start:
            cause = f"its {what} is {shown(start)}, where the reference's result needs {number:.4g}"
            yield Repair(step, make(number), cause, "Correct it. If it stands for a size, tracing may have frozen it.")

    @np.errstate(all="ignore")
    def _best_number(self, step: Step, start: float, make: Callable[[float], Compute]) -> float:
        """By the Gauss-Newton method."""
        number, residual = start, self._residual(step, make(start))
        for _ in range(_FIT_STEPS):
            nudge = max(_FIT_NUDGE * abs(number), _FIT_LEAST_NUDGE)
            moved = self._residual(step, make(number + nudge))
            if residual is None or moved is None or moved.shape != residual.shape or residual.size < _FIT_ELEMENTS:
                break
            slope = (moved - residual) / nudge
            move = -float(slope @ residual / (slope @ slope))
            attempts = (
                (number + move * share, self._residual(step, make(number + move * share))) for share in (1, 0.3)
            )
            size = _FIT_PROGRESS * np.linalg.norm(residual)
            if not (better := next((a for a in attempts if a[1] is not None and np.linalg.norm(a[1]) < size), None)):
                break
            number, residual = better
        return number

    def _residual(self, step: Step, compute: Compute) -> HostArray | None:
        value, expected = self._outcome(step, compute), self._expected
        if not (isinstance(value, Tensor) and isinstance(expected, Tensor) and value.shape == expected.shape):
            return None
        if value.dtype not in FLOATS:
            return None
        a, b = wide(value.numpy()), wide(expected.numpy())
        return np.asarray(np.where(shared_mask(a, b), 0, a - b).ravel())

    def _outcome(self, changed: Step, compute: Compute) -> Value:
        """The pair's value with one step computed in another way. None if that or a later step fails."""
        trial = Trial(self._guided)
        try:
            outputs: Sequence[Value] | None = compute([trial.read(changed, ref) for ref in changed.inputs])
        except (OpError, OverflowError):
            return None
        later = (step for step in trial if step in self._steps)
        step: Step | None = changed
        while step is not None and outputs is not None:
            for ref, value in zip(step.outputs, outputs, strict=False):
                trial.change(ref, value)
            if (step := next(later, None)) is not None:
                outputs = trial.outputs(step)
        return None if outputs is None else trial.values.get(self._pair.ref.key)

    def _constants_read(self, step: Step) -> Iterator[tuple[int, Ref, Tensor]]:
        for position, ref in enumerate(step.inputs):
            if self._guided.is_constant(ref) and isinstance(value := self._guided.value(ref), Tensor):
                yield position, ref, value

    def _versions(self, ours: Tensor) -> Iterator[tuple[str, Value]]:
        """What the reference's constants here would make of one of ours, each with the reference's name."""
        for name, theirs in self._constants:
            if (theirs.dtype in FLOATS) != (ours.dtype in FLOATS):
                continue
            whole = (
                *layouts(theirs.shape, ours.shape),
                *(parts(theirs.shape, ours.shape) if is_weight(ours.shape) else ()),
            )
            for layout in whole:
                yield name, in_place_of(ours, layout.apply(theirs), strict=False)
            if is_weight(theirs.shape):
                for piece in (theirs, wrap(theirs.numpy().T))[: len(theirs.shape)]:
                    for cut in parts(ours.shape, piece.shape):
                        if distance(cut.apply(ours), piece):
                            yield name, in_place_of(ours, cut.undo(piece, ours), strict=False)

    def _stored_name(self, ref: Ref) -> str:
        """What the file calls a weight that ops have reshaped or dequantized since."""
        while ref.key >= 0 and (writer := self._guided.run.writer(ref)).inputs:
            ref = data_of(writer)
        return ref.name

    def _is_setting(self, ref: Ref) -> bool:
        return self._guided.is_constant(ref) and ref.shape is not None and int(np.prod(ref.shape)) <= SETTING

    def _like(self, other: Step, inputs: list[Value]) -> Sequence[Value]:
        """What another step makes of these operands, with its own settings."""
        given = zip(other.inputs, inputs, strict=True)
        return repeat(other, [self._guided.value(ref) if self._is_setting(ref) else value for ref, value in given])

    def _applied(self, other: Step, value: Value) -> Value:
        return self._like(other, [value if ref.name else None for ref in other.inputs])[0]

    def _with_op_before(self, step: Step, position: int, other: Step, inputs: list[Value]) -> Sequence[Value]:
        return _with_operand(step, position, self._applied(other, inputs[position]))(inputs)

    def _with_op_after(self, step: Step, other: Step, inputs: list[Value]) -> Sequence[Value]:
        return [self._applied(other, repeat(step, inputs)[0])]


def _constants_of(item: Item) -> Iterator[Constant]:
    yield from item.constants
    for source in item.sources:
        if source.stored and isinstance(value := source.load(), Tensor):
            yield Constant(source.name, value)


def _insertion(step: Step, compute: Compute, other: Step, ends: tuple[Step, ...]) -> Repair:
    cause = f"an op like {other.op} is missing"
    return Repair(step, compute, cause, f"Add the {other.op.type}.", ends)


def _with_operand(step: Step, position: int, value: Value) -> Compute:
    return lambda inputs: repeat(step, [*inputs[:position], value, *inputs[position + 1 :]])


def _with_number(step: Step, position: int, constant: Tensor, number: float) -> Compute:
    return _with_operand(step, position, wrap(np.full(constant.shape, number, constant.dtype)))


def _with_attribute(step: Step, name: str, number: float) -> Compute:
    return partial(repeat, replace(step, op=replace(step.op, attrs={**step.op.attrs, name: number})))
