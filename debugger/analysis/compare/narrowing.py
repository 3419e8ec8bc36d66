"""From a value that differs to the op that is at fault, or else to the fewest ops that may be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.layouts import Shape, layouts
from opstep.analysis.compare.precedents import Precedents, is_loose
from opstep.analysis.compare.reference import Item
from opstep.analysis.compare.repairs import Repair, Workshop
from opstep.analysis.compare.steps import are_twins, data_of, is_data, is_telling, is_weight, meaning
from opstep.analysis.compare.verdicts import changes
from opstep.recording.record import Record, is_port
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS
from opstep.runtime.values.tensor import Value, tensors_in

_WORKABLE = 64
"""In a longer stretch, only the ops that the user changed are tried one by one."""
_APPROXIMATION = 0.05
"""An error up to this may be that of a function's fast form, such as GELU by tanh."""
_LAYOUT_REACH = 24
"""So many steps back, an op that moved data is still suspected of a layout that the reference does not have."""


@dataclass(frozen=True)
class Blame:
    suspects: list[Step]
    proven: bool
    """The one suspect is the culprit."""
    cause: str = ""
    """A clause on what is wrong, if an experiment found it."""
    advice: str = ""
    is_gap: bool = False
    """The suspects are sound, and an op is missing between them."""
    alongside: tuple[Step, ...] = ()
    """The ops that count as one with the culprit, where the reference does not tell them apart."""


class Narrower:
    def __init__(self, guided: GuidedRun, round_trips: dict[Step, Step]) -> None:
        self._guided, self._run, self._trips = guided, guided.run, round_trips
        self._precedents = Precedents(guided)
        self._claimed = {pair.item for pair in guided.pairs.values()} | {gap.item for gap in guided.gaps.values()}

    def steps_of(self, pair: Pair) -> list[Step]:
        """All the steps that a pair is about."""
        if pair.kind == "quantizer":
            return [self._trips[pair.step], pair.step] if pair.step in self._trips else [pair.step]
        if pair.kind == "gap":
            return [*self._first_end(pair), *pair.readers]
        return self._guided.region(pair.step)

    def principal(self, pair: Pair, steps: Sequence[Step]) -> Step:
        """The op by which a stretch goes: the one with the largest weight, or its one function, or else its last."""
        if pair.kind != "op" or len(steps) == 1:
            return steps[0]
        computing = self._computing(steps) or [pair.step]
        if weighted := [step for step in computing if self._weight(step)]:
            return max(weighted, key=self._weight)
        return _only_function(computing) or computing[-1]

    def their_stretch(self, pair: Pair) -> list[Item]:
        """The items with which the reference computes a counterpart from the ones before it, in order."""
        found = [pair.item]
        if pair.kind != "gap" and any(self._is_counterpart_of_input(pair, step) for step in self.steps_of(pair)):
            return []
        for item in found:
            fresh = (s for s in item.sources if s not in self._claimed and not s.stored and s not in found)
            found += [source for source in fresh if is_data(source.dtype, source.shape)][: _WORKABLE - len(found)]
        return sorted((item for item in found if item.kind), key=lambda item: item.order)

    def is_quantized_there(self, pair: Pair) -> bool:
        """Whether the reference computes a counterpart in integers, where the session's ops are in float."""
        if pair.kind != "op" or any(meaning(step).family == "quantize" for step in self.steps_of(pair)):
            return False
        steps = [item.step for item in self.their_stretch(pair) if item.step]
        return any(meaning(step).quantizes for step in steps) and not any(meaning(step).dequantizes for step in steps)

    def blame(self, pair: Pair) -> Blame:
        steps = self.steps_of(pair)
        if pair.kind == "quantizer":
            return Blame(steps[:1], True)
        if pair.kind == "gap":
            return self._blame_layout(pair) or Blame(steps, False, is_gap=True)
        if is_port(pair.step.op) or (are_twins(pair.step, pair.item.step) and changes(pair)):
            return Blame([pair.step], True)
        if self._has_trusted_operands(pair):
            steps = [pair.step]
        else:
            steps = sorted({*steps, *self._layout_makers(steps)}, key=lambda step: step.position)
        pairs = self._guided.pairs
        unchecked = (s for s in steps if s is pair.step or s.outputs[0].key not in pairs or meaning(s).rearranges)
        ops = self._computing(unchecked) or [pair.step]
        theirs = self.their_stretch(pair)
        if len(ops) > 1 and (overflowing := next(filter(self._overflows, ops), None)):
            return Blame([overflowing], True, "it overflows its type, and gives finite numbers in a wider one")
        if self.is_quantized_there(pair):
            return Blame(ops, False, "the reference is quantized here, which may make all of the difference")
        if not (pair.sure or self._stands_alike(pair)):
            return Blame([*ops, *self._precedents.consumers(pair.ref)], False)
        workshop = Workshop(self._guided, self._precedents, pair, steps, theirs)
        # Many a change would give the same zeros, so a cure proves nothing unless the result is telling.
        cured = self._by_experiment(workshop, ops) if is_telling(pair.theirs()) else None
        if cured is None and (shapers := self._weight_shapers(workshop, ops)):
            return Blame([*shapers, *ops], False)
        return cured or self._by_evidence(workshop, pair, ops, theirs)

    def blame_failure(self) -> Blame | None:
        """For a session that fails with nothing that differs before: the steps that the failing op cannot trust."""
        if (failed := self._run.failed_op()) is None:
            return None
        op, operands = failed
        pairs, doubtful = self._guided.pairs, []
        for ref in (ref for ref in operands if ref.key >= 0 and not is_port(self._run.writer(ref).op)):
            pair = pairs.get(ref.key)
            if pair is None or not pair.layout.plain or (pair.item.readers and not _is_read_by(pair.item, op.type)):
                doubtful.append(self._run.writer(ref))
        steps = self._run.behind(doubtful, lambda ref: ref.key not in pairs or is_loose(pairs[ref.key]))
        return Blame(self._computing(steps), False) if steps else None

    def _first_end(self, gap: Pair) -> list[Step]:
        """The step before a gap, and those that only moved its numbers, which may stand on either side of it."""
        steps, pairs = [self._precedents.producer(gap.ref)], self._guided.pairs
        while meaning(steps[0]).rearranges and (source := data_of(steps[0])).key in pairs:
            if pairs[source.key].item is not pairs[gap.ref.key].item or is_only_rearranged(gap):
                break
            steps.insert(0, self._precedents.producer(source))
        return steps

    def _blame_layout(self, gap: Pair) -> Blame | None:
        """If the readers expect only another layout, it may have gone wrong at any op that has moved data since."""
        if not gap.readers or self._guided.pairs[gap.ref.key].layout.plain or not is_only_rearranged(gap):
            return None
        steps = self._turned_before([gap.step])
        if not (movers := [step for step in steps if meaning(step).rearranges]):
            return None
        workshop = Workshop(self._guided, self._precedents, gap, steps, [])
        if cures := _cures(workshop, workshop.by_precedent, movers):
            return _blame_for(cures)
        return Blame([*movers, *gap.readers], False, "the numbers are right, but their layout is not")

    def _by_experiment(self, workshop: Workshop, ops: Sequence[Step]) -> Blame | None:
        kinds: list[Callable[[Step], Iterator[Repair]]] = [workshop.by_kernel]
        if len(ops) <= _WORKABLE:
            kinds += [workshop.by_reference, workshop.by_precedent, workshop.by_rewiring, workshop.by_insertion]
        elif not any(step.kernel and step.kernel.user for step in ops):
            return None
        for kind in kinds:
            if cures := _cures(workshop, kind, ops):
                return _blame_for(cures)
        return None

    def _by_evidence(self, workshop: Workshop, pair: Pair, ops: list[Step], theirs: Sequence[Item]) -> Blame:
        foreign = [step for step in ops if workshop.has_foreign_weight(step)]
        unheard_of = [step for step in ops if not self._precedents.clears(step)]
        fits = _cures(workshop, workshop.by_fitting, unheard_of or ops) if len(ops) <= _WORKABLE else []
        if fits and (len(ops) == 1 or not foreign):
            return replace(_blame_for(fits), alongside=tuple(step for step in ops if step is not fits[0].step))
        if len(ops) == 1:
            is_folded = bool(foreign) and workshop.lacks_a_weight(ops[0])
            if is_folded or self._reference_reads_more(pair, theirs) or self._is_part_of_a_fusion(pair):
                computed = (ref for ref in pair.step.inputs if ref.key >= 0 and not self._guided.is_constant(ref))
                around = [*map(self._precedents.producer, computed), pair.step, *self._precedents.consumers(pair.ref)]
                return Blame(list(dict.fromkeys(around)), False, is_gap=True)
            return Blame(ops, True)
        if sum(not item.rearranged for item in theirs) == 1 and (one := self._stands_for_all(pair, ops, foreign)):
            return Blame([one], True, alongside=tuple(step for step in ops if step is not one))
        # A number that would cure it may only make up for a scaled weight.
        doubtful = {*foreign, *([repair.step for repair in fits] or unheard_of)}
        return Blame([step for step in ops if step in doubtful] or ops, False)

    def _weight_shapers(self, workshop: Workshop, ops: Sequence[Step]) -> list[Step]:
        """The steps that gave a lone op the reference's weight in another order, which may be the wrong one."""
        turned = [ref for ref in workshop.reordered_weights(ops[0]) if ref.key >= 0] if len(ops) == 1 else []
        return self._run.behind(map(self._run.writer, turned), lambda ref: True)

    def _stands_for_all(self, pair: Pair, ops: Sequence[Step], foreign: Sequence[Step]) -> Step | None:
        """Ops that stand for one op of the reference count as one, if they are its quantized or its exact form."""
        if any(meaning(step).family == "quantize" for step in ops):
            return self.principal(pair, ops)
        function = _only_function(ops)
        small = pair.introduced is not None and pair.introduced <= _APPROXIMATION
        return function if function and small and not foreign and not self._precedents.clears(function) else None

    def _overflows(self, step: Step) -> bool:
        if step.opener is not None or step.outputs[0].dtype not in NARROW_FLOATS:
            return False
        if (outputs := self._guided.outputs(step)) is None or _is_finite(outputs):
            return False
        inputs = [self._guided.read(step, ref) for ref in step.inputs]
        wider = Record(step, self._guided.value).in_float64(inputs)
        return _is_finite(inputs) and wider is not None and _is_finite(wider)

    def _has_trusted_operands(self, pair: Pair) -> bool:
        """Whether the op's computed operands are, just as they are, those of the reference's op of its type."""
        step, item = pair.step, pair.item
        if item.kind != step.op.type or step.opener is not None:
            return False
        theirs = [source.load() for source in item.sources] + [constant.tensor for constant in item.constants]
        computed = (ref for ref in step.inputs if ref.name and not self._guided.is_constant(ref))
        ours = (self._guided.read(step, ref) for ref in computed)
        return all(any(not distance(value, other) for other in theirs) for value in ours)

    def _layout_makers(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that put a stretch's operands into a layout that the reference does not have them in."""
        pairs = self._guided.pairs
        operands = (pairs.get(ref.key) for step in steps for ref in step.inputs if not self._guided.is_constant(ref))
        arrangements = {_axes_of(pair) for pair in operands if pair and pair.step not in steps}
        if len(arrangements) <= 1 and all(meaning(step).elementwise for step in self._computing(steps)):
            return []  # Such ops give the same numbers in any layout.
        return self._turned_before(steps)

    def _turned_before(self, steps: Sequence[Step]) -> list[Step]:
        """These steps, and those before them whose results have another layout than their counterparts."""
        pairs, start = self._guided.pairs, steps[0].position - _LAYOUT_REACH
        return self._run.behind(
            steps, lambda ref: ref.key in pairs and not pairs[ref.key].layout.plain and (ref.position or 0) >= start
        )

    def _stands_alike(self, pair: Pair) -> bool:
        """Whether a value and an item that only look alike have names, or makers and readers, that agree."""
        readers = {reader.op.type for reader in self._precedents.consumers(pair.ref)}
        theirs = {reader.kind for reader in pair.item.readers if is_data(reader.dtype, reader.shape)}
        return readers == theirs and (pair.how == "name" or pair.item.kind == pair.step.op.type)

    def _reference_reads_more(self, pair: Pair, theirs: Sequence[Item]) -> bool:
        """Whether the reference's op takes in a tensor that the session's does not have, such as a residual."""
        if pair.item.kind == pair.step.op.type:
            operands = [self._guided.read(pair.step, ref) for ref in pair.step.inputs]
            unpaired = (source.load() for source in pair.item.sources if source in theirs)
            lacking = any(all(distance(ours, value) for ours in operands) for value in unpaired)
            return lacking and sum(not item.rearranged for item in theirs) > 1
        ours = {ref for ref in pair.step.inputs if not self._guided.is_constant(ref) and is_data(ref.dtype, ref.shape)}
        sources = {source for item in theirs for source in item.sources if source not in theirs and not source.stored}
        count = sum(is_data(source.dtype, source.shape) for source in sources)
        return count > len(ours) > 0

    def _is_part_of_a_fusion(self, pair: Pair) -> bool:
        """Whether the reference's op stands for this op and more, wherever else the two models agree."""
        if pair.item.kind == pair.step.op.type:
            return False
        alike = (other for other in self._precedents.right_pairs if other.item.kind == pair.item.kind)
        stretches = [self._computing(self._guided.region(other.step)) for other in islice(alike, _WORKABLE)]
        with_it = [steps for steps in stretches if any(step.op.type == pair.step.op.type for step in steps)]
        return bool(with_it) and all(len(steps) > 1 for steps in with_it)

    def _is_counterpart_of_input(self, pair: Pair, step: Step) -> bool:
        pairs = self._guided.pairs
        return any(ref.key in pairs and pairs[ref.key].item is pair.item for ref in step.inputs)

    def _computing(self, steps: Iterable[Step]) -> list[Step]:
        guided = self._guided
        return [
            step
            for step in steps
            if step not in guided.transparent
            and not is_port(step.op)
            and not (step.outputs and step.outputs[0].key in guided.stored)
        ]

    def _weight(self, step: Step) -> int:
        constants = (ref for ref in step.inputs if self._guided.is_constant(ref) and is_weight(ref.shape))
        return max((ref.nbytes for ref in constants), default=0)


def is_only_rearranged(gap: Pair) -> bool:
    """Whether all that the reference does in a gap is to change the layout."""
    if gap.kind != "gap" or gap.result is None:
        return False
    value, theirs = gap.result(), gap.item.load()
    options = layouts(gap.item.shape, getattr(value, "shape", None))
    return any(not distance(value, layout.apply(theirs)) for layout in options)


def _cures(workshop: Workshop, kind: Callable[[Step], Iterator[Repair]], ops: Sequence[Step]) -> list[Repair]:
    """For each op, the first repair of a kind that makes the stretch equal to the reference."""
    found = (next(filter(workshop.cures, kind(step)), None) for step in ops if step.opener is None)
    return [repair for repair in found if repair]


def _blame_for(cures: Sequence[Repair]) -> Blame:
    first = cures[0]
    if first.lacks:
        ends = dict.fromkeys(step for repair in cures for step in repair.lacks)
        return Blame(list(ends), False, first.cause, first.advice, is_gap=True)
    if len(cures) == 1:
        return Blame([first.step], True, first.cause, first.advice)
    return Blame([repair.step for repair in cures], False, "a change to any one of them would cure it")


def _only_function(steps: Sequence[Step]) -> Step | None:
    """The one op that is a function of a single operand, such as the Erf of a GELU, among plain arithmetic."""
    if not all(meaning(step).elementwise for step in steps):
        return None
    functions = [step for step in steps if len(step.inputs) == 1 and not meaning(step).casts]
    return functions[0] if len(functions) == 1 else None


def _is_finite(values: Sequence[Value]) -> bool:
    tensors = (tensor for tensor in tensors_in(tuple(values)) if tensor.dtype in FLOATS)
    return all(np.isfinite(tensor.numpy()).all() for tensor in tensors)


def _axes_of(pair: Pair) -> tuple[Shape, Shape] | None:
    """How a value's axes stand to its counterpart's. None if they are in the same order."""
    return None if pair.layout.plain else (pair.layout.order, pair.layout.shape or ())


def _is_read_by(item: Item, kind: str) -> bool:
    return any(reader.kind == kind for reader in item.readers)
