"""Finding the counterpart of a wrong value, which equals nothing in the reference.

It is the item which, put in the value's place, makes a later value equal again. The same experiment finds a gap: there
the value is right, but its readers expect an item that the reference computes from its counterpart.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Trial, in_place_of
from opstep.analysis.compare.layouts import AS_IS, Layout, layouts
from opstep.analysis.compare.matching import Ahead, Matcher, allowance, unlikeness
from opstep.analysis.compare.reference import CLOSE, Hint, Item, Reference
from opstep.analysis.compare.steps import is_data, is_weight, meaning
from opstep.analysis.compare.weights import Weights
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import INDEX_BITS, Ref
from opstep.runtime.values.tensor import Tensor, Value

_REACHES = (4, 24)
"""How many ops deep a trial looks for an equal value: first a glance, then past a whole fused attention."""
_TRIALS, _QUICK_TRIALS = 96, 8
_AHEAD, _QUICK_AHEAD = 64, 12
"""How many items after the last counterparts are candidates."""
_NEAREST = 4
"""How many recorded tensors, the most alike, are candidates. They have no order to go by."""
_LAYOUTS = 3
"""How many layouts of one item are tried."""
_LAYERS_APART = 2
"""A converter may merge or split a layer or two. Beyond that, only a name or a weight makes an item a candidate."""
_PER_OP, _PER_LAYER = 0.08, 0.4
"""What counts against a guess, beside an unlikeness of up to 1: each op on the way, and each unmatched layer."""


class Open(NamedTuple):
    """A value that equals nothing, and how far the session has gone since its last counterparts."""

    step: Step
    ref: Ref
    depth: int
    layers: int


@dataclass(frozen=True)
class Guess:
    step: Step
    ref: Ref
    item: Item
    layout: Layout
    readers: tuple[Step, ...] = ()
    """For a gap: the steps that get the item. Otherwise all do."""
    error: float = field(default=1.0, compare=False)
    doubt: float = field(default=0.0, compare=False)
    promising: bool = field(default=False, compare=False)
    """A name, a shared weight or a likeness speaks for it."""
    skips: bool = field(default=False, compare=False)
    """The reference has more layers on the way to the item than the session has on the way to the value."""


def is_same_layer(step: Step, item: Item) -> bool:
    """Whether a step and an item are layers of one type, which give their results in one layout."""
    return item.kind == step.op.type and item.is_layer and meaning(step).family == "layer"


class Mender:
    def __init__(self, guided: GuidedRun, reference: Reference, matcher: Matcher, weights: Weights) -> None:
        self._guided, self._run, self._reference = guided, guided.run, reference
        self._matcher, self._weights = matcher, weights
        self.visited: set[Step] = set()
        """The steps that a trial may pass. Only of those is it known that they equal nothing as they are."""
        self._reserved = {hint.item for hint in reference.hints.values() if hint.certain}
        self._reserved.update(end.item for end in reference.ends if end.ref)

    def guesses(self, suspects: Sequence[Open], expected: Mapping[int, Hint], *, quick: bool) -> list[Guess]:
        """The likeliest first. `expected` has, by key, the known counterparts that some suspects fail to equal."""
        count = _QUICK_AHEAD if quick else _AHEAD
        walks: dict[tuple[Item, ...], list[Ahead]] = {}

        def ahead(starts: tuple[Item, ...]) -> list[Ahead]:
            if starts not in walks:
                walks[starts] = list(self._matcher.ahead(starts, count))
            return walks[starts]

        found: list[Guess] = []
        passed_on = self._passed_on(expected)
        for suspect in suspects:
            if suspect.ref.key not in expected and suspect.step not in self._guided.transparent:
                starts = self._matcher.anchor(suspect.step.inputs).starts
                found += self._for_value(suspect, starts, ahead(starts), passed_on.get(suspect.ref.key))
        for ref, readers in self._entries(suspects).items():
            awaited = {hint.item for hint in expected.values()}
            candidates = [each for each in ahead(self._matcher.anchor([ref]).starts) if each.item not in awaited]
            found += self._for_gap(ref, readers, candidates)
        if expected and self._reference.is_graph:
            last = max(hint.item.order for hint in expected.values())
            found = [guess for guess in found if guess.item.order <= last]
        found.sort(key=lambda guess: (not guess.promising, guess.doubt))
        return [guess for guess in found if guess.promising][:_QUICK_TRIALS] if quick else found[:_TRIALS]

    def confirmed(self, guesses: Sequence[Guess], expected: Mapping[int, Hint]) -> Guess | None:
        hopeful = list(guesses)
        for reach in _REACHES:
            unfinished = []
            for guess in hopeful:
                outcome, cut_short = self._try(guess, expected, reach)
                if outcome:
                    return outcome
                if cut_short:
                    unfinished.append(guess)
            hopeful = unfinished
        return None

    def nearest(self, guesses: Sequence[Guess]) -> Guess | None:
        """Where every op adds an error, no later value can confirm a guess. Take the first two that match best."""
        close = [guess for guess in guesses if guess.error < CLOSE and not guess.readers and not guess.skips]
        close = [guess for guess in close if guess.item not in self._matcher.claimed]
        for guess in sorted(close, key=lambda guess: (guess.step.position, guess.error)):
            rivals = (other for other in close if other.item is guess.item or other.ref is guess.ref)
            if all(guess.error <= other.error for other in rivals):
                return guess
        return None

    def _for_value(
        self, suspect: Open, starts: Sequence[Item], ahead: Sequence[Ahead], passed_on: Item | None
    ) -> Iterator[Guess]:
        step, ref = suspect.step, suspect.ref
        value = self._guided.value(ref)
        if not isinstance(value, Tensor) or value.dtype.kind in "Oc":
            return
        floor = self._matcher.anchor(step.inputs).floor
        leads = [item for item in (passed_on, *self._leads(step, ref)) if item and item.order >= floor]
        candidates = {item: Ahead(item, suspect.depth, suspect.layers) for item in leads}
        candidates.update((each.item, each) for each in ahead if each.item.order > floor)
        if not starts or not self._reference.is_graph:
            spare = self._matcher.free_of_size(value, floor, _AHEAD)
            spare.sort(
                key=lambda item: min(unlikeness(value, item, each)[1] for each in layouts(item.shape, value.shape))
            )
            candidates.update((item, Ahead(item, suspect.depth, suspect.layers)) for item in spare[:_NEAREST])
        taken = self._matcher.claimed, self._reserved
        free = [each for item, each in candidates.items() if item is passed_on or not any(item in s for s in taken)]
        # An op that the reference lacks has the counterpart of its own input.
        for each in [*free, *(Ahead(item, 0, 0) for item in starts if suspect.depth <= _REACHES[0])]:
            item = each.item
            if (item.dtype in FLOATS) != (value.dtype in FLOATS) or item.stored:
                continue
            if abs(each.layers - suspect.layers) > _LAYERS_APART and item not in leads:
                continue
            next_in_line = item.kind == step.op.type and each.depth <= suspect.depth and each.layers == suspect.layers
            distant = _PER_OP * (suspect.depth + each.depth) + _PER_LAYER * abs(each.layers - suspect.layers)
            options = self._layouts(value, item)
            if is_same_layer(step, item):
                options = [option for option in options if option[2].plain]
            elif len(item.shape or ()) == len(value.shape):  # Then the same size in another shape is chance.
                options = [option for option in options if option[2].plain or option[2].order]
            nearby = (
                each.depth <= _REACHES[0]
                and each.layers == suspect.layers
                and len(item.shape or ()) == len(value.shape)
            )
            if item.shape != value.shape and (next_in_line or nearby or item in leads):
                # A wrong stride or axis gives another shape, and the item must then be tried in its own.
                options.append((1.0, 1.0, AS_IS))
            for residue, error, layout in options:
                promising = item in leads or (min(error, residue) < CLOSE and item not in starts)
                doubt = distant + (min(error, 1) + residue) / 2 - (_PER_LAYER if next_in_line else 0)
                yield Guess(step, ref, item, layout, (), error, doubt, promising, each.layers > suspect.layers)

    def _for_gap(self, ref: Ref, readers: tuple[Step, ...], ahead: Sequence[Ahead]) -> Iterator[Guess]:
        pair, value = self._guided.pairs[ref.key], self._guided.pairs[ref.key].theirs()
        if not isinstance(value, Tensor) or not self._reference.is_graph or value.dtype.kind in "Oc":
            return
        leads = [gap.item for gap in self._guided.extras if gap.ref is ref]
        leads += [item for reader in readers for item in self._expected_by(reader)]
        candidates = {item: Ahead(item, 1, 0) for item in leads if item.order > pair.item.order}
        candidates.update((each.item, each) for each in ahead)
        candidates[pair.item] = Ahead(pair.item, 0, 0)
        for item, each in candidates.items():
            if item.dtype != pair.item.dtype or item.stored:
                continue
            options = self._layouts(value, item)[:1] if each.depth and not pair.layout.plain else []
            if item.size == value.size or item in leads or each.depth <= 1:
                options.append((0.5, 0.5, AS_IS))
            for residue, _, layout in options:
                if distance(value, layout.apply(item.load())):
                    doubt = _PER_OP * (1 + each.depth) + _PER_LAYER * each.layers + residue
                    yield Guess(pair.step, ref, item, layout, readers, 1.0, doubt, item in leads, each.layers > 0)

    def _layouts(self, value: Tensor, item: Item) -> list[tuple[float, float, Layout]]:
        """The likeliest layouts, each after the error that no scale and shift explain, and the whole error."""
        scored = [(*unlikeness(value, item, layout)[::-1], layout) for layout in layouts(item.shape, value.shape)]
        scored.sort(key=lambda entry: entry[0] - (CLOSE if entry[2].plain else 0))
        clear = bool(scored) and (scored[0][2].plain or scored[0][0] < 1 - CLOSE)
        return scored[: 1 if clear else _LAYOUTS]

    def _leads(self, step: Step, ref: Ref) -> Iterator[Item]:
        """The items that a name or a shared weight points to."""
        if hint := self._reference.hints.get(ref.key):
            yield hint.item
        yield from self._with_same_weight(step)
        for reader in self._run.readers.get(ref.key, ()):
            yield from self._expected_by(reader)

    def _expected_by(self, reader: Step) -> list[Item]:
        """What the reference gives to the op that has this step's weight."""
        return [source for item in self._with_same_weight(reader) for source in item.sources if not source.stored]

    def _with_same_weight(self, step: Step) -> list[Item]:
        weights = [self._guided.value(ref) for ref in step.inputs if self._guided.is_constant(ref)]
        return [readers[0] for readers in map(self._weights.readers_of, weights) if len(readers) == 1]

    def _entries(self, suspects: Sequence[Open]) -> dict[Ref, tuple[Step, ...]]:
        """The paired values that the suspects read, each with those readers."""
        entries: dict[Ref, tuple[Step, ...]] = {}
        for step in dict.fromkeys(suspect.step for suspect in suspects):
            for ref in dict.fromkeys(step.inputs):
                paired = ref.key in self._guided.pairs and not self._guided.is_constant(ref)
                if paired and is_data(ref.dtype, ref.shape) and (step.position, ref.key) not in self._guided.gaps:
                    entries[ref] = (*entries.get(ref, ()), step)
        return entries

    def _passed_on(self, expected: Mapping[int, Hint]) -> dict[int, Item]:
        """A value that is only rearranged to make another may have that one's counterpart."""
        found = {}
        for key, hint in expected.items():
            step = self._run.steps[key >> INDEX_BITS]
            while self._passes_on(step) and step.inputs[0].key >= 0 and step.inputs[0].key not in self._guided.pairs:
                found[step.inputs[0].key] = hint.item
                step = self._run.writer(step.inputs[0])
        return found

    def _passes_on(self, step: Step) -> bool:
        return step in self._guided.transparent or meaning(step).rearranges

    def _try(self, guess: Guess, expected: Mapping[int, Hint], reach: int) -> tuple[Guess | None, bool]:
        """The guess if it is confirmed, with only the readers that matter, and whether a longer reach might tell."""
        theirs = in_place_of(self._run.value(guess.ref), guess.layout.apply(guess.item.load()), strict=False)
        trial = Trial(self._guided)
        for reader in guess.readers:
            trial.change_operand(reader, guess.ref, theirs)
        if not guess.readers:
            trial.change(guess.ref, theirs)
        depths: dict[int, int] = {}
        distinct: set[int] = set()
        cut_short = False
        for step in trial:
            if step not in self.visited or all(ref.key in self._guided.pairs for ref in step.outputs):
                continue
            depth = max(depths.get(ref.key, 0) for ref in step.inputs) + (0 if self._passes_on(step) else 1)
            if depth > reach:
                cut_short = True
                continue
            if (values := trial.outputs(step)) is None:
                return None, False
            is_distinct = any(ref.key in distinct or self._is_distinctive(ref, guess, trial) for ref in step.inputs)
            for ref, value in zip(step.outputs, values, strict=False):
                unchanged = not self._passes_on(step) and distance(value, theirs) <= allowance(step, guess.item.dtype)
                if unchanged and self._repeats_the_reference(step, ref, guess):
                    return None, False
                may_confirm = not (unchanged or self._passes_on(step)) and (is_distinct or not guess.skips)
                if self._confirms(step, ref, value, guess, expected.get(ref.key), may_confirm):
                    used = self._run.behind([step], lambda ref: ref.key in trial.values)
                    return replace(guess, readers=tuple(each for each in guess.readers if each in used)), False
                trial.change(ref, value)
                depths[ref.key] = depth
                if is_distinct:
                    distinct.add(ref.key)
        return None, cut_short

    def _confirms(self, step: Step, ref: Ref, value: Value, guess: Guess, hint: Hint | None, searches: bool) -> bool:
        if hint and distance(value, hint.layout.apply(hint.item.load())) <= allowance(step, hint.item.dtype):
            return True
        floor = max(guess.item.order + 1, self._matcher.anchor(step.inputs).floor)
        match = self._matcher.equal(step, value, floor) if searches else None
        return match is not None and match.item is not guess.item and match.item not in self._matcher.claimed

    def _is_distinctive(self, ref: Ref, guess: Guess, trial: Trial) -> bool:
        """Whether an operand ties its op to one place in the model. Any ReLU would confirm any other's input."""
        return ref is not guess.ref and ref.key not in trial.values and is_weight(ref.shape)

    def _repeats_the_reference(self, step: Step, ref: Ref, guess: Guess) -> bool:
        """For a step that leaves the item as it is: whether that is because the item has been through it already.

        So it is with a ReLU after the result of a convolution that has the ReLU fused into it.
        """
        if meaning(step).elementwise and any(reader.kind == step.op.type for reader in guess.item.readers):
            return False
        does_nothing = not distance(self._guided.value(ref), self._guided.value(guess.ref))
        return not (does_nothing and meaning(step).elementwise)
