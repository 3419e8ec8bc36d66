"""How each op stands in the run."""

from typing import Literal

from opstep.control import navigation
from opstep.control.breakpoints import BreakRule
from opstep.inspection.blocks import BlockInspector
from opstep.runtime.errors import FeedError
from opstep.runtime.execution.channels import Blocked
from opstep.runtime.execution.state import DONE, Step
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ir.wiring import ports

Status = Literal["done", "running", "next", "ready", "waiting", "failed"]


class OpInspector(BlockInspector):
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

    def blocked_at(self, op: Op) -> Blocked | None:
        """What the op waits for on a channel, if it does."""
        task = self.task_of(op) if self.traffic.blocked else None
        blocked = None if task is None else self.traffic.blocked.get(task)
        return blocked if blocked and blocked.op.name == op.name else None

    def waits_for(self, op: Op) -> list[Op]:
        place = self._locate(op)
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

    def step_of(self, op: Op) -> Step | None:
        """The record of a finished op's step, with its time, backend and note, if the journal still has it."""
        if (place := self._locate(op)) is None:
            return None
        refs = (place[0].refs.get(name) for name in place[0].plan.writes[place[1]])
        steps = (self._stepper.history.recorded(ref.position) for ref in refs if ref and ref.position is not None)
        return next((step for step in steps if step and step.op.name == op.name), None)

    def breakpoints_on(self, op: Op) -> list[BreakRule]:
        return [breakpoint for breakpoint in self._stepper.breakpoints if breakpoint.selects(op)]

    def selected_by(self, breakpoint: BreakRule, block: Block) -> list[int]:
        return [index for index, op in enumerate(block.ops) if breakpoint.selects(op)]
