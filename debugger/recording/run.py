"""The recorded run: a session's steps and values, to be read in any order and rerun with changes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from opstep.control import lookup
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.history.journal import History
from opstep.history.recall import Recaller
from opstep.recording.record import Record, is_port
from opstep.recording.rerun import Change, Rerun, site
from opstep.runtime.execution.precision import Precision
from opstep.runtime.execution.replay import Decision, replay
from opstep.runtime.execution.state import RESUME, State, Step
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

MIN_BUDGET = 256 << 20
"""With too little history, each value that is read would repeat the run up to it."""

_WINDOW_STEPS, _WINDOW_BYTES = 8192, 256 << 20
"""How much `RecordedRun.at` holds on to of a stretch that it had to repeat."""


def make_room(history: History) -> None:
    history.budget = max(history.budget, MIN_BUDGET)


class RecordedRun:
    """It has a copy of the session's history, so it stays as it is whatever the session does next.

    Values that history has lost are computed again when they are read. `poll` is called between ops, and may raise
    KeyboardInterrupt to give up.
    """

    def __init__(self, stepper: Stepper, failure: Stop | None = None, poll: Callable[[], None] = lambda: None) -> None:
        self.program, self.feed, self.precision = stepper.program, stepper.feed, stepper.setup.precision
        self.call, self.carry = stepper.call, stepper.calls[stepper.call].carry
        """`carry` names, for each input that is carried, the output of the call before that it is."""
        self.failure = failure
        """Why the run could not go on to its end."""
        self._setup, self._history = stepper.setup, stepper.history.copy()
        make_room(self._history)
        self._recaller = Recaller(self._history, poll, stepper.recaller.differs)
        self._frames = [frame.copy() for frame in stepper.frames]
        self._window: OrderedDict[int, Record] = OrderedDict()

    def __len__(self) -> int:
        return self._history.horizon

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Record]:
        """Every step in order, with its values. If history has lost any, the run is repeated in one go."""
        history = self._history
        if len(history.journal) == len(self) and all(map(self._is_kept, history.journal)):
            return (Record(*pair) for pair in self._recaller.steps(0, len(self)))
        return self._repeated(0, len(self))

    def close(self) -> None:
        """Free the values now, for an analysis whose objects refer to each other and so outlive it."""
        self._window.clear()
        self._history.drop_values()

    @cached_property
    def steps(self) -> list[Step]:
        """By position."""
        return [step for step, _ in self._recaller.steps(0, len(self))]

    def step(self, position: int) -> Step:
        """As `steps[position]`, but without listing a long run while the journal has the answer."""
        if "steps" not in vars(self) and (step := self._history.recorded(position)):
            return step
        return self.steps[position]

    def at(self, position: int) -> Record:
        """One step with its values, for a walk backwards.

        Recomputing each lost value by itself would take time in the square of the run's length. So the stretch that
        ends at a lost step is repeated once, and kept for the positions that will be asked for next.
        """
        self._recaller.poll()
        if position in self._window:
            return self._window[position]
        if (step := self._history.recorded(position)) and self._is_kept(step):
            return Record(step, self.value)
        self._window.clear()
        held = 0
        for record in self._repeated(max(position - _WINDOW_STEPS, 0), position + 1):
            refs = (*record.step.inputs, *record.step.outputs)
            values = dict(zip(refs, (*record.inputs, *record.outputs), strict=True))
            self._window[record.step.position] = Record(record.step, values.__getitem__)
            held += sum(ref.nbytes for ref in record.step.outputs)
            while held > _WINDOW_BYTES and len(self._window) > 1:
                _, oldest = self._window.popitem(last=False)
                held -= sum(ref.nbytes for ref in oldest.step.outputs)
        return self._window[position]

    def value(self, ref: Ref) -> Value:
        return ref.pinned if ref.key < 0 else self._recaller.value(ref)

    def writer(self, ref: Ref) -> Step:
        assert ref.position is not None
        return self.steps[ref.position]

    @cached_property
    def readers(self) -> dict[int, list[Step]]:
        """By the key of the value that they read."""
        readers: dict[int, list[Step]] = {}
        for step in self.steps:
            for key in {ref.key for ref in step.inputs if ref.key >= 0}:
                readers.setdefault(key, []).append(step)
        return readers

    @cached_property
    def outputs(self) -> dict[str, Ref]:
        """By name, the values that went into the fetch ops. Where no step wrote one, it is the fetch op's own."""
        fetches = sorted((s for s in self.steps if is_port(s.op, "fetch")), key=lambda step: step.op.attrs["col"])
        return {s.op.inputs[0]: s.inputs[0] if s.inputs[0].key >= 0 else s.outputs[0] for s in fetches}

    @property
    def fetched(self) -> list[tuple[str, Ref]]:
        """What the fetch ops wrote, with the outputs' names. It is empty unless the run has ended."""
        if not self._history.state.done:
            return []
        columns = zip(self.program.fetches, self.program.block.outputs, strict=True)
        return [(variable.name, self._frames[0].refs[column]) for variable, column in columns]

    def behind(self, steps: Iterable[Step], follow: Callable[[Ref], bool]) -> list[Step]:
        """These steps and those that they depend on through values that pass `follow`, in order."""
        return _reach(steps, lambda s: [self.writer(ref) for ref in s.inputs if ref.key >= 0 and follow(ref)])

    def ahead(self, steps: Iterable[Step], follow: Callable[[Step], bool]) -> list[Step]:
        """These steps and those that depend on them through steps that pass `follow`, in order."""
        return _reach(steps, lambda s: [r for o in s.outputs for r in self.readers.get(o.key, ()) if follow(r)])

    def what_if(
        self, changes: Mapping[Ref, Change], wanted: Sequence[Ref] | None = None, *, precision: Precision | None = None
    ) -> list[Value]:
        """What `wanted`, by default the outputs, would have been, had these values been changed as they were written.

        Only what lies downstream of a change is computed, unless the run is to have another `precision`. Branches
        and loops follow the changed values. Raises OpError if an op then fails or a loop does not end.
        """
        rerun = self.rerun(changes, precision=precision)
        places = [rerun.place_of(ref) for ref in wanted or ()]
        sought, found = set(places), {}
        for step, values in rerun:
            for ref, value in zip(step.outputs, values, strict=False):
                if sought and (place := (site(step), ref.name)) in sought:
                    found[place] = value
        if wanted is None:
            return rerun.outputs()
        return [found[place] if place in found else self.value(ref) for ref, place in zip(wanted, places, strict=True)]

    def rerun(self, changes: Mapping[Ref, Change], *, precision: Precision | None = None) -> Rerun:
        """The steps of `what_if` one by one, for a caller that looks at each or may give up early."""
        return Rerun(self._history, self._recaller, self.step, self._setup, changes, precision)

    def state_at(self, position: int) -> State:
        """The executor's state before that step, with the edits made there. Read its values with `value`."""
        script, state = self._history.script, self._history.checkpoints.before(position).copy()

        def decide(state: State) -> Decision:
            script.apply_edits(state)
            return self.step(state.position) if state.position < position else None

        next(replay(state, decide), None)
        return state

    def failed_op(self) -> tuple[Op, list[Ref]] | None:
        """The op that failed, with the user's edits to it, and its operands. None if it did not get as far as those."""
        state, op = self._history.state, self.failure.op if self.failure else None
        task, index = next(state.choices(), (0, RESUME))
        if op is None or index == RESUME or state.op_of((task, index)).name != op.name:
            return None
        frames = state.tasks[task]
        try:
            operands = [state.find(frames, name) for name in frames[-1].plan.reads[index]]
        except LookupError:
            return None
        return state.overrides[op.name].op if op.name in state.overrides else op, operands

    def find_op(self, op: Op | str) -> tuple[Block, Op]:
        """The program's op of this name, with its block."""
        found = lookup.find_op(self.program, self._frames, op)
        return next(block for block in lookup.known_blocks(self.program, self._frames) if found in block.ops), found

    def occurrence_in(self, block: Block) -> tuple[int, ...] | None:
        """Which run of a block the session stood in when it was recorded, if any."""
        return next((frame.occurrence for frame in self._frames if frame.block is block), None)

    def find_value(self, name: str) -> Ref:
        """What the name meant where the session stood, or else the last value that was written to it."""
        if ref := lookup.find_ref(self._history.state, self._frames, name):
            return ref
        step = self._recaller.last_step(len(self), lambda step, _: any(ref.name == name for ref in step.outputs))
        if step is None or not name:
            raise lookup.no_value(self._frames, name)
        return next(ref for ref in step.outputs if ref.name == name)

    def _is_kept(self, step: Step) -> bool:
        return all(map(self._recaller.is_kept, (*step.inputs, *step.outputs)))

    def _repeated(self, start: int, stop: int) -> Iterator[Record]:
        pairs = self._history.replay(start, stop, self._recaller.values, self._recaller.poll)
        return (Record(*pair) for pair in pairs)


def _reach(steps: Iterable[Step], neighbours: Callable[[Step], list[Step]]) -> list[Step]:
    queue = list(steps)
    seen = set(queue)
    for step in queue:
        for other in neighbours(step):
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return sorted(seen, key=lambda step: step.position)
