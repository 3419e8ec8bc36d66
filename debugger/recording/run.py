"""A session's whole run, as a graph of steps that can be read in any order. The session itself does not move."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from opstep.runtime.errors import FeedError, OpError
from opstep.runtime.execution.executor import commit, compute
from opstep.runtime.execution.state import State, Step
from opstep.runtime.ir.program import OWN_DOMAIN, Op
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

if TYPE_CHECKING:
    from opstep.session import Session

MIN_BUDGET = 256 << 20
"""With too little history, each value that is read would repeat the run up to it."""

Site: TypeAlias = tuple[str, tuple[int, ...], int]
"""Names a step in any run of a program: the op, the iterations around it, and the iteration that it enters."""

Change: TypeAlias = Callable[[Value], Value]


def site(step: Step) -> Site:
    iteration = -1 if step.entered is None else 0 if step.left is None else step.left.iteration + 1
    return step.op.name, step.occurrence[1:], iteration


def is_port(op: Op, *types: str) -> bool:
    return op.domain == OWN_DOMAIN and op.type in (types or ("feed", "fetch"))


class Trace:
    """Runs a fork of the session to its end, or to the op that fails."""

    def __init__(self, session: "Session") -> None:
        fork = session.fork()
        self.program, self._stepper = fork.program, fork._stepper
        self._stepper.breakpoints, self._stepper.watches = [], []
        history = self._stepper.history
        history.budget = max(history.budget, MIN_BUDGET)
        stop = fork.seek(sys.maxsize)
        if stop.reason == "paused":
            raise KeyboardInterrupt
        if isinstance(stop.error, FeedError):
            raise stop.error
        self.failure = None if stop.reason == "done" else stop
        self.feed, self.precision = self._stepper.feed, self._stepper.setup.precision
        self.steps = [step for step, _ in self._stepper.recaller.steps(0, history.horizon)]

    def close(self) -> None:
        """Free the values now, since a session is full of cycles that wait for the garbage collector."""
        self._stepper.history.free_memory()

    def value(self, ref: Ref) -> Value:
        return ref.pinned if ref.key < 0 else self._stepper.recaller.value(ref)

    def state_at(self, position: int) -> State:
        """A copy of the executor's state before that step."""
        if self._stepper.command(lambda: self._stepper.seek(position)).reason == "paused":
            raise KeyboardInterrupt
        return self._stepper.state.copy()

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
        """What was fetched, by name. That is the fetch op's input, unless no step wrote that."""
        fetches = sorted((s for s in self.steps if is_port(s.op, "fetch")), key=lambda step: step.op.attrs["col"])
        return {s.op.inputs[0]: s.inputs[0] if s.inputs[0].key >= 0 else s.outputs[0] for s in fetches}

    def behind(self, steps: Iterable[Step], follow: Callable[[Ref], bool]) -> list[Step]:
        """These steps and those that they depend on through values that pass `follow`, in order."""
        return self._reach(steps, lambda s: [self.writer(ref) for ref in s.inputs if ref.key >= 0 and follow(ref)])

    def ahead(self, steps: Iterable[Step], follow: Callable[[Step], bool]) -> list[Step]:
        """These steps and those that depend on them through steps that pass `follow`, in order."""
        return self._reach(steps, lambda s: [r for o in s.outputs for r in self.readers.get(o.key, ()) if follow(r)])

    def run_changed(self, changes: Mapping[Ref, Change], wanted: Sequence[Ref]) -> list[Value]:
        """What `wanted` would have been, had these values been changed as they were written.

        Branches and loops follow the changed values. Raises OpError if an op then fails or a loop does not end.
        """
        script, recall = self._stepper.history.script, self._stepper.recaller.values
        state = self.state_at(min(self.writer(ref).position for ref in changes))
        waiting = {(site(self.writer(ref)), ref.name): change for ref, change in changes.items()}
        places = [(site(self.writer(ref)), ref.name) for ref in wanted]
        found = dict(zip(places, map(self.value, wanted), strict=True))

        def read(refs: Sequence[Ref]) -> list[Value]:
            return [state.live[ref.key] if ref.key in state.live else recall([ref])[0] for ref in refs]

        while not state.done:
            if state.position > 4 * len(self.steps) + 10_000:
                raise OpError("A loop no longer ends.")
            step, written = compute(state, script.choice(state), script.setup(state.position), read)
            values, here = list(written), site(step)
            for index, ref in enumerate(step.outputs):
                if change := waiting.get((here, ref.name)):
                    values[index] = change(values[index])
                if (here, ref.name) in found:
                    found[here, ref.name] = values[index]
            commit(state, step, values)
            if state.position <= len(self.steps) and site(self.steps[step.position]) == here:
                script.apply_edits(state)
        return [found[place] for place in places]

    @staticmethod
    def _reach(steps: Iterable[Step], neighbours: Callable[[Step], list[Step]]) -> list[Step]:
        queue = list(steps)
        seen = set(queue)
        for step in queue:
            for other in neighbours(step):
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        return sorted(seen, key=lambda step: step.position)
