"""The executor's state, as plain data, and how a recorded step changes it in either direction."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, SupportsFloat, TypeAlias

from opstep.runtime.backends.base import Backend, Occurrence
from opstep.runtime.control import Control
from opstep.runtime.plan import Plan, plan_of
from opstep.runtime.precision import Precision
from opstep.runtime.program import Block, Op
from opstep.runtime.ref import OMITTED, Ref
from opstep.runtime.registry import Kernel
from opstep.runtime.tensor import Value
from opstep.runtime.user_kernels import UserKernels

DONE = -1
"""In `Frame.waiting`, in place of a count."""

RESUME = -1
"""In a `Choice`, in place of an op's index: the turn of the op whose block has finished."""

Choice: TypeAlias = tuple[int, int]
"""A task, and an op of its top frame."""

Gathered: TypeAlias = "tuple[Gathered, tuple[Ref, ...]] | None"
"""The scan outputs of a loop's iterations so far, as a linked list, which frames can share."""


class Setup(NamedTuple):
    """What runs the ops."""

    backend: Backend
    kernels: UserKernels
    precision: Precision | None = None


class Override(NamedTuple):
    """What runs in place of an op: the op with other attributes, and perhaps a function of the user's."""

    op: Op
    kernel: Kernel | None


@dataclass(slots=True, eq=False)
class Frame:
    """One run of a block."""

    block: Block
    plan: Plan
    refs: dict[str, Ref]
    """The frame's scope. Its parent is the scope of the frame below."""
    waiting: list[int]
    """For each op, how many of its predecessors are unfinished."""
    ready: list[int]
    """The ready queue, sorted. An entry modulo the number of ops is an op's index; the rest is its priority."""
    occurrence: Occurrence
    opener: Opener | None = None
    iteration: int = 0
    gathered: Gathered = None

    def copy(self) -> Frame:
        return replace(self, refs=self.refs.copy(), waiting=self.waiting.copy(), ready=self.ready.copy())


class Opener(NamedTuple):
    """The op that runs a frame's block."""

    op: Op
    control: Control
    ticket: int
    position: int


@dataclass(slots=True, eq=False)
class Step:
    """The record of one step: enough to undo it, to redo it, and to compute its values again. It never changes."""

    position: int
    task: int
    ticket: int
    """The op's entry in the ready queue of its frame."""
    op: Op
    inputs: Sequence[Ref]
    outputs: Sequence[Ref]
    """The op's outputs or, if a block was entered, the block's inputs."""
    setup: Setup
    kernel: Kernel | None
    occurrence: Occurrence
    seconds: SupportsFloat
    note: str
    """Where the op ran and why, if not on the backend."""
    overwritten: Sequence[Ref] = ()
    opener: Opener | None = None
    left: Frame | None = None
    entered: Block | None = None


@dataclass(eq=False)
class State:
    tasks: list[list[Frame]]
    """Each task is a stack of frames."""
    fifo: bool
    position: int = 0
    live: dict[int, Value] = field(default_factory=dict)
    """By key, the values that ops have yet to read. After a move through history some may be missing."""
    overrides: Mapping[str, Override] = field(default_factory=dict)
    weights: Mapping[Ref, Ref] = field(default_factory=dict)
    """The weights that were edited, which the program shares with other runs, and what stands in for them here."""

    @classmethod
    def start(cls, block: Block, refs: dict[str, Ref], fifo: bool, seed: int) -> State:
        plan = plan_of(block)
        return cls([[Frame(block, plan, refs, plan.counts.copy(), plan.sources.copy(), (seed,))]], fifo)

    def copy(self) -> State:
        return replace(self, tasks=[[frame.copy() for frame in task] for task in self.tasks], live=self.live.copy())

    @property
    def done(self) -> bool:
        main = self.tasks[0]
        return len(main) == 1 and not main[0].ready

    def choices(self) -> Iterator[Choice]:
        """What may run now, in the order of the queue."""
        for task, frames in enumerate(self.tasks):
            frame = frames[-1]
            for ticket in frame.ready:
                yield task, ticket % len(frame.waiting)
            if not frame.ready and frame.opener is not None:
                yield task, RESUME

    def first_choice(self) -> Choice:
        frame = self.tasks[0][-1]
        return 0, frame.ready[0] % len(frame.waiting) if frame.ready else RESUME

    def op_of(self, choice: Choice) -> Op:
        frame = self.tasks[choice[0]][-1]
        if choice[1] != RESUME:
            return frame.block.ops[choice[1]]
        assert frame.opener is not None
        return frame.opener.op

    def find(self, frames: Sequence[Frame], name: str) -> Ref:
        """What `name` means to the last of `frames`."""
        if not name:
            return OMITTED
        for frame in reversed(frames):
            if name in frame.refs:
                return frame.refs[name]
            if weight := frame.plan.weights.get(name):
                return self.weights.get(weight, weight)
            if name in frame.block.variables:
                break
        raise LookupError(f'"{name}" has no value')

    def gather(self, frames: Sequence[Frame]) -> Gathered:
        """The scan outputs of every iteration, up to and including that of the last frame, which has finished."""
        frame = frames[-1]
        assert frame.opener is not None
        first = frame.opener.control.first_gathered(frame.opener.op)
        names = () if first is None else frame.block.outputs[first:]
        return (frame.gathered, tuple(self.find(frames, name) for name in names)) if names else None

    def apply(self, step: Step) -> None:
        frames = self.tasks[step.task]
        if step.left is None:
            ready = frames[-1].ready
            del ready[bisect_left(ready, step.ticket)]
            if step.entered is None:
                self._finish(frames[-1], step)
            else:
                frames.append(self._new_frame(step, None))
        else:
            gathered = self._close(frames, last=step.entered is None)
            if step.entered is None:
                self._finish(frames[-1], step)
            else:
                frames.append(self._new_frame(step, gathered))
        self.position += 1

    def revert(self, step: Step) -> None:
        frames = self.tasks[step.task]
        for ref in step.outputs:
            self.live.pop(ref.key, None)
        if step.entered is not None:
            frames.pop()
        else:
            self._unfinish(frames[-1], step)
        if step.left is not None:
            frames.append(step.left.copy())
        else:
            insort(frames[-1].ready, step.ticket)
        self.position -= 1

    def _finish(self, frame: Frame, step: Step) -> None:
        plan, refs, waiting, live = frame.plan, frame.refs, frame.waiting, self.live
        index = step.ticket % len(waiting)
        waiting[index] = DONE
        for ref in step.overwritten:
            live.pop(ref.key, None)
        for ref in step.outputs:
            if ref.name:
                refs[ref.name] = ref
        priority = (step.position + 1) * len(waiting) if self.fifo else 0
        for successor in plan.successors[index]:
            waiting[successor] -= 1
            if not waiting[successor]:
                insort(frame.ready, priority + successor)
        temporaries = plan.temporaries
        for name in plan.uses[index] + plan.writes[index]:
            if name in temporaries:
                for reader in temporaries[name]:
                    if waiting[reader] != DONE:
                        break
                else:
                    if name in refs:
                        live.pop(refs[name].key, None)

    def _unfinish(self, frame: Frame, step: Step) -> None:
        waiting = frame.waiting
        index = step.ticket % len(waiting)
        waiting[index] = 0
        for ref in step.outputs:
            frame.refs.pop(ref.name, None)
        for ref in step.overwritten:
            frame.refs[ref.name] = ref
        priority = (step.position + 1) * len(waiting) if self.fifo else 0
        for successor in frame.plan.successors[index]:
            if not waiting[successor]:
                del frame.ready[bisect_left(frame.ready, priority + successor)]
            waiting[successor] += 1

    def _new_frame(self, step: Step, gathered: Gathered) -> Frame:
        assert step.entered is not None
        plan = plan_of(step.entered)
        iteration = 0 if step.left is None else step.left.iteration + 1
        return Frame(
            step.entered,
            plan,
            {ref.name: ref for ref in step.outputs},
            plan.counts.copy(),
            plan.sources.copy(),
            (*step.occurrence, iteration),
            step.opener,
            iteration,
            gathered,
        )

    def _close(self, frames: list[Frame], last: bool) -> Gathered:
        """Pop a finished frame and free its values, but for those that its op gathers and has yet to join."""
        gathered = self.gather(frames)
        frame = frames.pop()
        assert frame.opener is not None
        kept = gathered[1] if gathered and not last else ()
        keys = {ref.key for ref in frame.refs.values()}.difference(ref.key for ref in kept)
        if last:
            keys.update(ref.key for row in rows_of(gathered) for ref in row if _written_since(ref, frame.opener))
        for key in keys:
            self.live.pop(key, None)
        return gathered


def _written_since(ref: Ref, opener: Opener) -> bool:
    return ref.position is not None and ref.position >= opener.position


def rows_of(gathered: Gathered) -> list[tuple[Ref, ...]]:
    rows = []
    while gathered is not None:
        gathered, row = gathered
        rows.append(row)
    return rows[::-1]
