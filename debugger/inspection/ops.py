"""How each op stands in the run, and the ready queue."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple

from opstep.control import navigation
from opstep.control.scope import ref_at_depth
from opstep.control.stepper import Stepper
from opstep.inspection.frames import Frames
from opstep.inspection.steps import StepRecord
from opstep.runtime.errors import FeedError
from opstep.runtime.execution.state import DONE, RESUME
from opstep.runtime.ir.program import Op
from opstep.runtime.ir.wiring import ports
from opstep.runtime.ops.failures import DivisionByZero, IndexOutOfRange
from opstep.runtime.ops.operands import Role
from opstep.runtime.ops.semantics import semantics_of

Status = Literal["done", "running", "next", "ready", "waiting", "failed"]
_RISKY: tuple[Role, ...] = ("indices", "divisor")


class Ready(NamedTuple):
    """An entry of the ready queue."""

    op: Op
    task: int
    resumes: bool
    """Whether the op has begun, and its block has finished."""
    woken: bool
    """Whether the op waited on a channel, and another task has woken it."""


class Ops:
    def __init__(self, stepper: Stepper, frames: Frames) -> None:
        self._stepper, self._frames = stepper, frames

    def named(self, name: str) -> Op:
        return self._stepper.find_op(name)

    def next(self) -> Op | None:
        return self._stepper.next_op()

    def last(self) -> Op | None:
        step = self._stepper.history.recorded(self._stepper.state.position - 1)
        return None if step is None else step.op

    def failed(self) -> list[Op]:
        """The op that the run stopped at with an error, or the feed ops whose values do not fit."""
        stop = self._stepper.stop
        if isinstance(stop.error, FeedError):
            columns = zip(ports(self._stepper.program.block, "feed"), self._stepper.feed.columns, strict=True)
            return [op for op, given in columns if given.problem]
        return [stop.op] if stop.reason == "error" and stop.op else []

    def status(self, op: Op) -> Status | None:
        """None if no run of the op's block is seen. "running" is an op whose own block is open."""
        stepper = self._stepper
        if (place := self._frames.of_op(op)) is None:
            return None
        frame, index = place
        if frame.waiting[index] == DONE:
            return "done"
        if any(other.name == op.name for other in self.failed()):
            return "failed"
        if frame.waiting[index] or self.is_blocked(op):
            return "waiting"
        if (following := stepper.next_op()) and following.name == op.name and frame in stepper.frames:
            return "next"
        openers = (inner.opener for task in stepper.state.tasks if frame in task for inner in task[1:])
        return "running" if any(opener and opener.op.name == op.name for opener in openers) else "ready"

    def task_of(self, op: Op) -> int | None:
        """The task whose frame the op's status and values come from."""
        if (place := self._frames.of_op(op)) is None:
            return None
        return self._frames.task_of(place[0])

    def is_blocked(self, op: Op) -> bool:
        """Whether the op waits on a channel."""
        blocked = self._stepper.state.traffic.blocked
        task = self.task_of(op) if blocked else None
        return task is not None and task in blocked and blocked[task].op.name == op.name

    def inputs_by_interest(self, op: Op) -> list[str]:
        """First the inputs that can make such an op fail, then the others that were computed, and last the weights."""
        place = self._frames.of_op(op)
        names = [name for name in (place[0].plan.reads[place[1]] if place else op.inputs) if name]
        operands = semantics_of(op).operands(op)
        risky = {op.inputs[position] for role in _RISKY for position in operands.positions(role)}
        frames = [*self._stepper.frames, *(place[:1] if place else ())]
        return sorted(names, key=lambda name: (name not in risky, any(name in each.block.weights for each in frames)))

    def bad_element(self) -> tuple[str, tuple[int, ...]] | None:
        """At a failure that one element caused: the input that holds it, and its index."""
        stop = self._stepper.stop
        cause = stop.error and stop.error.__cause__
        if stop.op is None or not isinstance(cause, IndexOutOfRange | DivisionByZero):
            return None
        role: Role = "indices" if isinstance(cause, IndexOutOfRange) else "divisor"
        for position in semantics_of(stop.op).operands(stop.op).positions(role):
            ref = ref_at_depth(self._stepper, stop.op.inputs[position], None)
            if ref and ref.shape is not None and (index := cause.element_in(ref.shape)) is not None:
                return stop.op.inputs[position], index
        return None

    def waits_for(self, op: Op) -> list[Op]:
        place = self._frames.of_op(op)
        return navigation.waits_for(place) if place and place[0].waiting[place[1]] not in (0, DONE) else []

    def as_edited(self, op: Op) -> Op:
        """`op` with the attributes that it would run with now."""
        override = self._stepper.state.overrides.get(op.name)
        return op if override is None else override.op

    def edit_of(self, op: Op) -> str:
        """How the op has been edited, if it has."""
        if (override := self._stepper.state.overrides.get(op.name)) is None:
            return ""
        return "runs with other attributes" if override.kernel is None else "replaced by a Python function"

    def step_of(self, op: Op) -> StepRecord | None:
        """The step that finished an op, if history still has its record."""
        if (place := self._frames.of_op(op)) is None:
            return None
        frame, index = place
        refs = (frame.refs.get(name) for name in frame.plan.writes[index])
        steps = (self._stepper.history.recorded(ref.position) for ref in refs if ref and ref.position is not None)
        return next((StepRecord(self._stepper, step) for step in steps if step and step.op.name == op.name), None)

    def queue(self, limit: int) -> Sequence[Ready]:
        """The first entries of the ready queue."""
        state = self._stepper.state
        return [
            Ready(state.op_of((task, index)), task, index == RESUME, task in state.traffic.woken)
            for task, index in islice(self._stepper.choices(), limit)
        ]

    def queue_length(self) -> int:
        """Counted without listing the entries."""
        state = self._stepper.state
        if state.done:
            return 0
        length = 0
        for task, frames in enumerate(state.tasks):
            if task in state.traffic.woken:
                length += 1
            elif task not in state.traffic.blocked:
                length += len(frames[-1].ready) or int(len(frames) > 1)  # A finished block leaves its op ready.
        return length

    def ready_in(self, task: int, name: str) -> Op | None:
        """The op to give to `Session.step` so that it runs in this task."""
        return next((op for op, choice in self._stepper.ready() if choice[0] == task and op.name == name), None)
