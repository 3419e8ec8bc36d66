"""Moving the executor's state forwards and backwards, within a budget of bytes.

The journal holds a window of step records around the present position. Inside it a move undoes or redoes records
and computes nothing. Outside it, the run is repeated from a checkpoint, following the script.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opstep.history.cache import ValueCache
from opstep.history.checkpoints import Checkpoints, copying_cost
from opstep.history.edits import Edit
from opstep.history.script import Script
from opstep.runtime.execution.executor import Recall, commit, compute
from opstep.runtime.execution.replay import Decision, replay
from opstep.runtime.execution.state import Choice, State, Step
from opstep.runtime.values.ref import INDEX_BITS, INDEX_MASK, Ref
from opstep.runtime.values.tensor import Value

MIN_JOURNAL = 256
"""So many steps are kept whatever the budget, so that going back does not repeat the run every time."""

_STEP_BYTES, _OUTPUT_BYTES = 400, 200
"""What Python needs to hold a record, and each of its outputs."""
_PLAIN_BYTES = _STEP_BYTES + _OUTPUT_BYTES

_WORTH_SPARING = 32 << 10
"""In bytes. Keeping a smaller result costs less than the bookkeeping of not keeping it."""

_LONGEST_SPARED = 32
"""After so many results have been spared, one is kept, so that looking at one never repeats a long chain of ops."""


class History:
    def __init__(self, state: State, budget: int) -> None:
        self.state = state
        self.budget = budget
        self.horizon = 0
        """The furthest position that is recorded."""
        self.script = Script()
        self.cache = ValueCache()
        self.checkpoints = Checkpoints([state.copy()], budget // 4)
        self.journal: list[Step] = []
        self.journal_start = 0
        self._journal_bytes = 0
        self._spared: set[int] = set()
        """The keys of results that were not kept, because one quick pass over kept values gives them again."""

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.checkpoints.nbytes + self._journal_bytes

    def recorded(self, position: int) -> Step | None:
        """The record of the step taken from `position`, if the journal has it."""
        index = position - self.journal_start
        return self.journal[index] if 0 <= index < len(self.journal) else None

    def is_at_hand(self, ref: Ref) -> bool:
        """Whether a value is kept, or can be had again as quickly as it can be looked at."""
        if ref.key < 0 or ref.key in self.cache or ref.key in self.state.live:
            return True
        return ref.key in self._spared and not self.cache.has_evicted and self.journal_start == 0

    def record(self, step: Step, values: Sequence[Value], out_of_turn: Choice | None, spare: bool = False) -> None:
        """Take a new step from the horizon. With `spare`, a large elementwise result is not kept.

        Its memory then serves the next op while it is still in the processor's cache, and no fresh pages are needed.
        """
        if out_of_turn is not None:
            self.script.choices[step.position] = out_of_turn
        setups = self.script.setups
        if not setups or setups[-1][1] is not step.setup:
            setups.append((step.position, step.setup))
        self.horizon += 1
        self._append(step, values, spare)

    def record_plain(self, step: Step, value: Value, spare: bool) -> None:
        """As `record`, for one of `plain_steps`, which the state has taken already. It has the last step's setup."""
        cache, checkpoints, (ref,) = self.cache, self.checkpoints, step.outputs
        self.journal.append(step)
        self.horizon += 1
        if not (spare and self._spare(step, ref)):
            cache.put(ref, value, step.is_repeatable)
        self._journal_bytes = size = self._journal_bytes + _PLAIN_BYTES + 8 * len(step.inputs)
        if max(4 * size, size + cache.nbytes + checkpoints.nbytes) > self.budget or self.horizon >= checkpoints.due:
            self._fit_budget()

    def redo(self, recall: Recall) -> Step:
        """Take the recorded step from here, and the edits that followed it."""
        state = self.state
        if step := self.recorded(state.position):
            state.apply(step)
        else:
            step, values = compute(state, self.script.choice(state), self.script.setup(state.position), recall)
            self._append(step, values)
        self.script.apply_edits(state)
        return step

    def approach(self, target: int) -> None:
        """Get as near to `target` as is possible without computing, and not past it."""
        start, end = self.journal_start, self.journal_start + len(self.journal)
        nearest = self.checkpoints.before(target)
        if target < start or nearest.position > end:
            self._restore(nearest)
            self.journal, self.journal_start, self._journal_bytes = [], nearest.position, 0
            return
        target = min(target, end)
        for checkpoint in self.checkpoints.around(target):
            walk = abs(target - checkpoint.position) + copying_cost(checkpoint)
            if start <= checkpoint.position <= end and walk < abs(target - self.state.position):
                self._restore(checkpoint)
        state, script = self.state, self.script
        for step in self.journal[state.position - start : target - start]:
            state.apply(step)
            if script.edits:
                script.apply_edits(state)
        for step in reversed(self.journal[target - start : state.position - start]):
            if script.edits:
                script.revert_edits(state)
            state.revert(step)

    def drop_future(self) -> None:
        """Make the present the horizon."""
        position = self.state.position
        if position == self.horizon:
            return
        self.horizon = position
        self.script = self.script.until(position)
        self.cache.drop_from(position << INDEX_BITS)
        self._spared = {key for key in self._spared if key >> INDEX_BITS < position}
        self.checkpoints.drop_after(position)
        self._forget(slice(position - self.journal_start, None))

    def take_future(self, script: Script, horizon: int) -> None:
        """Go on from the horizon as `script` does, which agrees with the run so far. Its steps are computed anew."""
        self.script, self.horizon = script.until(horizon), horizon

    def add_edit(self, edit: Edit) -> None:
        self.script.edits[edit.position] = (*self.script.edits.get(edit.position, ()), edit)
        edit.apply(self.state)

    def remove_edit(self) -> None:
        """Take back the last edit made at the horizon."""
        *earlier, edit = self.script.edits.pop(self.state.position)
        if earlier:
            self.script.edits[edit.position] = tuple(earlier)
        edit.revert(self.state)

    def edits(self) -> list[Edit]:
        return [edit for edits in self.script.edits.values() for edit in edits]

    def keep(self, step: Step, values: Sequence[Value]) -> None:
        self._cache_outputs(step, values)
        self._shrink_cache()

    def drop_values(self) -> None:
        """Free all that can be computed again."""
        self.cache.shrink_to(0)
        self.checkpoints.drop_after(0)

    def replay(
        self, start: int, stop: int, recall: Recall, poll: Callable[[], None]
    ) -> Iterator[tuple[Step, Callable[[Ref], Value]]]:
        """Repeat the steps from `start` to `stop` on a state of their own, each with a way to its values."""

        def decide(state: State) -> Decision:
            if state.position >= stop:
                return None
            poll()
            self.script.apply_edits(state)
            return self.script.choice(state), self.script.setup(state.position)

        state = self.checkpoints.before(start).copy()
        for step, values in replay(state, decide, recall):
            if step.position >= start:
                yield step, _reader(state, step, values, recall)

    def copy(self) -> History:
        twin = copy.copy(self)
        twin.state, twin.cache, twin.journal = self.state.copy(), self.cache.copy(), self.journal.copy()
        vars(twin)["_spared"] = self._spared.copy()
        twin.script = self.script.until(self.horizon)
        twin.checkpoints = replace(self.checkpoints, states=[*self.checkpoints.states], sizes=[*self.checkpoints.sizes])
        return twin

    def _append(self, step: Step, values: Sequence[Value], spare: bool = False) -> None:
        self.journal.append(step)
        commit(self.state, step, values)
        if not (spare and len(step.outputs) == 1 and self._spare(step, step.outputs[0])):
            self._cache_outputs(step, values)
        self._journal_bytes += _size(step)
        self._fit_budget()

    def _cache_outputs(self, step: Step, values: Sequence[Value]) -> None:
        cache, repeatable = self.cache, step.is_repeatable
        for ref in step.outputs:
            cache.put(ref, values[ref.key & INDEX_MASK], repeatable)

    def _fit_budget(self) -> None:
        if 4 * self._journal_bytes > self.budget and len(self.journal) >= 2 * MIN_JOURNAL:
            half = len(self.journal) // 2
            self._forget(slice(half))
            self.journal_start += half
        if self.state.position >= self.checkpoints.due:
            self.checkpoints.offer(self.state)
        self._shrink_cache()

    def _shrink_cache(self) -> None:
        self.cache.shrink_to(self.budget - self._journal_bytes - self.checkpoints.nbytes)

    def _spare(self, step: Step, ref: Ref) -> bool:
        if step.kernel is None or not step.kernel.semantics.elementwise or step.opener is not None:
            return False
        if ref.nbytes < _WORTH_SPARING or self.cache.has_evicted or not step.is_repeatable:
            return False
        self._spared.add(ref.key)
        return len(self._spared) % _LONGEST_SPARED != 0

    def _forget(self, which: slice) -> None:
        self._journal_bytes -= sum(map(_size, self.journal[which]))
        del self.journal[which]

    def _restore(self, checkpoint: State) -> None:
        self.state = checkpoint.copy()
        self.script.apply_edits(self.state)


def _reader(state: State, step: Step, values: Sequence[Value], recall: Recall) -> Callable[[Ref], Value]:
    def read(ref: Ref) -> Value:
        if ref.position == step.position:
            return values[ref.key - step.outputs[0].key]
        return state.live[ref.key] if ref.key in state.live else recall([ref])[0]

    return read


def _size(step: Step) -> int:
    """An estimate of what Python needs to hold a record."""
    size = _STEP_BYTES + _OUTPUT_BYTES * len(step.outputs) + 8 * len(step.inputs)
    if step.left is not None:
        size += 700 + 40 * len(step.left.refs) + 8 * len(step.left.waiting)
    if step.effect is not None:
        size += 1000 + sum(40 + 8 * len(held) for held in step.effect.after.buffers.values())
    return size
