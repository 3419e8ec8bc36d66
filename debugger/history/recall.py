"""Getting at any value of the recorded run, whether it is kept or has to be computed again."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from opstep.history.cache import fingerprint
from opstep.history.journal import History
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.state import Step
from opstep.runtime.values.ref import INDEX_BITS, Ref
from opstep.runtime.values.tensor import Value

Read = Callable[[Ref], Value]


class Recaller:
    """`poll` is called between ops and may raise to give up. `differs` hears of a value that came out differently."""

    def __init__(self, history: History, poll: Callable[[], None], differs: Callable[[Ref], None]) -> None:
        self._history, self.poll, self.differs = history, poll, differs

    def is_kept(self, ref: Ref) -> bool:
        return self._history.is_at_hand(ref)

    def value(self, ref: Ref) -> Value:
        live = self._history.state.live
        return live[ref.key] if ref.key in live else self.values([ref])[0]

    def values(self, refs: Sequence[Ref]) -> list[Value]:
        found, steps, distant = self._walk_back(refs)
        found.update(self._from_checkpoints(distant))
        reads = Counter(ref.key for step in steps for ref in step.inputs) + Counter(ref.key for ref in refs)
        for step in steps:
            self.poll()
            values = repeat(step, [ref.pinned if ref.key < 0 else found[ref.key] for ref in step.inputs])
            for ref, value in zip(step.outputs, values, strict=False):
                self._verify(ref, value)
                if reads[ref.key]:
                    found.setdefault(ref.key, value)
            for ref in step.inputs:
                reads[ref.key] -= 1
                if not reads[ref.key]:
                    found.pop(ref.key, None)
            self._history.keep(step, values)
        return [ref.pinned if ref.key < 0 else found[ref.key] for ref in refs]

    def steps(self, start: int, stop: int) -> Iterator[tuple[Step, Read]]:
        """The recorded steps from `start` to `stop`, each with a way to read its inputs and outputs."""
        history = self._history
        first = min(max(history.journal_start, start), stop)
        last = max(min(history.journal_start + len(history.journal), stop), first)
        if start < first:
            yield from history.replay(start, first, self.values, self.poll)
        for position in range(first, last):
            self.poll()
            yield history.journal[position - history.journal_start], self.value
        if last < stop:
            yield from history.replay(last, stop, self.values, self.poll)

    def last_step(self, before: int, test: Callable[[Step, Read], bool]) -> Step | None:
        """The last step before a position that passes `test`."""
        while step := self._history.recorded(before - 1):
            self.poll()
            if test(step, self.value):
                return step
            before -= 1
        while before:
            start = self._history.checkpoints.before(before - 1).position
            last = None
            for step, read in self.steps(start, before):
                last = step if test(step, read) else last
            if last:
                return last
            before = start
        return None

    def _walk_back(self, refs: Sequence[Ref]) -> tuple[dict[int, Value], list[Step], list[Ref]]:
        """Walk back to the nearest kept values. Returns those, the steps between, and what the journal has lost."""
        live, cache = self._history.state.live, self._history.cache
        found: dict[int, Value] = {}
        steps: dict[int, Step] = {}
        distant: dict[int, Ref] = {}
        pending = list(refs)
        while pending:
            ref = pending.pop()
            key, position = ref.key, ref.key >> INDEX_BITS
            if key < 0:
                continue
            if key in cache or key in live:
                found[key] = cache[key] if key in cache else live[key]
            elif (step := self._history.recorded(position)) is None:
                distant[key] = ref
            elif position not in steps:
                steps[position] = step
                pending += step.inputs
        return found, [steps[position] for position in sorted(steps)], [distant[key] for key in sorted(distant)]

    def _from_checkpoints(self, refs: list[Ref]) -> Iterator[tuple[int, Value]]:
        history = self._history
        for _, group in groupby(refs, lambda ref: history.checkpoints.before(ref.key >> INDEX_BITS).position):
            wanted = {ref.key: ref for ref in group}
            start, stop = min(wanted) >> INDEX_BITS, (max(wanted) >> INDEX_BITS) + 1
            for step, read in history.replay(start, stop, self.values, self.poll):
                values = [read(ref) for ref in step.outputs]
                history.keep(step, values)
                for ref, value in zip(step.outputs, values, strict=True):
                    if ref.key in wanted:
                        self._verify(wanted[ref.key], value)
                        yield ref.key, value

    def _verify(self, ref: Ref, value: Value) -> None:
        expected = ref.known("fingerprint")
        if expected is not None and fingerprint(value) != expected:
            self.differs(ref)
