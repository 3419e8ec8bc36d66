"""Finding the counterpart of each value of the session.

The session's steps are repeated in order, each on the reference's inputs, so a value that is computed rightly equals
its counterpart whatever went wrong before it. A value that equals nothing stays open. It is settled when something
computed from it finds an equal: then it was an intermediate that the reference does not have. If nothing does, one of
the open values is wrong, and `mending` looks for its counterpart.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.layouts import AS_IS, Layout, layouts, squeezed
from opstep.analysis.compare.matching import Matcher, allowance, unlikeness
from opstep.analysis.compare.mending import Guess, Mender, Open, is_same_layer
from opstep.analysis.compare.quantized import Quantizers
from opstep.analysis.compare.quantized_reference import TheirQuantizers
from opstep.analysis.compare.reference import End, Hint, Item, Reference
from opstep.analysis.compare.steps import are_twins, data_of, is_data, is_matrix, meaning, quantizes, written
from opstep.analysis.compare.weights import Weights
from opstep.recording.record import is_port
from opstep.runtime.execution.state import Step
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

_PATIENCE = 40
"""How many ops in a row may find no equal before one of them is taken to be wrong. No fusion is that deep."""
_EARLY = (2, 6, 14)
"""Once one op differs, the likeliest guesses are tried at these depths already, which saves the wait."""
_MANY = 2
"""After so many counterparts that no later value confirmed, the next are not waited for as long."""
_THOROUGH = 3
"""After so many searches in a row that found nothing, only the likeliest guesses are tried."""
_RELATED = 0.5
"""Two tensors are laid out alike if a scale and a shift leave less than this of their difference."""


class Pairer:
    def __init__(self, guided: GuidedRun, reference: Reference) -> None:
        self._guided, self._run, self._reference = guided, guided.run, reference
        self.weights = Weights(reference)
        other = reference.run
        is_quantized = other is not None and quantizes(other)
        self.quantizers = Quantizers(guided, self.weights, pass_over=reference.is_graph and not is_quantized)
        self._theirs = None
        if other is not None and is_quantized and not quantizes(guided.run):
            self._theirs = TheirQuantizers(guided, reference, other)
        self._matcher = Matcher(reference)
        self._mender = Mender(guided, reference, self._matcher, self.weights)
        self._ends = {end.ref.key: end for end in reference.ends if end.ref}
        self._found: dict[int, Hint] = {}
        """By key, the counterparts that mending has found."""
        self._open: dict[int, Open] = {}
        self._agenda = list(dict.fromkeys(step.position for step, _ in written(guided.run)))
        self._searched: set[tuple[int, int]] = set()
        self._mended = self._unconfirmed = self._failures = 0

    def pair_all(self, report: Callable[[int], None]) -> None:
        while self._agenda:
            position = heapq.heappop(self._agenda)
            report(position)
            self._visit(self._run.steps[position])
            if not self._agenda:
                self._finish()
        self.quantizers.pair_the_rest()

    def _visit(self, step: Step) -> None:
        self._mender.visited.add(step)
        values = self._guided.advance(step)
        for index, ref in enumerate(step.outputs):
            if not ref.name or ref.key in self._reference.astray:
                continue
            value = self._run.value(ref) if values is None else values[index]
            if (pair := self._guided.pairs.get(ref.key)) and pair.kind == "op":
                self._guided.measure(pair, None if values is None else [value])
            elif twin := self._twin(step, ref, value):
                self._pair(step, ref, twin, values)
            elif not self._pair_quantizer(step, ref, value) and not self._pair_or_open(step, ref, value, values):
                return
        self._search_if_due(step)

    def _pair_or_open(self, step: Step, ref: Ref, value: Value, values: Sequence[Value] | None) -> bool:
        """False if an earlier value turned out to be wrong, so that this step is to be visited again."""
        known = self._known(step, ref, value)
        if known and self._is_equal(step, value, known):
            self._pair(step, ref, replace(known, how="value") if known.how == "structure" else known, values)
        elif (equal := self._equal(step, ref, value)) and not (known and self._holds_against(step, known, equal)):
            if equal.layout.order and is_same_layer(step, equal.item):
                # A layer that happens to work in any layout would carry a wrong one on, far from where it arose.
                self._leave_open(step, ref)
                if self._mend([step], {ref.key: replace(equal, layout=AS_IS)}, may_guess=False):
                    return False
            self._pair(step, ref, equal, values)
        else:
            self._leave_open(step, ref)
            if known:
                if values is not None and self._mend([step], {ref.key: known}):
                    return False
                self._pair(step, ref, known, values)
        return True

    def _twin(self, step: Step, ref: Ref, value: Value) -> Hint | None:
        """The same op of the same model, if its inputs are the same too. Exporters number their names."""
        hint = self._reference.hints.get(ref.key)
        if hint is None or not are_twins(step, other := hint.item.step) or other is None or is_port(step.op, "feed"):
            return None
        layout = AS_IS
        for ours, theirs in zip(step.inputs, other.inputs, strict=False) if step.opener is None else ():
            pair = self._guided.pairs.get(ours.key)
            if ours.key in self._open or (pair and theirs.key >= 0 and pair.item.ref is not theirs):
                return None
            if pair and pair.layout.order:
                layout = self._best_layout(step, value, hint.item)
        return replace(hint, layout=layout)

    def _pair_quantizer(self, step: Step, ref: Ref, value: Value) -> bool:
        if step in self._guided.transparent and step not in self.quantizers.trips:
            self._leave_open(step, ref)
            return True
        if self._theirs and (replaced := self._theirs.replaced(step, ref, value)):
            self._guided.add(replaced)
            self._settle(replaced)
            return True
        if not meaning(step).dequantizes:
            return False
        if step not in self._guided.transparent and self._equal(step, ref, value):
            return False  # The reference has the same quantizer.
        if (pair := self.quantizers.pair(step)) is None:
            return False
        if (known := self._known(step, ref, value)) and known.item is not pair.item:
            if distance(pair.theirs(), known.layout.apply(known.item.load())):
                return False
            pair.item, pair.layout = known.item, known.layout
        self._guided.add(pair)
        self._settle(pair)
        return True

    def _known(self, step: Step, ref: Ref, value: Value) -> Hint | None:
        """The counterpart that a value has whether or not it equals it: of a feed, an output or a recorded name."""
        if found := self._found.get(ref.key):
            return found
        hint = self._reference.hints.get(ref.key)
        if end := self._ends.get(ref.key):
            return Hint(end.item, end.how, True, self._best_layout(step, value, end.item, exact=True))
        if hint is None or not hint.certain or self._is_before_activation(ref, value, hint.item):
            return None
        same_model = is_port(step.op, "feed") and self._is_read_alike(ref, hint.item)
        return replace(hint, layout=AS_IS if same_model else self._best_layout(step, value, hint.item))

    def _equal(self, step: Step, ref: Ref, value: Value) -> Hint | None:
        floor = self._matcher.anchor(step.inputs).floor
        hint = self._reference.hints.get(ref.key)
        if hint and not hint.certain and hint.item.order >= floor:
            layout = self._matcher.layout_if_equal(step, value, hint.item)
            if layout and (layout.plain or not meaning(step).rearranges):
                return replace(hint, layout=layout)
        found = self._matcher.equal(step, value, floor)
        found = found or self._matcher.part_or_whole(step, value, self._guided.is_constant)
        is_constant = found is not None and found.item.order < 0 and ref.key in self._guided.stored
        return None if is_constant else found  # A weight in another form is still only an operand of its reader.

    def _holds_against(self, step: Step, known: Hint, equal: Hint) -> bool:
        """Whether a value keeps its known counterpart though it equals another item.

        If it does not, the reference goes on from that item where the session stops, and that is a gap.
        """
        does_nothing = equal.item in self._matcher.claimed
        same_op = known.item.kind == step.op.type and does_nothing
        return same_op or is_port(step.op) or not self._reference.is_graph or known.item is equal.item

    def _is_equal(self, step: Step, value: Value, hint: Hint) -> bool:
        return distance(value, hint.layout.apply(hint.item.load())) <= allowance(step, hint.item.dtype)

    def _best_layout(self, step: Step, value: Value, item: Item, *, exact: bool = False) -> Layout:
        """The layout in which two counterparts are most alike. With `exact`, moving data must give the right one."""
        if not isinstance(value, Tensor) or item.shape is None or (exact and meaning(step).rearranges):
            return AS_IS
        if layout := self._matcher.layout_if_equal(step, value, item):
            return layout
        options = layouts(item.shape, value.shape)
        if not options or options[0].plain or value.dtype.kind in "Oc":
            return options[0] if options else AS_IS
        if sorted(squeezed(item.shape)) == sorted(squeezed(value.shape)) and not exact:
            return min(options, key=lambda layout: unlikeness(value, item, layout)[1])
        residue, best = min(((unlikeness(value, item, each)[1], each) for each in options), key=lambda pair: pair[0])
        return best if residue < _RELATED else AS_IS

    def _is_read_alike(self, ref: Ref, item: Item) -> bool:
        """Whether both models give a feed to the same ops, so that they expect it in the same layout."""
        writer = self._run.writer(ref)
        following = self._run.ahead([writer], lambda step: step.position <= writer.position + _PATIENCE)[1:]

        def has_twin(step: Step) -> bool:
            hints = (self._reference.hints.get(output.key) for output in step.outputs)
            return is_port(step.op) or any(hint and are_twins(step, hint.item.step) for hint in hints)

        return item.step is not None and all(map(has_twin, following))

    def _is_before_activation(self, ref: Ref, value: Value, item: Item) -> bool:
        """A quantizer that takes the place of a ReLU leaves the ReLU's name on its own input."""
        readers = self._run.readers.get(ref.key, [])
        theirs = item.load()
        if not (readers and all(meaning(reader).quantizes for reader in readers)):
            return False
        if not (isinstance(value, Tensor) and isinstance(theirs, Tensor) and theirs.size):
            return False
        clamped = wrap(np.clip(value.numpy(), theirs.numpy().min(), theirs.numpy().max()))
        return distance(clamped, theirs) < distance(value, theirs) / 2

    def _pair(self, step: Step, ref: Ref, hint: Hint, values: Sequence[Value] | None) -> None:
        self._settle(self._guided.pair(step, ref, hint, values))

    def _settle(self, pair: Pair) -> None:
        is_computed = pair.item.order >= 0
        self._matcher.place(pair.step, pair.ref, pair.item if is_computed else None)
        if self._theirs:
            self._theirs.bridge(pair)
        self._open.pop(pair.ref.key, None)
        if is_data(pair.ref.dtype, pair.ref.shape):
            self._failures = 0
            if any(ref.key in self._open for ref in pair.step.inputs):
                self._close_behind(pair.step)

    def _close_behind(self, last: Step) -> None:
        """A value with other readers stays open, since a wrong value can give a right one, as a saturated gate does."""

        def is_done(reader: Step) -> bool:
            is_open = any(ref.key in self._open for ref in reader.outputs)
            return reader is last or bool(meaning(reader).measures) or (reader in self._mender.visited and not is_open)

        waiting = list(last.inputs)
        for ref in waiting:
            if ref.key in self._open and all(map(is_done, self._run.readers[ref.key])):
                step = self._open.pop(ref.key).step
                waiting += step.inputs

    def _leave_open(self, step: Step, ref: Ref) -> None:
        self._matcher.place(step, ref, None)
        # A quantizer that is passed over hands floats on, however few its integers are.
        carries_data = is_data(ref.dtype, ref.shape) or step in self._guided.transparent
        if carries_data and ref.key not in self._guided.stored:
            before = [self._open[source.key] for source in step.inputs if source.key in self._open]
            depth = max((each.depth for each in before), default=0)
            layers = max((each.layers for each in before), default=0)
            if not (step in self._guided.transparent or meaning(step).rearranges):
                depth += 1
            if any(self._guided.is_constant(source) and is_matrix(source.shape) for source in step.inputs):
                layers += 1
            self._open[ref.key] = Open(step, ref, depth, layers)

    def _search_if_due(self, step: Step) -> None:
        depth = max((self._open[ref.key].depth for ref in step.outputs if ref.key in self._open), default=0)
        early = self._mended > 0 and depth in _EARLY
        if not (early or (depth and depth % _PATIENCE == 0)):
            return
        # Parallel branches reach the same depth from the same values, and one search serves them all.
        search = self._suspects([step])[0].ref.key, depth
        if search not in self._searched:
            self._searched.add(search)
            quick = early or self._failures >= _THOROUGH
            guesses = not early or (self._unconfirmed >= _MANY and depth > _EARLY[0])
            if not self._mend([step], {}, quick=quick, may_guess=guesses) and not early:
                self._failures += 1

    def _finish(self) -> None:
        """At the end of the run, look behind the outputs that have no counterpart, or behind the op that fails."""
        failed = self._run.failed_op()
        last = [ref for ref in (failed[1] if failed else self._run.outputs.values()) if ref.key in self._open]
        if last and self._mend([self._run.writer(ref) for ref in last], {}):
            return
        for name, ref in self._run.outputs.items() if not self._reference.is_graph else ():
            if (pair := self._guided.pairs.get(ref.key)) is None and (item := self._spare_for(ref)):
                step = self._run.writer(ref)
                self._found[ref.key] = Hint(item, "position", True, layouts(item.shape, ref.shape)[0])
                self._reference.ends.append(End(name, item, ref, "position"))
                self._visit_again([step])
                return
            if pair and ref.key not in self._ends and all(end.ref is not ref for end in self._reference.ends):
                self._reference.ends.append(End(name, pair.item, ref, pair.how))

    def _spare_for(self, ref: Ref) -> Item | None:
        """For an output, the nearest recorded tensor of its shape that nothing else has claimed."""
        value = self._run.value(ref)
        if not isinstance(value, Tensor) or ref.key in self._found:
            return None
        free = [item for item in self._reference.items if item not in self._matcher.claimed and item.shape is not None]
        fitting = [item for item in free if squeezed(item.shape or ()) == squeezed(value.shape)]
        return min(fitting, key=lambda item: distance(value, Layout(value.shape).apply(item.load())), default=None)

    def _suspects(self, steps: list[Step]) -> list[Open]:
        """The open values at and behind these steps, as far back as two waits."""
        deepest = max(
            (self._open[r.key].depth for step in steps for r in step.outputs if r.key in self._open), default=0
        )

        def is_recent(ref: Ref) -> bool:
            return ref.key in self._open and self._open[ref.key].depth > deepest - 2 * _PATIENCE

        return [self._open[r.key] for step in self._run.behind(steps, is_recent) for r in step.outputs if is_recent(r)]

    def _mend(
        self, steps: list[Step], expected: Mapping[int, Hint], *, quick: bool = False, may_guess: bool = True
    ) -> bool:
        """Look for the wrong value at or behind these steps. Says whether one was found."""
        suspects = self._suspects(steps)
        guesses = self._mender.guesses(suspects, expected, quick=True)
        guess = self._mender.confirmed(guesses, expected)
        if guess is None and not quick:
            tried, guesses = set(guesses), self._mender.guesses(suspects, expected, quick=False)
            guess = self._mender.confirmed([each for each in guesses if each not in tried], expected)
        awaited = {hint.item for hint in expected.values()}
        if guess:
            self._adopt(guess, sure=True)
        elif may_guess and (guess := self._mender.nearest([each for each in guesses if each.item not in awaited])):
            self._unconfirmed += 1
            self._adopt(guess, sure=False)
        return guess is not None

    def _adopt(self, guess: Guess, *, sure: bool) -> None:
        self._mended += 1
        step, ref = guess.step, guess.ref
        hint = self._reference.hints.get(ref.key)
        how = "name" if hint and hint.item is guess.item else "structure"
        found = Hint(guess.item, how, True, guess.layout, sure)
        if not guess.readers:
            self._found[ref.key] = found
            self._visit_again([step])
        elif self._was_misled(self._guided.pairs[ref.key], guess.item):
            self._found[ref.key] = found
            self._pair(step, ref, found, self._guided.advance(step))
            self._visit_again([reader for reader in self._run.readers[ref.key] if reader in self._mender.visited])
        else:
            self._guided.bridge(ref, guess.item, guess.layout, guess.readers)
            self._visit_again(list(guess.readers))

    def _was_misled(self, pair: Pair, item: Item) -> bool:
        """Whether `item` is a step's own, and it was paired with another as it moved data or did nothing."""
        if pair.ref.key in self._found or pair.kind != "op" or item.kind != pair.step.op.type:
            return False
        if not pair.layout.plain and (meaning(pair.step).rearranges or is_port(pair.step.op)):
            return True
        source = self._guided.pairs.get(data_of(pair.step).key)
        return source is not None and source.item is pair.item

    def _visit_again(self, steps: list[Step]) -> None:
        """These steps, and those that were computed from them up to the next counterparts."""
        waiting, visited = list(steps), self._mender.visited
        for step in waiting:
            if step not in visited:
                continue
            visited.remove(step)
            heapq.heappush(self._agenda, step.position)
            for ref in step.outputs:
                self._open.pop(ref.key, None)
                if ref.key not in self._guided.pairs:
                    waiting += self._run.readers.get(ref.key, ())
