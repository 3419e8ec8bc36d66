"""The executor's state, as plain data, and how a recorded step changes it in either direction."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, SupportsFloat, TypeAlias

from opstep.runtime.backends.base import Backend
from opstep.runtime.errors import OpError
from opstep.runtime.execution.channels import Effect, Traffic
from opstep.runtime.execution.precision import Precision
from opstep.runtime.ir.plan import Plan, plan_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.calling import Occurrence
from opstep.runtime.ops.control import Call, Control
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.ops.user_kernels import UserKernels
from opstep.runtime.values.ref import OMITTED, Ref
from opstep.runtime.values.tensor import Value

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

    def ticket_of(self, index: int) -> int:
        return next(ticket for ticket in self.ready if ticket % len(self.waiting) == index)

    def copy(self) -> Frame:
        scope, queue = self.refs.copy(), (self.waiting.copy(), self.ready.copy())
        return Frame(self.block, self.plan, scope, *queue, self.occurrence, self.opener, self.iteration, self.gathered)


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
    turn: int
    """Which task's turn it was."""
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
    effect: Effect | None = None
    layouts: Mapping[str, str] | None = None
    """By variable, where some are not stored in the logical order."""

    @property
    def begins(self) -> bool:
        """Whether this is the op's first step, rather than one after its block or after waiting on a channel."""
        return self.left is None and (self.effect is None or self.task not in self.effect.before.woken)

    @property
    def backend_name(self) -> str:
        """What was asked to run the op. A kernel that brings its own library runs where its results lie."""
        if self.kernel is None or self.kernel.runner is None:
            return self.setup.backend.name
        return next((ref.place for ref in (*self.outputs, *self.inputs) if ref.name), "torch:cpu")

    @property
    def is_repeatable(self) -> bool:
        """Whether running the op again is sure to give the same bits."""
        kernel = self.kernel
        if kernel is not None and kernel.runner is not None:
            return self.backend_name.endswith("cpu")
        return self.setup.backend.repeatable and not (kernel and kernel.user)


class Deadlock(OpError):
    """Every task that has not finished waits on a channel."""


@dataclass(slots=True, eq=False)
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
    traffic: Traffic = field(default_factory=Traffic)
    turn: int = 0
    """Tasks take turns. One keeps its turn until it blocks, starts a task or comes to the end of a block."""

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
        for offset in range(0 if self.done else len(self.tasks)):
            task = (self.turn + offset) % len(self.tasks)
            frame = self.tasks[task][-1]
            if task in self.traffic.woken:
                yield task, frame.plan.indices[self.traffic.woken[task][0].name]
            elif task not in self.traffic.blocked:
                yield from ((task, ticket % len(frame.waiting)) for ticket in frame.ready)
                if not frame.ready and len(self.tasks[task]) > 1:
                    yield task, RESUME

    def first_choice(self) -> Choice:
        if len(self.tasks) == 1 and not self.traffic.blocked:
            frame = self.tasks[0][-1]
            if not frame.ready:
                return 0, RESUME
            return 0, frame.ready[0] % len(frame.waiting)
        if choice := next(self.choices(), None):
            return choice
        raise Deadlock(f"Deadlock: {self.unfinished()}.", self.traffic.blocked[0].op)

    def unfinished(self) -> str:
        """What each task that has not finished is doing."""
        blocked = self.traffic.blocked
        doing = [
            f"in {self.task_name(task)}, {blocked[task]}" if task in blocked else f"{self.task_name(task)} could go on"
            for task, frames in enumerate(self.tasks)
            if len(frames) > 1 or frames[0].ready
        ]
        return "; ".join(doing[:8]) + (f"; and {len(doing) - 8:,} more tasks" if len(doing) > 8 else "")

    def task_name(self, task: int) -> str:
        opener = self.tasks[task][0].opener
        return "the main task" if opener is None else f"task {task} ({opener.op})"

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
        if len(self.tasks) > 1:
            self.turn = step.task if step.left is None else step.task + 1
        self.position += 1
        if step.effect is not None and not self._apply_effect(step, step.effect):
            return
        if step.left is None:
            ready = frames[-1].ready
            del ready[0 if ready[0] == step.ticket else bisect_left(ready, step.ticket)]
            gathered = None
        else:
            gathered = self._close(frames, last=step.entered is None)
        if step.entered is None:
            self._finish(frames[-1], step)
        else:
            frames.append(self._new_frame(step, step.entered, step.opener, gathered))

    def revert(self, step: Step) -> None:
        frames = self.tasks[step.task]
        for ref in step.outputs:
            self.live.pop(ref.key, None)
        self.turn = step.turn
        self.position -= 1
        if step.effect is not None:
            self.traffic = step.effect.before
            if step.op.blocks:
                self.tasks.pop()
            if step.effect.outcome is None:
                return
        if step.entered is not None:
            frames.pop()
        else:
            self._unfinish(frames[-1], step)
        if step.left is not None:
            frames.append(step.left.copy())
        else:
            insort(frames[-1].ready, step.ticket)

    def _apply_effect(self, step: Step, effect: Effect) -> bool:
        """Whether the op has finished."""
        self.traffic = effect.after
        if step.op.blocks:
            body = step.op.blocks["body"]
            self.tasks.append(
                [self._new_frame(step, body, Opener(step.op, Call(body), step.ticket, step.position), None)]
            )
            self.turn = len(self.tasks) - 1
            return True
        offered = step.outputs[0 if effect.outcome is None else len(step.op.outputs) :]
        for key in effect.before.messages().union(ref.key for ref in offered) - effect.after.messages():
            self.live.pop(key, None)
        return effect.outcome is not None

    def _finish(self, frame: Frame, step: Step) -> None:
        """Bind the op's outputs, and pass on to the next ops."""
        plan, index = frame.plan, step.ticket % len(frame.waiting)
        for ref in step.overwritten:
            self.live.pop(ref.key, None)
        used = plan.uses[index]
        for ref in step.outputs if step.effect is None else step.outputs[: len(step.op.outputs)]:
            if name := ref.name:
                frame.refs[name] = ref
                if name in plan.unread:
                    used = (*used, name)
        self.pass_on(frame, index, used)

    def pass_on(self, frame: Frame, index: int, used: Sequence[str]) -> None:
        """An op has just finished. Queue the ops that it makes ready, and free what it `used` if no op will read it."""
        plan, refs, waiting = frame.plan, frame.refs, frame.waiting
        waiting[index] = DONE
        for successor in plan.successors[index]:
            waiting[successor] = count = waiting[successor] - 1
            if not count:
                insort(frame.ready, self.position * len(waiting) + successor if self.fifo else successor)
        for name in used:
            if name in refs and name not in plan.outputs:
                for reader in reversed(plan.readers.get(name, ())):  # The last reader is the likeliest to lag.
                    if waiting[reader] != DONE:
                        break
                else:
                    self.live.pop(refs[name].key, None)

    def _unfinish(self, frame: Frame, step: Step) -> None:
        waiting = frame.waiting
        index = step.ticket % len(waiting)
        waiting[index] = 0
        for name in frame.plan.writes[index]:
            frame.refs.pop(name, None)
        for ref in step.overwritten:
            frame.refs[ref.name] = ref
        priority = (step.position + 1) * len(waiting) if self.fifo else 0
        for successor in frame.plan.successors[index]:
            if not waiting[successor]:
                del frame.ready[bisect_left(frame.ready, priority + successor)]
            waiting[successor] += 1

    def _new_frame(self, step: Step, block: Block, opener: Opener | None, gathered: Gathered) -> Frame:
        plan = plan_of(block)
        iteration = 0 if step.left is None else step.left.iteration + 1
        return Frame(
            block,
            plan,
            {ref.name: ref for ref in step.outputs},
            plan.counts.copy(),
            plan.sources.copy(),
            (*step.occurrence, iteration),
            opener,
            iteration,
            gathered,
        )

    def _close(self, frames: list[Frame], last: bool) -> Gathered:
        """Pop a finished frame and free its values, except those that its op gathers and has not joined yet."""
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
