"""Finding the counterpart of each value: by name, else by value, else by structure.

The session's steps are repeated in order, each on the reference's inputs, so a value that is computed rightly equals
its counterpart whatever went wrong before it. A value that equals nothing stays open. It is settled when something
computed from it finds an equal: then it was an intermediate that the reference does not have. If nothing does, one
of the open values is wrong. Its counterpart is the item which, put in its place, makes later values equal again.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opstep.analysis.compare.distance import array_distance, coarsest, distance, rounding
from opstep.analysis.compare.guided import GuidedRun, in_place_of
from opstep.analysis.compare.reference import Hint, Item, Reference, is_like, reshaped, written
from opstep.recording.record import is_port
from opstep.runtime.execution.state import Step
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value

_PATIENCE = 40
"""How many ops in a row may find no equal before one of them is taken to be wrong."""
_WINDOW = 256
"""How many items of the right size are searched, from those that the op's inputs were paired with."""
_TRIALS = 64
_LOOKAHEAD, _GLANCE = 96, 6
"""How many later steps may confirm a guess, and how many a name."""
_CLOSE = 0.25
"""The error up to which two tensors are taken for counterparts on no other evidence."""
_SAMPLE = np.random.default_rng(0).random(256)


class Pairer:
    def __init__(self, run: GuidedRun, reference: Reference) -> None:
        self._run, self._trace, self._reference = run, run.trace, reference
        self._claimed = {hint.item for hint in reference.hints.values() if hint.certain}
        self._by_size: dict[int, list[Item]] = {}
        for item in reference.items:
            if item.shape is not None and item not in self._claimed:
                self._by_size.setdefault(math.prod(item.shape), []).append(item)
        self._samples: dict[Item, HostArray] = {}
        self._open: dict[int, int] = {}
        """By key, how many ops in a row have found no equal."""
        self._anchors: dict[int, Item] = {}
        """By key, the latest item that a value was computed from."""
        self._agenda = list(dict.fromkeys(step.position for step, _ in written(run.trace)))
        self._visited: set[Step] = set()
        self._failures = 0

    def pair_all(self, report: Callable[[int], None]) -> None:
        while self._agenda:
            position = heapq.heappop(self._agenda)
            report(position)
            self._visit(self._trace.steps[position])
            if not self._agenda:
                self._finish()

    def _visit(self, step: Step) -> None:
        self._visited.add(step)
        values = self._run.advance(step)
        anchors = [self._anchors[ref.key] for ref in step.inputs if ref.key in self._anchors]
        anchor = max(anchors, key=lambda item: item.order, default=None)
        depth = 1 + max((self._open.get(ref.key, 0) for ref in step.inputs), default=0)
        for index, ref in enumerate(step.outputs):
            if not ref.name or ref.key in self._run.pairs or ref.key in self._reference.astray:
                continue
            value = self._trace.value(ref) if values is None else values[index]
            if anchor:
                self._anchors[ref.key] = anchor
            hint = self._counterpart(step, ref, value)
            if hint is None:
                if _is_substantial(ref) and (anchor or any(r.key >= 0 for r in step.inputs) or is_port(step.op)):
                    self._open[ref.key] = depth
            elif depth > 1 and not self._equal(step, value, hint.item) and self._look_behind(step, hint.item):
                return
            else:
                self._pair(step, ref, hint, values)
        if depth > _PATIENCE and self._reference.ordered:
            self._give_up_on([step])

    def _counterpart(self, step: Step, ref: Ref, value: Value) -> Hint | None:
        hint = self._reference.hints.get(ref.key)
        if hint and (hint.certain or self._equal(step, value, hint.item)):
            return hint
        if item := self._equal_item(step, ref, value):
            return Hint(item, "value")
        if hint is None or hint.how != "name" or hint.item in self._claimed:
            return None
        if hint.item.step and len(hint.item.step.inputs) > len(step.inputs):
            return None  # A converter that fuses a later op, such as the adding of a bias, may keep this one's name.
        # Exporters number their names, so in two models one name may mean two things.
        close = distance(value, reshaped(hint.item.load(), ref.shape)) < _CLOSE
        return self._vetted(step, ref, hint) if close or self._follows(step, hint.item) else None

    def _vetted(self, step: Step, ref: Ref, hint: Hint) -> Hint | None:
        """Either side may have fused the next op into this one and kept the name, so the steps after it decide."""
        if self._mends(ref, hint.item, self._next(step)) is not None:
            return hint
        for item in self._readers_of([hint.item]):
            if is_like(ref, item) and self._mends(ref, item, self._next(step)) is not None:
                return Hint(item, "structure")
        for reader in self._trace.readers.get(ref.key, ()):
            for output in reader.outputs[:1]:
                if is_like(output, hint.item) and self._mends(output, hint.item, self._next(reader)) is not None:
                    return None
        return hint

    def _next(self, step: Step) -> list[Step]:
        """The first few steps that depend on this one."""
        found = [step]
        for earlier in found:
            readers = (reader for ref in earlier.outputs for reader in self._trace.readers.get(ref.key, ()))
            found += [reader for reader in readers if reader not in found][: _GLANCE + 1 - len(found)]
        return sorted(found[1:], key=lambda later: later.position)

    def _pair(self, step: Step, ref: Ref, hint: Hint, values: Sequence[Value] | None) -> None:
        self._run.pair(step, ref, hint.item, hint.how, values)
        self._claimed.add(hint.item)
        if _is_substantial(ref):
            self._anchors[ref.key] = hint.item
            self._failures = 0
            for _, settled in [*self._open_behind([step]), (step, ref)]:
                self._open.pop(settled.key, None)

    def _look_behind(self, step: Step, item: Item) -> bool:
        """Before a step takes the blame for differing from `item`, look for a wrong value among those it came from."""
        suspects = self._open_behind([step])
        return self._recover(suspects) or self._settle_for_close(suspects, before=item.order)

    def _give_up_on(self, steps: list[Step]) -> bool:
        """Look for the wrong value among those that are open behind these steps. Says whether it was found."""
        suspects = self._open_behind(steps, inclusive=True)
        if self._failures < 3 and (self._recover(suspects) or self._settle_for_close(suspects)):
            return True
        self._failures += 1
        shift = max((self._open[ref.key] for _, ref in suspects), default=0) // 2
        for _, ref in suspects:
            self._open[ref.key] -= shift
            if self._open[ref.key] <= 0:
                del self._open[ref.key]
        return False

    def _finish(self) -> None:
        """At the end of the run, an output that is still alone takes the nearest item of its shape."""
        ends = [self._trace.writer(ref) for ref in self._trace.outputs.values() if ref.key in self._open]
        if self._trace.failure:
            ends = [step for step, ref in written(self._trace) if ref.key in self._open]
        self._failures = 0
        if self._give_up_on(ends) and self._agenda:
            return
        for ref in self._trace.outputs.values():
            if ref.key not in self._run.pairs and self._reference.trace is None:
                step = self._trace.writer(ref)
                for item in [i for i in self._nearest(ref, self._trace.value(ref)) if is_like(ref, i)][:1]:
                    self._pair(step, ref, Hint(item, "position"), self._run.advance(step))

    def _open_behind(self, steps: list[Step], *, inclusive: bool = False) -> list[tuple[Step, Ref]]:
        behind = self._trace.behind(steps, lambda ref: ref.key in self._open)
        kept = behind if inclusive else [step for step in behind if step not in steps]
        return [(step, ref) for step in kept for ref in step.outputs if ref.key in self._open]

    def _recover(self, suspects: list[tuple[Step, Ref]]) -> bool:
        """Guesses that are close in value are tried first. What they find limits the search for an earlier cause."""
        found = self._first_mend(suspects, math.inf, close=True)
        limit = found[0].position if found else math.inf
        found = self._first_mend([s for s in suspects if s[0].position < limit], limit, close=False) or found
        if found:
            self._adopt(*found)
        return found is not None

    def _first_mend(self, suspects: list[tuple[Step, Ref]], limit: float, close: bool) -> tuple[Step, Ref, Item] | None:
        trials = 0
        for step, ref in suspects:
            guesses = self._guesses(step, ref)
            if close and not any(
                gap < _CLOSE and item in guesses for gap, item in self._ranked(ref, self._run.value(ref))
            ):
                continue
            # Several guesses may work, as before a Softmax. The right one makes the very next counterpart equal.
            best, later = None, self._unpaired_after(step)[:_LOOKAHEAD]
            for item in guesses:
                if (position := self._mends(ref, item, [s for s in later if s.position <= limit])) is not None:
                    limit, best = position - 1, item
            trials += len(guesses)
            if best or trials >= _TRIALS:
                return (step, ref, best) if best else None
        return None

    def _settle_for_close(self, suspects: list[tuple[Step, Ref]], before: float = math.inf) -> bool:
        """Where every op adds a little error, as between quantizers, no later value can confirm a guess."""
        guesses = [
            (distance(self._run.value(ref), reshaped(item.load(), ref.shape)), step, ref, item)
            for step, ref in suspects
            for item in self._guesses(step, ref)
            if item.order < before
        ]
        close = [guess for guess in guesses if guess[0] < _CLOSE]
        if close:
            first = min(close, key=lambda guess: guess[1].position)
            self._adopt(*min((guess for guess in close if guess[3] is first[3]), key=lambda guess: guess[0])[1:])
        return bool(close)

    def _adopt(self, step: Step, ref: Ref, item: Item) -> None:
        self._pair(step, ref, Hint(item, "structure"), self._run.advance(step))
        self._run.forget_after(ref)
        for later in self._unpaired_after(step):
            self._visited.remove(later)
            for output in later.outputs:
                self._open.pop(output.key, None)
            heapq.heappush(self._agenda, later.position)

    def _unpaired_after(self, step: Step) -> list[Step]:
        def is_unpaired(later: Step) -> bool:
            return later in self._visited and any(ref.name and ref.key not in self._run.pairs for ref in later.outputs)

        return self._trace.ahead([step], is_unpaired)[1:]

    def _guesses(self, step: Step, ref: Ref) -> list[Item]:
        hint = self._reference.hints.get(ref.key)
        named = [hint.item] if hint and hint.item not in self._claimed else []
        following = [item for item in self._successors(step) if item.step and item.step.op.type == step.op.type]
        nearest = self._nearest(ref, self._run.value(ref))
        alike = nearest[:1] + self._candidates(ref)[:2] if self._reference.ordered else nearest[:4]
        return list(dict.fromkeys([*named, *alike, *following]))

    def _mends(self, ref: Ref, item: Item, steps: Sequence[Step]) -> int | None:
        """With the item in the place of `ref`, the position of the first of `steps` that equals a later item."""
        values = {ref.key: in_place_of(self._trace.value(ref), reshaped(item.load(), ref.shape), strict=False)}
        for later in steps:
            outputs = self._run.rerun(later, lambda r: values[r.key] if r.key in values else self._run.value(r))
            if outputs is None:
                return None
            for output, value in zip(later.outputs, outputs, strict=False):
                values[output.key] = value
                hint = self._reference.hints.get(output.key)
                hinted = hint and _is_telling(output, value) and self._equal(later, value, hint.item)
                match = hint.item if hint and hinted else self._equal_item(later, output, value)
                if match and match is not item and (match.order > item.order or not self._reference.ordered):
                    return later.position
        return None

    def _equal_item(self, step: Step, ref: Ref, value: Value) -> Item | None:
        if not self._candidates(ref) or not _is_telling(ref, value):
            return None
        ranked = list(self._ranked(ref, value))
        if not ranked:
            return None
        # Of several that are as good, the first leaves the others to the ops that pass the value on.
        good = 2 * min(gap for gap, _ in ranked)
        near = (item for gap, item in ranked if gap <= min(good, 8 * self._allowance(step, item)))
        return next((item for item in near if self._equal(step, value, item)), None)

    def _equal(self, step: Step, value: Value, item: Item) -> bool:
        return distance(value, reshaped(item.load(), getattr(value, "shape", None))) <= self._allowance(step, item)

    def _allowance(self, step: Step, item: Item) -> float:
        return rounding(coarsest([item.dtype, *(ref.dtype for ref in step.outputs)]))

    def _nearest(self, ref: Ref, value: Value) -> list[Item]:
        return [item for _, item in sorted(self._ranked(ref, value), key=lambda entry: entry[0])]

    def _ranked(self, ref: Ref, value: Value) -> Iterator[tuple[float, Item]]:
        """The candidates, each with an estimate of its distance."""
        if isinstance(value, Tensor) and value.size:
            sample = _sample(value)
            for item in self._candidates(ref):
                if item not in self._samples and isinstance(theirs := item.load(), Tensor):
                    self._samples[item] = _sample(theirs)
                yield array_distance(sample, self._samples[item]), item

    def _candidates(self, ref: Ref) -> list[Item]:
        """The free items of the same size and kind that the reference may have computed from the same inputs."""
        items = self._by_size.get(math.prod(ref.shape), []) if ref.shape is not None else []
        if self._reference.ordered:
            after = self._anchors[ref.key].order if ref.key in self._anchors else -1
            start = bisect_left(items, after + 1, key=lambda item: item.order)
            items = items[start : start + _WINDOW]
        return [i for i in items if i not in self._claimed and (i.dtype in FLOATS) == (ref.dtype in FLOATS)]

    def _successors(self, step: Step) -> list[Item]:
        """The free items that the reference computes straight from the counterpart of one of the step's inputs."""
        pairs = self._run.pairs
        return self._readers_of([pairs[ref.key].item for ref in step.inputs if ref.key in pairs])

    def _readers_of(self, inputs: Sequence[Item]) -> list[Item]:
        other, sources = self._reference.trace, [item.ref for item in inputs]
        readers = {reader for ref in sources if other and ref for reader in other.readers.get(ref.key, ())}
        items = self._reference.items
        starts = sorted(bisect_left(items, reader.position, key=lambda item: item.order) for reader in readers)
        found = [items[start] for start in starts if start < len(items)]
        return [item for item in found if item.step in readers and item not in self._claimed]

    def _follows(self, step: Step, item: Item) -> bool:
        return any(other.step is item.step for other in self._successors(step))


def _is_substantial(ref: Ref) -> bool:
    """Shapes, indices and flags are too often equal by chance, and say nothing of the values behind them."""
    return ref.shape is not None and math.prod(ref.shape) > (0 if ref.dtype in FLOATS else 16)


def _is_telling(ref: Ref, value: Value) -> bool:
    """Whether being equal to another tensor says that the two are counterparts."""
    if not (_is_substantial(ref) and isinstance(value, Tensor) and value.size):
        return False
    array = value.numpy()
    if array.size == 1:
        return bool(np.isfinite(array).all() and (array != np.round(array)).all())
    return bool(((array != array.flat[0]) & (array == array)).any())


def _sample(tensor: Tensor) -> HostArray:
    array = tensor.numpy()
    picked = array.flat[:] if array.size <= len(_SAMPLE) else array.flat[(_SAMPLE * array.size).astype(int)]
    return picked.astype(np.float32) if tensor.dtype in FLOATS and tensor.dtype.itemsize < 4 else picked
