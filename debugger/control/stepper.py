"""The one loop behind step, continue and seek, and the state that a session's commands share."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from opstep.control.breakpoints import BreakRule
from opstep.control.cursor import Cursor, weakly
from opstep.control.gate import interrupts_call
from opstep.control.stop import Stop, call_lead
from opstep.control.traps import Rule
from opstep.control.watches import WatchRule
from opstep.history.call import Call
from opstep.history.calls import Calls
from opstep.history.edits import Edit
from opstep.history.future import Future
from opstep.runtime.backends.base import Backend
from opstep.runtime.errors import OpError, UsageError
from opstep.runtime.execution.executor import compute
from opstep.runtime.execution.launch import GUESSED
from opstep.runtime.execution.plain_steps import plain_steps
from opstep.runtime.execution.state import RESUME, Choice, Deadlock, Setup, Step
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Program
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.primitives.arrays import free_bytes
from opstep.runtime.primitives.buffers import POOL

_UPDATE_INTERVAL = 0.05
"""The seconds between two notices to the subscribers during a run."""
_MEMORY_RESERVE = 256 << 20
"""A loop that gathers outputs is paused when fewer bytes than this are free."""

_UNDOABLE = 100
"""So many dropped futures are kept."""

CLOSED = "The session is closed. Open another with opstep.debug."

Goal = Callable[[Step], bool]
"""Whether a run has got where it was going, given the step that it has just taken."""


class Stepper(Cursor):
    """Whoever reads or changes this holds `gate`. Whoever moves or edits the run does so inside `command`."""

    def __init__(self, calls: Calls, setup: Setup) -> None:
        super().__init__(calls)
        self.setup = setup
        """What runs the ops beyond the recorded run. Within it, `next_setup` says what does."""
        self.breakpoints: list[BreakRule] = []
        self.watches: list[WatchRule] = []
        self.subscribers: list[Callable[[], None]] = []
        self.running = self.closed = False
        self.revision = 0
        """Goes up whenever the positions that were recorded come to mean other steps."""
        self.run_mark = 0
        """Goes up whenever the run changes: by a restart, a further call, an edit or another order of steps."""
        self.remarks: list[str] = []
        """Sentences for the next stop's message."""
        self._commands = 0
        self._commanders: set[int] = set()
        self._new_kernels = False
        self._lease: object = POOL.lease()
        self.begin(calls)

    def begin(self, calls: Calls) -> None:
        """Start on a run in which nothing is recorded beyond the start of the present call."""
        self.calls = calls
        self.warnings = []
        self.dropped: list[Future] = []
        """The futures that Undo can bring back, the latest last."""
        self.run_mark += 1
        self._arrive()
        for trap in self.traps:
            trap.forget_from((self.call, 0))
        self.stop = replace(self.feed_stop() or self.here("start", "Ready."), call=self.call)

    def enter_call(self, number: int) -> None:
        """Go to the start of a recorded call."""
        follows = number == self.call + 1 and self.done
        for trap in self.traps:
            if follows:
                trap.begin_next_call((self.call, self.position), self.steps)
            else:
                trap.jump_to_call(number, self.steps)
        self.calls.enter(number, self.poll)
        self._arrive()

    def append_call(self, program: Program, feed: Feed, carry: Mapping[str, str]) -> None:
        """From the end of the present call, begin another in place of any that were recorded."""
        self.drop_future()
        for trap in self.traps:
            trap.begin_next_call((self.call, self.position), self.steps)
        self.calls.append(program, feed, carry, self.calls.history.state)
        self.run_mark += 1
        self._arrive()

    def _arrive(self) -> None:
        super()._arrive()
        self._switched = False
        """The user has chosen another backend than the record's, at this position."""
        self.revision += 1
        self.unannounced = True
        """No stop has yet shown the user the next op, so a breakpoint on it has yet to fire."""

    def next_setup(self) -> Setup:
        """What runs the next op: the record's, unless the user has chosen otherwise since coming back here."""
        history = self.calls.history
        if self.position >= history.horizon or self._switched:
            return self.setup
        recorded = history.script.setup(self.position)
        if self._new_kernels and (op := self.next_op()):
            key = op.domain, op.type
            if self.setup.kernels.get(key) is not recorded.kernels.get(key):
                return recorded._replace(kernels=self.setup.kernels)
        return recorded

    def switch_backend(self, backend: Backend) -> None:
        self._switched = False
        if self.position < self.calls.history.horizon and backend.name == self.next_setup().backend.name:
            return
        if backend.name != self.setup.backend.name:
            self.setup = self.setup._replace(backend=backend)
        self._switched = self.position < self.calls.history.horizon

    def release(self) -> None:
        """End any run, and drop the values that history keeps. They are computed again if they are asked for."""
        with self.gate:
            self._commands += 1
            self.calls.history.drop_values()
            self.calls.history.state.live.clear()
            if self.running:
                self.running, self.stop = False, replace(self.here("paused", "Paused."), call=self.call)
            self.notify()

    def close(self) -> None:
        """End any run, and give up the history for an empty one. No command is taken after this."""
        with self.gate:
            self._commands += 1
            self.begin(Calls(self.calls.options, self.program, self.calls.feed))
            self.running, self.closed, self._lease = False, True, None
            self.stop = Stop("paused", None, CLOSED)
            self.notify()

    def fork(self) -> Stepper:
        """An independent stepper at the same position, which shares the values so far."""
        with self.gate:
            self.require_open()
            twin = Stepper(self.calls.copy(), self.setup)
            twin.stop, twin.dropped = self.stop, self.dropped.copy()
            vars(twin).update(_unstepped=self._unstepped, _switched=self._switched, _new_kernels=self._new_kernels)
            twin.unannounced, twin.warnings = self.unannounced, self.warnings.copy()
            for trap in self.traps:
                twin.add(trap.copy())
            return twin

    def require_open(self) -> None:
        if self.closed:
            raise UsageError(CLOSED)

    def notify(self) -> None:
        for subscriber in self.subscribers.copy():
            subscriber()

    def add(self, trap: BreakRule | WatchRule) -> None:
        trap.on_change = weakly(self._trap_changed)
        if isinstance(trap, BreakRule):
            self.breakpoints = [*self.breakpoints, trap]
        else:
            self.watches = [*self.watches, trap]

    @property
    def traps(self) -> list[BreakRule | WatchRule]:
        return [*self.breakpoints, *self.watches]

    def command(self, action: Callable[[], Stop]) -> Stop:
        """Carry out a move or an edit. A run that another thread has under way ends first, between two ops."""
        thread = threading.get_ident()
        if thread in self._commanders:
            raise UsageError("A kernel or a predicate cannot move or edit the session that is calling it.")
        with self.gate, interrupts_call(self.pause):
            self.require_open()
            self._commanders.add(thread)
            self._commands += 1
            self._pause, took_over = False, self.running
            try:
                stop = action()
            except _Superseded:
                return Stop("paused", self.next_op(), "Paused by another command.", call=self.call)
            except KeyboardInterrupt:
                stop = self.here("paused", "Paused.")
            except Deadlock:
                stop = self.here("deadlock")
            except OpError as error:
                stop = self._failed(error)
            except BaseException:
                self.remarks = []
                if took_over:  # The command was refused, but the run that it took over from has ended.
                    self.stop = replace(self.here("paused", "Paused."), call=self.call)
                if self.running:
                    self.running = False
                    self.notify()
                raise
            finally:
                self._commanders.discard(thread)
            remarks, self.remarks, self.running = self.remarks, [], False
            lead = [call_lead(self.call)] if self.calls.last > 1 else []
            self.stop = replace(stop, message=" ".join([*lead, stop.message, *remarks]), call=self.call)
            self.notify()
            return self.stop

    def run(self, goal: Goal | None, first: Choice | None = None, *, travel: bool = False, spare: bool = False) -> Stop:
        """Step until `goal`, a breakpoint, a watch, a pause, a failure or the end.

        To `travel` is to follow the recorded future where there is one, past every breakpoint and watch. With
        `spare`, history does not keep the large results that are quick to compute again.
        """
        if stop := self.feed_stop():
            return stop
        history, gate, command = self.history, self.gate, self._commands
        state = history.state
        if self.unannounced and goal is None and (stop := self._breakpoint_stop()):
            self.unannounced = False
            return stop
        if self.setup.kernels is not user_kernels():
            self.setup = self.setup._replace(kernels=user_kernels())
            self._new_kernels = state.position < history.horizon
        self.running = True
        update = perf_counter() + _UPDATE_INTERVAL
        spare = spare and not self.subscribers  # A panel would look at every value, for its marks of NaN.
        main, recall = state.tasks[0], self.recaller.values
        setup, plain = None, plain_steps(state, self.setup)  # `setup` is that of the last new step.
        while main[0].ready or len(main) > 1:  # That is `not state.done`, without a call for every step.
            if setup is self.setup and (taken := next(plain)):
                step, value = taken
                history.record_plain(step, value, spare)
            elif state.position == history.horizon and first is None:
                step, values = compute(state, state.first_choice(), self.setup, recall)
                history.record(step, values, None, spare)
                if setup is not step.setup:
                    setup, plain = step.setup, plain_steps(state, step.setup)
            elif travel and state.position < history.horizon:
                step = history.redo(recall)
            else:
                step = self._step(first)
            first, self.unannounced = None, False
            if self.watches and (stop := self._watch_stop(step, travel)):
                self.unannounced = True
                return stop
            if goal is not None and goal(step):
                break
            if self.breakpoints and not travel and (stop := self._breakpoint_stop()):
                return stop
            if perf_counter() > update:
                if any(frame.gathered for frame in self.frames) and free_bytes(None) < _MEMORY_RESERVE:
                    return self.here(
                        "paused", "Paused, because the outputs that a loop gathers have filled the memory."
                    )
                self.notify()
                update = perf_counter() + _UPDATE_INTERVAL
            if gate.queue:
                gate.let_others_in()
                if self._commands != command:
                    raise _Superseded
            if self._pause:
                return self.here("paused", "Paused.")
        if state.done:
            self._check_outputs()
        return self.here("step")

    def run_whole(self) -> bool:
        """Go to the end of the call in one piece, if nothing concerns its steps. Returns whether it did."""
        if self._unstepped:
            return True
        if self.position or self.subscribers or self._switched or self._new_kernels:
            return False
        if any(trap.enabled for trap in self.traps) or any(watch.sees_every_step for watch in self.watches):
            return False
        if self.setup.kernels is user_kernels() and self.calls.run_whole(self.next_setup()):
            self._unstepped, self.unannounced = True, False
        return self._unstepped

    def seek(self, position: int) -> Stop:
        """Move within the present call, along the record."""
        if self._unstepped and position >= self.position:
            return self.here("step")
        if self.position == self.calls.history.horizon:
            self._new_kernels = False
        if position != self.position:
            self._switched = False
        self._unstepped = False
        self.history.approach(position)
        self.unannounced = False
        if self.state.position < position:
            return self.run(lambda step: step.position + 1 >= position, travel=True)
        return self.feed_stop() or self.here("step")

    def drop_future(self, cause: Edit | None = None) -> None:
        """Make the present the horizon, for the edit `cause` or for another way to go on. Undo reverses this."""
        calls, setup = self.calls, self.setup
        if self.position == calls.history.horizon and self.call == calls.last:
            self.discard_future()
            return
        self.setup = setup._replace(backend=self.next_setup().backend)
        call = calls[self.call]
        call = replace(call, script=call.script.until(call.horizon))
        later = self.discard_future()
        _, last_edit = calls.last_edit()
        future = Future(self.call, self.position, call, later, setup, last_edit, cause)
        self.dropped = [*self.dropped, future][-_UNDOABLE:]
        if future.contents:
            self.remarks.append(f"The recorded future was dropped{future.contents}. Undo brings it back.")

    def discard_future(self) -> list[Call]:
        """Make the present the horizon, for good. Returns the later calls."""
        if self.position < self.calls.history.horizon:
            self.history.drop_future()
            self.calls.set_token(None)
            self.revision += 1
        for trap in self.traps:
            trap.forget_from((self.call, self.position))
        if not self._unstepped:
            self.calls.whole_outputs = None
        self.run_mark += 1
        self._switched = self._new_kernels = False
        return self.calls.drop_later()

    def restore_future(self) -> None:
        """Bring back the future that was dropped last. The session stands where that happened."""
        future = self.dropped.pop()
        self.discard_future()
        self.history.take_future(future.call.script, future.call.horizon)
        self.calls.set_token(future.call.token)
        self.calls.restore_later(future.later)
        self.setup = future.setup

    def _step(self, choice: Choice | None) -> Step:
        """Take the recorded step if that is the one asked for, and else a new one in place of the recorded future."""
        history = self.history
        state, script, setup = history.state, history.script, self.next_setup()
        recorded = state.position < history.horizon
        choice = choice or script.choice(state)
        if recorded and choice == script.choice(state) and setup == script.setup(state.position):
            step = history.redo(self.recaller.values)
            for edit in script.edits.get(state.position, ()):
                self.remarks.append(f'The edit of "{edit.name}" at step {edit.position:,} applies again.')
            return step
        step, values = compute(state, choice, setup, self.recaller.values)
        if recorded:
            self.drop_future()
        history.record(step, values, None if choice == state.first_choice() else choice)
        return step

    def _watch_stop(self, step: Step, travel: bool) -> Stop | None:
        first = None
        for watch in self.watches:
            armed = watch.enabled and not travel
            if armed or watch.sees_every_step:
                stop = watch.stop(self.call, step, self.recaller.value)
                first = first or (stop if armed else None)
        return first

    def _breakpoint_stop(self) -> Stop | None:
        state = self.state
        if state.done or (choice := self.history.script.choice(state))[1] == RESUME or choice[0] in state.traffic.woken:
            return None
        op = state.op_of(choice)
        for breakpoint in self.breakpoints:
            if breakpoint.enabled and breakpoint.selects(op):
                inputs = [state.find(self.frames, name) for name in self.frames[-1].plan.reads[choice[1]]]
                if stop := breakpoint.stop(op, (self.call, state.position), inputs, self.recaller.value, self.steps):
                    return stop
        return None

    def _failed(self, error: OpError) -> Stop:
        cause = error.__cause__
        if isinstance(cause, MemoryError):
            traceback.clear_frames(cause.__traceback__)
            self.history.drop_values()
            POOL.release()
            self.remarks.append("The values that history kept were freed, so another try may succeed.")
        elif self.feed.guessed:
            self.remarks.append(GUESSED)
        inputs = () if error.op is None else error.op.inputs
        for edit in self.history.edits():
            if edit.position <= self.state.position and edit.name in inputs:
                self.remarks.append(f'"{edit.name}" was edited at step {edit.position:,}; undo() restores it.')
        return Stop("error", error.op, str(error), error)

    def _trap_changed(self, trap: Rule[Any], removed: bool) -> None:
        with self.gate:
            if removed:
                self.breakpoints = [other for other in self.breakpoints if other is not trap]
                self.watches = [other for other in self.watches if other is not trap]
            self.notify()


class _Superseded(BaseException):
    """Another thread's command took the session over."""
