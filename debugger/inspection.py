"""A read-only view of a session, for panels. None of this is public."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

from opstep import navigation, statistics
from opstep.breakpoints import Breakpoint
from opstep.carry import guess_carry
from opstep.edits import Edit
from opstep.runtime.feeds import Feed
from opstep.runtime.program import Op, Variable
from opstep.runtime.ref import Ref
from opstep.runtime.state import DONE, Frame, Step
from opstep.runtime.tensor import Tensor, Value, tensors_in
from opstep.scope import ROOT, Scope
from opstep.session import Session

Status = Literal["done", "running", "next", "ready", "waiting", "failed"]


@dataclass
class Marks:
    """Positions on the timeline, as far as the journal knows them."""

    breakpoints: list[int] = field(default_factory=list)
    """Just before an op that an enabled breakpoint selects."""
    non_finite: list[int] = field(default_factory=list)
    """Just after an op that made a NaN or an Inf from finite inputs."""
    edits: list[int] = field(default_factory=list)


class Inspector:
    """Use it inside `with inspector.reading():`, so that a running Continue holds still between two ops."""

    def __init__(self, session: Session) -> None:
        self._stepper = session._stepper
        self._marks = Marks()
        self._marks_key: object = None
        self._marked_to = 0

    def reading(self) -> AbstractContextManager[None]:
        return self._stepper.reading()

    def subscribe(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back after every change, and 20 times a second during a run. Returns the function that ends this.

        The call comes on the thread that made the change, with the session locked.
        """
        self._stepper.subscribers.append(callback)
        return lambda: self._stepper.subscribers.remove(callback)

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

    def guess_carry(self) -> dict[str, str]:
        return guess_carry(self._stepper.program)

    def status(self, op: Op) -> Status | None:
        """None for an op whose block is not open. "running" is an op whose own block is."""
        stepper = self._stepper
        if (place := navigation.locate(stepper, op)) is None:
            return None
        frame, index = place
        if stepper.stop.reason == "error" and stepper.stop.op and stepper.stop.op.name == op.name:
            return "failed"
        if frame.waiting[index]:
            return "done" if frame.waiting[index] == DONE else "waiting"
        if (following := stepper.next_op()) and following.name == op.name:
            return "next"
        return "running" if any(f.opener and f.opener.op.name == op.name for f in stepper.frames) else "ready"

    def waits_for(self, op: Op) -> list[Op]:
        return navigation.waits_for(self._stepper, op)

    def as_edited(self, op: Op) -> Op:
        """`op` with the attributes that it would run with now."""
        override = self._stepper.state.overrides.get(op.name)
        return op if override is None else override.op

    def step_of(self, op: Op) -> Step | None:
        """The record of a finished op's step, with its time, backend and note, if the journal still has it."""
        if (place := navigation.locate(self._stepper, op)) is None:
            return None
        refs = (place[0].refs.get(name) for name in place[0].plan.writes[place[1]])
        steps = (self._stepper.history.recorded(ref.position) for ref in refs if ref and ref.position is not None)
        return next((step for step in steps if step and step.op.name == op.name), None)

    def breakpoints_on(self, op: Op) -> list[Breakpoint]:
        return [breakpoint for breakpoint in self._stepper.breakpoints if breakpoint._selects(op)]

    def variables(self, depth: int) -> list[tuple[Variable, Ref | None]]:
        """A scope's own variables, with None for those not yet written. `depth` is a frame's index, or `ROOT`."""
        block = self.frames[max(depth, 0)].block
        scope = Scope(self._stepper, depth)
        return [
            (variable, scope._find(name))
            for name, variable in block.variables.items()
            if depth > 0 or (name in block.weights) == (depth == ROOT)
        ]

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

    def marks(self) -> Marks:
        """Each call looks only at the steps that are new since the last."""
        stepper, history = self._stepper, self._stepper.history
        armed = [breakpoint for breakpoint in stepper.breakpoints if breakpoint.enabled]
        if (key := (stepper.revision, armed)) != self._marks_key:
            self._marks, self._marks_key, self._marked_to = Marks(), key, 0
        marks = self._marks
        for step in history.journal[max(self._marked_to - history.journal_start, 0) :]:
            if step.left is None and any(breakpoint._selects(step.op) for breakpoint in armed):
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
