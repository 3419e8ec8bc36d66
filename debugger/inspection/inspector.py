"""The way in: where a run stands, and the parts that answer all other questions about it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from opstep.analysis.compare.counterparts import Counterpart
from opstep.analysis.compare.result import counterparts_of
from opstep.control.carry import guess_carry
from opstep.control.stop import Stop
from opstep.inspection.binding import Binding
from opstep.inspection.blocks import Blocks
from opstep.inspection.breakpoints import Breakpoints
from opstep.inspection.calls import Calls
from opstep.inspection.frames import Frames, Viewpoint
from opstep.inspection.ops import Ops
from opstep.inspection.own_ops import port_of
from opstep.inspection.results import Stored, results_of
from opstep.inspection.steps import Steps
from opstep.inspection.tasks import Tasks
from opstep.inspection.values import Values
from opstep.runtime.feeds.checking import Feed
from opstep.session import Session, stepper_of


class Inspector:
    """A read-only view of a session. Use it inside `with inspector.reading():`, so that a run holds still.

    A block may run many times, and in several tasks at once. `viewpoint` says whose ops and variables are meant.
    Without one, they are those of the blocks that are open.
    """

    def __init__(self, session: Session, viewpoint: Viewpoint | None = None) -> None:
        stepper = stepper_of(session)
        frames = Frames(stepper, viewpoint or Viewpoint())
        self._session, self._stepper = session, stepper
        self.blocks = Blocks(stepper, frames)
        self.ops = Ops(stepper, frames)
        self.values = Values(stepper, frames)
        self.breakpoints = Breakpoints(stepper)
        self.steps = Steps(stepper)
        self.tasks = Tasks(stepper)
        self.calls = Calls(stepper)

    def viewing(self, viewpoint: Viewpoint) -> Inspector:
        """An inspector that holds until the session moves."""
        return Inspector(self._session, viewpoint)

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
    def running(self) -> bool:
        return self._stepper.running

    @property
    def revision(self) -> int:
        """Goes up whenever recorded steps are thrown away."""
        return self._stepper.revision

    @property
    def run_mark(self) -> object:
        """Changes when the run does: by a restart, an edit or another order of steps."""
        return self._stepper.run_mark

    @property
    def call(self) -> int:
        """Which call of a stateful model this is, from 1."""
        return self._stepper.call

    @property
    def can_go_back(self) -> bool:
        return self.position > 0 or self.call > self._stepper.calls.first

    @property
    def can_go_on(self) -> bool:
        return not self._stepper.done or self.call < self._stepper.calls.last

    @property
    def can_undo(self) -> bool:
        """Whether there is an edit to take back, or a dropped future to bring back."""
        return bool(self._stepper.dropped) or self._stepper.calls.last_edit()[1] is not None

    @property
    def feed(self) -> Feed:
        return self._stepper.feed

    def guess_carry(self) -> dict[str, str]:
        return guess_carry(self._stepper.program)

    @property
    def results(self) -> dict[str, Stored]:
        """What each analysis last found, the latest last."""
        return results_of(self._session)

    @property
    def comparison(self) -> Stored | None:
        """The latest result that compares this run with another, op by op."""
        return next((stored for stored in reversed(self.results.values()) if stored.is_comparison), None)

    def is_current(self, stored: Stored) -> bool:
        """Whether the run is still the one that a result is about."""
        return stored.run_mark == self.run_mark

    def counterpart(self, binding: Binding) -> Counterpart | None:
        """The reference's side of a value, if the latest comparison is about this run and has paired the value."""
        stored = self.comparison
        if stored is None or not self.is_current(stored) or binding.written_at is None:
            return None
        if stored.result.call != self.call:
            return None
        step = self.steps.at(binding.written_at - 1)
        if step and (port := port_of(step.op)) and port.side == "fetch":
            return self.counterpart(step.inputs[0])
        return counterparts_of(stored.result).at(binding.written_at - 1, binding.name)
