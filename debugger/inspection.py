"""A read-only view of a session, for panels. None of this is public."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import Literal

from opstep import navigation, statistics
from opstep.analysis.comparing.result import Row
from opstep.analysis.findings import Finding
from opstep.breakpoints import Breakpoint
from opstep.carry import guess_carry
from opstep.edits import Edit
from opstep.runtime.channels import Blocked, Traffic, has_effect
from opstep.runtime.control import control_of
from opstep.runtime.errors import FeedError
from opstep.runtime.feeds import Feed
from opstep.runtime.plan import plan_of
from opstep.runtime.program import Block, Op
from opstep.runtime.ref import Ref
from opstep.runtime.state import DONE, Choice, Frame, Step
from opstep.runtime.tensor import Tensor, Value, tensors_in
from opstep.runtime.wiring import ports
from opstep.scope import ROOT, Scope
from opstep.session import Session
from opstep.stop import Stop

Status = Literal["done", "running", "next", "ready", "waiting", "failed"]


@dataclass
class Marks:
    """Positions on the timeline, as far as the journal knows them."""

    breakpoints: list[int] = field(default_factory=list)
    """Just before an op that an enabled breakpoint selects."""
    non_finite: list[int] = field(default_factory=list)
    """Just after an op that made a NaN or an Inf from finite inputs."""
    edits: list[int] = field(default_factory=list)


class _Nesting:
    """Where each block and each inner op of a program sits."""

    def __init__(self, main: Block) -> None:
        self.main = main
        self.main_openers = [index for index, op in enumerate(main.ops) if op.blocks]
        self.parents = {inner: (op, block) for block, op in main.walk() for inner in op.blocks.values()}
        self.has_channels = any(has_effect(op) for block in (main, *self.parents) for op in block.ops)
        self.homes = {op.name: block for block in self.parents for op in block.ops}


class Inspector:
    """Use it inside `with inspector.reading():`, so that a running Continue holds still between two ops."""

    def __init__(self, session: Session) -> None:
        self._stepper = session._stepper
        self._marks = Marks()
        self._marks_key: object = None
        self._marked_to = 0
        self._focus: Sequence[Frame] = ()
        self._known_nesting: _Nesting | None = None

    def reading(self) -> AbstractContextManager[None]:
        return self._stepper.reading()

    def subscribe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back after every change, and 20 times a second during a run. Returns the function that ends this.

        The call comes on the thread that made the change, with the session locked.
        """
        self._stepper.subscribers.append(callback)
        return lambda: self._stepper.subscribers.remove(callback)

    def announce(self) -> None:
        """Call the subscribers, when something that panels share has changed."""
        with self._stepper.gate:
            self._stepper.notify()

    @property
    def position(self) -> int:
        return self._stepper.state.position

    @property
    def stop(self) -> Stop:
        return self._stepper.stop

    @property
    def revision(self) -> int:
        """Goes up whenever recorded steps are thrown away."""
        return self._stepper.revision

    @property
    def breakpoints(self) -> list[Breakpoint]:
        return self._stepper.breakpoints

    @property
    def running(self) -> bool:
        return self._stepper.running

    @property
    def frames(self) -> list[Frame]:
        """The open blocks, outermost first. A frame's `opener` holds the op that runs it."""
        return self._stepper.frames

    @property
    def horizon(self) -> int:
        """The furthest position that is recorded."""
        return self._stepper.history.horizon

    @property
    def call(self) -> int:
        """Which call of a stateful model this is, from 1."""
        return self._stepper.call

    @property
    def feed(self) -> Feed:
        return self._stepper.feed

    @property
    def edits(self) -> list[Edit]:
        return self._stepper.history.edits()

    @property
    def run_mark(self) -> object:
        """Changes when the run does: by a restart, an edit or another order of steps."""
        return self.revision, len(self.edits)

    @property
    def findings(self) -> Sequence[Finding]:
        return self._stepper.findings

    @property
    def analysed(self) -> bool:
        """Whether an analysis has given this run its findings, even if they are none."""
        return self._stepper.findings != ()

    @property
    def has_channels(self) -> bool:
        return self._nesting.has_channels

    @property
    def tasks(self) -> list[list[Frame]]:
        """The frames of each task that has started, the main one first."""
        return self._stepper.state.tasks

    @property
    def task(self) -> int:
        """That of the next op, or the main one."""
        return self._stepper.task

    @property
    def traffic(self) -> Traffic:
        return self._stepper.state.traffic

    @property
    def last_task(self) -> int | None:
        """That of the last step."""
        step = self._stepper.history.recorded(self.position - 1)
        return None if step is None else step.task

    @contextmanager
    def in_task(self, task: int | None) -> Iterator[None]:
        """Several tasks may be in one block. Inside this, its ops and variables are those of `task`."""
        before, tasks = self._focus, self.tasks
        self._focus = tasks[task] if task is not None and task < len(tasks) > 1 else ()
        try:
            yield
        finally:
            self._focus = before

    def _locate(self, op: Op) -> tuple[Frame, int] | None:
        for frame in reversed(self._focus):
            if (index := frame.plan.indices.get(op.name)) is not None:
                return frame, index
        return navigation.locate(self._stepper, op)

    def task_of(self, op: Op) -> int | None:
        """The task whose frame `status` and the values of the op come from."""
        place = self._locate(op)
        return place and next(task for task, frames in enumerate(self.tasks) if place[0] in frames)

    def blocked_at(self, op: Op) -> Blocked | None:
        """What the op waits for on a channel, if it does."""
        task = self.task_of(op) if self.traffic.blocked else None
        blocked = None if task is None else self.traffic.blocked.get(task)
        return blocked if blocked and blocked.op.name == op.name else None

    def ready_in(self, task: int, name: str) -> Op | None:
        """The op to give to `Session.step` so that it runs in this task."""
        return next((op for op, choice in self._stepper.ready() if choice[0] == task and op.name == name), None)

    @property
    def explained(self) -> Finding | None:
        """The answer of `explain`, until another analysis replaces it."""
        return self._stepper.explained if self.findings and self.findings[0] is self._stepper.explained else None

    @property
    def compared(self) -> Sequence[Row]:
        return self._stepper.compared

    @property
    def journal_start(self) -> int:
        return self._stepper.history.journal_start

    def recorded(self, position: int) -> Step | None:
        return self._stepper.history.recorded(position)

    def guess_carry(self) -> dict[str, str]:
        return guess_carry(self._stepper.program)

    def op(self, name: str) -> Op:
        return navigation.find_op(self._stepper, name)

    def next_op(self) -> Op | None:
        return self._stepper.next_op()

    def last_op(self) -> Op | None:
        step = self._stepper.history.recorded(self.position - 1)
        return None if step is None else step.op

    def choices(self, limit: int | None = None) -> list[Choice]:
        return list(islice(self._stepper.state.choices(), limit))

    def choice_count(self) -> int:
        """How many `choices` there are, without listing them."""
        state, traffic = self._stepper.state, self.traffic
        return (not state.done) * sum(
            1 if task in traffic.woken else len(frames[-1].ready) or len(frames) > 1
            for task, frames in enumerate(state.tasks)
            if task not in traffic.blocked
        )

    def op_of(self, choice: Choice) -> Op:
        return self._stepper.state.op_of(choice)

    def may_enter_blocks(self) -> bool:
        """Whether the number of steps to come is still open."""
        main = self.frames[0]
        return len(self.frames) > 1 or any(main.waiting[index] != DONE for index in self._nesting.main_openers)

    def depth_of(self, block: Block) -> int | None:
        """The index of the block's frame, if it is open."""
        return next((depth for depth, frame in enumerate(self.frames) if frame.block is block), None)

    def index_around(self, op: Op, block: Block) -> int | None:
        """The index in `block` of `op`, or of the op that has it in a block of its own, at any depth."""
        indices = plan_of(block).indices
        if op.name in indices:
            return indices[op.name]
        openers = [opener for opener, _ in self.chain(home) if opener] if (home := self.block_of(op)) else []
        return next((indices[opener.name] for opener in openers if opener.name in indices), None)

    def block_of(self, op: Op) -> Block | None:
        """None for an op of a standard op's definition, once the run has left that."""
        place = self._locate(op)
        return place[0].block if place else self._nesting.homes.get(op.name)

    def chain(self, block: Block) -> list[tuple[Op | None, Block]]:
        """The blocks from the main one down to this, each with the op that runs it."""
        if (depth := self.depth_of(block)) is not None:
            return [(frame.opener.op if frame.opener else None, frame.block) for frame in self.frames[: depth + 1]]
        opener, outer = self._nesting.parents.get(block, (None, None))
        return [*(self.chain(outer) if outer else ()), (opener, block)]

    def owner(self, block: Block, name: str) -> Block:
        """The block that a name in `block` belongs to: that one, or one around it. A task owns what it took along."""
        if name in block.variables:
            return block
        started = {frames[0].block for frames in self.tasks[1:] if name in frames[0].refs}
        outers = (outer for _, outer in reversed(self.chain(block)))
        return next((outer for outer in outers if name in outer.variables or outer in started), block)

    def frame_of(self, block: Block) -> Frame | None:
        """The block's frame in the task in focus, around the next op, or else in the latest task that has it open."""
        frames = (*self._focus, *self.frames, *(frame for task in reversed(self.tasks) for frame in task))
        return next((frame for frame in frames if frame.block is block), None)

    def repeats(self, block: Block) -> bool:
        """Whether the block is a loop's body, or inside one."""
        return any(op and (control := control_of(op)) and control.repeats for op, _ in self.chain(block))

    @property
    def _nesting(self) -> _Nesting:
        block = self._stepper.program.block
        if self._known_nesting is None or self._known_nesting.main is not block:
            self._known_nesting = _Nesting(block)
        return self._known_nesting

    def failed_ops(self) -> list[Op]:
        """The op that the run stopped at with an error, or the feed ops whose values do not fit."""
        stop = self.stop
        if isinstance(stop.error, FeedError):
            columns = zip(ports(self.frames[0].block, "feed"), self.feed.columns, strict=True)
            return [op for op, given in columns if given.problem]
        return [stop.op] if stop.reason == "error" and stop.op else []

    def status(self, op: Op) -> Status | None:
        """None for an op whose block is not open. "running" is an op whose own block is."""
        stepper = self._stepper
        if (place := self._locate(op)) is None:
            return None
        frame, index = place
        if any(other.name == op.name for other in self.failed_ops()):
            return "failed"
        if frame.waiting[index]:
            return "done" if frame.waiting[index] == DONE else "waiting"
        if self.blocked_at(op):
            return "waiting"
        if (following := stepper.next_op()) and following.name == op.name and frame in stepper.frames:
            return "next"
        inner = (f.opener for task in self.tasks if frame in task for f in task[1:])
        return "running" if any(opener and opener.op.name == op.name for opener in inner) else "ready"

    def waits_for(self, op: Op) -> list[Op]:
        return navigation.waits_for(self._locate(op))

    def as_edited(self, op: Op) -> Op:
        """`op` with the attributes that it would run with now."""
        override = self._stepper.state.overrides.get(op.name)
        return op if override is None else override.op

    def edit_of(self, op: Op) -> str:
        """How the op has been edited, if it has."""
        if (override := self._stepper.state.overrides.get(op.name)) is None:
            return ""
        return "runs with other attributes" if override.kernel is None else "replaced by a Python function"

    def step_of(self, op: Op) -> Step | None:
        """The record of a finished op's step, with its time, backend and note, if the journal still has it."""
        if (place := self._locate(op)) is None:
            return None
        refs = (place[0].refs.get(name) for name in place[0].plan.writes[place[1]])
        steps = (self._stepper.history.recorded(ref.position) for ref in refs if ref and ref.position is not None)
        return next((step for step in steps if step and step.op.name == op.name), None)

    def breakpoints_on(self, op: Op) -> list[Breakpoint]:
        return [breakpoint for breakpoint in self._stepper.breakpoints if breakpoint._selects(op)]

    def selected_by(self, breakpoint: Breakpoint, block: Block) -> list[int]:
        return [index for index, op in enumerate(block.ops) if breakpoint._selects(op)]

    def names(self, depth: int) -> list[str]:
        """A scope's own variables: the last written first, and the unwritten last. `depth` is a frame's or `ROOT`."""
        frame = self.frames[max(depth, 0)]
        written, weights = frame.refs, frame.block.weights
        if depth == ROOT:
            return list(weights)
        unwritten = filterfalse(weights.__contains__, filterfalse(written.__contains__, frame.block.variables))
        return [*filter(None, reversed(written)), *unwritten, *(weights if depth else ())]

    def ref_in(self, block: Block, name: str) -> Ref | None:
        """The value of one of a block's own variables. A block that is not open has only its weights."""
        frame, frames = self.frame_of(block), self.frames
        if frame in frames:
            return self.ref(name, frames.index(frame))
        return (frame and frame.refs.get(name)) or plan_of(block).weights.get(name)

    def can_set(self, name: str, ref: Ref) -> bool:
        """Whether `Session.set` of this name would replace this very value."""
        program = self._stepper.program
        if name in program.block.inputs and self.ref(program.feeds[program.block.inputs.index(name)].name):
            return False
        return self.ref(name) is ref

    def is_edit(self, ref: Ref) -> bool:
        return any(edit.after is ref for edit in self.edits)

    def ref(self, name: str, depth: int | None = None) -> Ref | None:
        """What a name means in a frame, by default the innermost: dtype, shape, place, bytes and writing step."""
        return Scope(self._stepper, depth)._find(name)

    def is_kept(self, ref: Ref) -> bool:
        """Whether `value` needs no recomputing."""
        return self._stepper.recaller.is_kept(ref)

    def value(self, ref: Ref) -> Value:
        return self._stepper.recaller.value(ref)

    def statistics(self, ref: Ref) -> statistics.Statistics | None:
        """Computed once for each value. None for a value that is no tensor."""
        known: statistics.Statistics | None = ref.known("statistics")
        if known is None and ref.shape is not None and isinstance(tensor := self.value(ref), Tensor):
            return ref.remember("statistics", statistics.statistics(tensor))
        return known

    def is_finite(self, ref: Ref) -> bool | None:
        """None for a value that was evicted before anyone looked."""
        known: bool | None = ref.known("finite")
        if known is None and self.is_kept(ref):
            return ref.remember("finite", all(map(statistics.all_finite, tensors_in(self.value(ref)))))
        return known

    def non_finite_origins(self) -> list[Op]:
        """The ops so far that made a NaN or an Inf from finite inputs."""
        steps = (self._stepper.history.recorded(at - 1) for at in self.marks().non_finite if at <= self.position)
        return [step.op for step in steps if step]

    def marks(self) -> Marks:
        """Each call looks only at the steps that are new since the last."""
        stepper, history = self._stepper, self._stepper.history
        armed = [breakpoint for breakpoint in stepper.breakpoints if breakpoint.enabled]
        if (key := (stepper.revision, armed)) != self._marks_key:
            self._marks, self._marks_key, self._marked_to = Marks(), key, 0
        marks = self._marks
        for step in history.journal[max(self._marked_to - history.journal_start, 0) :]:
            if step.begins and any(breakpoint._selects(step.op) for breakpoint in armed):
                marks.breakpoints.append(step.position)
            if any(self.is_finite(ref) is False for ref in step.outputs) and not any(
                ref.key >= 0 and self.is_finite(ref) is False for ref in step.inputs
            ):
                marks.non_finite.append(step.position + 1)
            self._marked_to = step.position + 1
        for positions in (marks.breakpoints, marks.non_finite):
            if len(positions) > 4000:  # An endless loop must not fill the memory with marks.
                del positions[1::2]
        marks.edits = sorted({edit.position for edit in self.edits})
        return marks
