"""Where a run stands, what could run next, and what analyses have found."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice

from opstep.analysis.compare.result import Row
from opstep.analysis.findings import Finding
from opstep.control.breakpoints import BreakRule
from opstep.control.carry import guess_carry
from opstep.control.stop import Stop
from opstep.history.edits import Edit
from opstep.inspection.results import Stored, results_of
from opstep.runtime.execution.channels import Traffic
from opstep.runtime.execution.state import Choice, Frame, Step
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Op
from opstep.session import Session, stepper_of


class RunInspector:
    def __init__(self, session: Session) -> None:
        self._session, self._stepper = weakref.ref(session), stepper_of(session)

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
    def breakpoints(self) -> list[BreakRule]:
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
        return self._stepper.run_mark

    @property
    def results(self) -> dict[str, Stored]:
        """What each analysis last found, the latest last."""
        session = self._session()
        return {} if session is None else results_of(session)

    @property
    def findings(self) -> Sequence[Finding]:
        """Those of the latest analysis."""
        return next(reversed(self.results.values())).findings if self.results else ()

    @property
    def analysed(self) -> bool:
        """Whether an analysis has given this run its findings, even if they are none."""
        return bool(self.results)

    @property
    def explained(self) -> Finding | None:
        """The answer of `explain`, until another analysis replaces it."""
        return self.findings[0] if next(reversed(self.results), None) == "explain" else None

    @property
    def compared(self) -> Sequence[Row]:
        """The rows of the latest comparison."""
        results = (stored.result for stored in reversed(self.results.values()))
        return next((result.rows for result in results if hasattr(result, "rows")), ())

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

    @property
    def journal_start(self) -> int:
        return self._stepper.history.journal_start

    def recorded(self, position: int) -> Step | None:
        return self._stepper.history.recorded(position)

    def guess_carry(self) -> dict[str, str]:
        return guess_carry(self._stepper.program)

    def op(self, name: str) -> Op:
        return self._stepper.find_op(name)

    def next_op(self) -> Op | None:
        return self._stepper.next_op()

    def last_op(self) -> Op | None:
        step = self._stepper.history.recorded(self.position - 1)
        return None if step is None else step.op

    def ready_in(self, task: int, name: str) -> Op | None:
        """The op to give to `Session.step` so that it runs in this task."""
        return next((op for op, choice in self._stepper.ready() if choice[0] == task and op.name == name), None)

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
