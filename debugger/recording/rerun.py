"""A recorded run, repeated with some of its values changed. Only the steps that a change reaches are computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from opstep.history.journal import History
from opstep.history.recall import Recaller
from opstep.recording.record import is_port
from opstep.runtime.errors import OpError
from opstep.runtime.execution.precision import Precision
from opstep.runtime.execution.replay import Decision, read_live, replay
from opstep.runtime.execution.state import Setup, State, Step
from opstep.runtime.ir.program import OWN_DOMAIN
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of

Site: TypeAlias = tuple[str, tuple[int, ...], int]
"""Names a step in any run of a program: the op, the iterations around it, and the iteration that it enters."""

Change: TypeAlias = Callable[[Value], Value]
"""Takes the value that a step wrote, and gives what its readers get instead."""

_LONGEST_FACTOR, _LONGEST_MARGIN = 4, 10_000
"""A change may keep a loop from ending. A rerun is given up at so many times the recorded steps, plus so many."""

_GLANCE = 64
"""Values that differ nearly always do so in their first elements, which spares a pass over the rest."""


def site(step: Step) -> Site:
    if step.entered is None:
        return step.op.name, step.occurrence[1:], -1
    return step.op.name, step.occurrence[1:], 0 if step.left is None else step.left.iteration + 1


class Rerun:
    """Iterate over it to carry it out: that gives each step that had to be computed, with the values that it wrote.

    While the rerun takes the same steps as the record, a step that reads no changed value is taken from the record,
    and a result that comes out as recorded is no change. Once a branch or a loop goes another way, every step is
    computed. With a `precision`, that is so from the start. Raises OpError if an op fails or a loop does not end.
    """

    def __init__(
        self,
        history: History,
        recaller: Recaller,
        step_at: Callable[[int], Step],
        last_setup: Setup,
        changes: Mapping[Ref, Change],
        precision: Precision | None,
    ) -> None:
        self._script, self._length = history.script, history.horizon
        self._recaller, self._step_at, self._last_setup, self._precision = recaller, step_at, last_setup, precision
        self._changes = {self.place_of(ref): change for ref, change in changes.items()}
        self._changed_steps = {ref.position or 0 for ref in changes}
        self._on_record = precision is None
        self._differing: set[int] = set()
        """The keys of the values that are not as recorded."""
        self._last: Step | None = None
        start = min(self._changed_steps, default=self._length) if self._on_record else 0
        self._state = history.checkpoints.before(start).copy()

    def place_of(self, ref: Ref) -> tuple[Site, str]:
        """What names a recorded value in the rerun too, whose positions may differ."""
        assert ref.position is not None, "No step wrote this value."
        return site(self._step_at(ref.position)), ref.name

    def __iter__(self) -> Iterator[tuple[Step, list[Value]]]:
        for step, values in replay(self._state, self._decide, self._recaller.values):
            here = site(step)
            for slot, ref in enumerate(step.outputs):
                if change := self._changes.get((here, ref.name)):
                    values[slot] = change(values[slot])
            if self._on_record:
                self._hold_against_record(step, values)
            self._last = step
            yield step, values

    def outputs(self) -> list[Value]:
        """What was fetched, in order, once the rerun has ended."""
        main = self._state.tasks[0][0]
        return read_live(self._state, [main.refs[name] for name in main.block.outputs], self._recaller.values)

    def _decide(self, state: State) -> Decision:
        self._recaller.poll()
        position = state.position
        if position > _LONGEST_FACTOR * self._length + _LONGEST_MARGIN:
            raise OpError("A loop no longer ends.")
        if position in self._script.edits:
            self._apply_edits(state)
        if position >= self._length:
            self._on_record, setup = False, self._last_setup
        elif self._on_record and not self._is_reached(recorded := self._step_at(position)):
            return recorded
        elif self._is_final_check(position):
            return self._step_at(position)
        else:
            setup = self._script.setup(position)
        if self._precision is not None:
            setup = setup._replace(precision=self._precision)
        return self._script.choice(state), setup

    def _apply_edits(self, state: State) -> None:
        """The user's edits hold only where the rerun stands as the recorded run did when they were made."""
        last = self._last
        if self._on_record or last is None or site(last) == site(self._step_at(last.position)):
            try:
                self._script.apply_edits(state)
            except LookupError as error:
                raise OpError("An edit was made inside a block that the run no longer enters.") from error

    def _is_final_check(self, position: int) -> bool:
        """A check with only fetches after it, such as the guard of a closing `loss.item()`, protects no output."""
        op, last = self._step_at(position).op, self._last
        if op.outputs or op.domain == OWN_DOMAIN or (last and site(last) != site(self._step_at(last.position))):
            return False
        later = (self._step_at(each).op for each in range(position, self._length))
        return all(not other.outputs or is_port(other, "fetch") for other in later)

    def _is_reached(self, step: Step) -> bool:
        return step.position in self._changed_steps or any(ref.key in self._differing for ref in step.inputs)

    def _hold_against_record(self, step: Step, values: Sequence[Value]) -> None:
        recorded = self._step_at(step.position)
        if step.entered is not recorded.entered or len(step.outputs) != len(recorded.outputs):
            self._on_record = False
            return
        for ref, value in zip(recorded.outputs, values, strict=False):
            if ref.name and not (self._recaller.is_kept(ref) and _same_bits(value, self._recaller.value(ref))):
                self._differing.add(ref.key)


def _same_bits(value: Value, other: Value) -> bool:
    """False may also mean that it would cost too much to tell, as for tensors on a device."""
    if not (isinstance(value, Tensor) and isinstance(other, Tensor)):
        return False
    if not (value.place.endswith("cpu") and other.place.endswith("cpu")):
        return False
    if (value.dtype, value.shape, lod_of(value)) != (other.dtype, other.shape, lod_of(other)):
        return False
    a, b = value.numpy(), other.numpy()
    return a.flat[:_GLANCE].tobytes() == b.flat[:_GLANCE].tobytes() and a.tobytes() == b.tobytes()
