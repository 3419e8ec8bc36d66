"""The one loop behind step, continue and seek, and the state that a session's commands share."""

from __future__ import annotations

import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import Any

from opstep.control import lookup
from opstep.control.breakpoints import BreakRule
from opstep.control.gate import Gate, interrupts_call
from opstep.control.stop import Stop
from opstep.control.traps import Moment, Rule
from opstep.control.watches import WatchRule
from opstep.history.call import Call
from opstep.history.calls import Calls
from opstep.history.edits import Edit, VariableEdit
from opstep.history.future import Future
from opstep.history.journal import History
from opstep.history.recall import Read, Recaller
from opstep.runtime.backends.base import Backend
from opstep.runtime.errors import FeedError, OpError, UsageError, listed
from opstep.runtime.execution.executor import compute
from opstep.runtime.execution.launch import GUESSED
from opstep.runtime.execution.state import RESUME, Choice, Deadlock, Frame, Setup, State, Step
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.user_kernels import user_kernels
from opstep.runtime.primitives.arrays import free_bytes
from opstep.runtime.primitives.buffers import POOL
from opstep.runtime.values.device import HOST
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value, tensors_in

_UPDATE_INTERVAL = 0.05
"""The seconds between two notices to the subscribers during a run."""
_MEMORY_RESERVE = 256 << 20
"""A loop that gathers outputs is paused when fewer bytes than this are free."""

_UNDOABLE = 100
"""So many dropped futures are kept."""

CLOSED = "The session is closed. Open another with opstep.debug."

Goal = Callable[[Step], bool]
"""Whether a run has got where it was going, given the step that it has just taken."""


class Stepper:
    """Whoever reads or changes this holds `gate`. Whoever moves or edits the run does so inside `command`."""

    def __init__(self, calls: Calls, setup: Setup) -> None:
        self.gate = Gate()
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
        self._pause = self._new_kernels = False
        self._lease: object = POOL.lease()
        self.begin(calls)

    def begin(self, calls: Calls) -> None:
        """Start on a run in which nothing is recorded beyond the start of the present call."""
        self.calls = calls
        self.warnings: list[str] = []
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
        self.calls.enter(number, self._poll)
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
        """Take up the call that has just become the present one."""
        self._recaller = Recaller(self.calls.history, _weakly(self._poll), _weakly(self._differs))
        self._unstepped = False
        """The call has run whole and the session is at its end, but `calls.history` has yet to get there."""
        self._twins: dict[tuple[Op, Choice], Op] = {}
        self._switched = False
        """The user has chosen another backend than the record's, at this position."""
        self.revision += 1
        self.unannounced = True
        """No stop has yet shown the user the next op, so a breakpoint on it has yet to fire."""

    @property
    def program(self) -> Program:
        return self.calls.program

    @property
    def call(self) -> int:
        return self.calls.present

    @property
    def history(self) -> History:
        """The present call's. If that has run whole, it is stepped now that somebody looks."""
        if self._unstepped:
            self._catch_up()
        return self.calls.history

    @property
    def recaller(self) -> Recaller:
        if self._unstepped:
            self._catch_up()
        return self._recaller

    @property
    def position(self) -> int:
        history = self.calls.history
        return history.horizon if self._unstepped else history.state.position

    @property
    def done(self) -> bool:
        return self._unstepped or self.state.done

    @property
    def state(self) -> State:
        return self.history.state

    @property
    def frames(self) -> list[Frame]:
        """The blocks that are open around the next op: the main one, then those of its task."""
        tasks = self.history.state.tasks
        return tasks[0] if len(tasks) == 1 or not (task := self.task) else [tasks[0][0], *tasks[task]]

    @property
    def task(self) -> int:
        """That of the next op, or the main one."""
        return next(self.choices(), (0, 0))[0]

    @property
    def feed(self) -> Feed:
        """The feed, with the corrections made up to the present position."""
        feed = self.calls.feed
        for edit in self.calls.history.edits():
            if isinstance(edit, VariableEdit) and edit.feed and edit.position <= self.position:
                feed = feed.replacing(*edit.feed)
        return feed

    def outputs(self, *, on_device: bool = False) -> dict[str, Value]:
        """By name. With `on_device`, an output that its fetch op copied from a device is given as it is there."""
        if not self.done:
            raise UsageError(f"The run has not finished, so it has no outputs yet. {self.stop.message}")
        if self._unstepped:
            return self.calls.outputs_on_record()
        refs = [self.frames[0].refs[name] for name in self.program.block.outputs]
        for col, ref in enumerate(refs if on_device else ()):
            fetch = None if ref.position is None else self.history.recorded(ref.position)
            if fetch is not None and fetch.inputs[0].place != ref.place:
                refs[col] = fetch.inputs[0]
        return dict(zip((variable.name for variable in self.program.fetches), self.recaller.values(refs), strict=True))

    def steps(self, start: Moment, stop: Moment) -> Iterator[tuple[int, Step, Read]]:
        """The recorded steps between two moments, in any calls. The session does not move."""
        for number in range(max(start[0], self.calls.first), min(stop[0], self.calls.last) + 1):
            first = start[1] if number == start[0] else 0
            end = stop[1] if number == stop[0] else self.calls[number].horizon
            if first < end:
                yield from ((number, step, read) for step, read in self.recaller_of(number).steps(first, end))

    def recaller_of(self, number: int) -> Recaller:
        """The way to the steps and values of any recorded call."""
        if number == self.call:
            return self.recaller
        return Recaller(self.calls.open(number, self._poll), self._recaller.poll, self._recaller.differs)

    def choices(self) -> Iterator[Choice]:
        """What may run now, the next first. Where the recorded run took a step out of turn, that is the next."""
        recorded = self.history.script.choices.get(self.state.position)
        if recorded is None or recorded not in self.state.choices():
            return self.state.choices()
        return chain([recorded], (choice for choice in self.state.choices() if choice != recorded))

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

    def find_op(self, op: Op | str) -> Op:
        return lookup.find_op(self.program, self.frames, op)

    def next_op(self) -> Op | None:
        choice = next(self.choices(), None)
        return None if choice is None else self.state.op_of(choice)

    def ready(self) -> list[tuple[Op, Choice]]:
        """An op that several tasks could run is a copy for each but the first, so that `step` can tell them apart."""
        entries: dict[Op, Choice] = {}
        for choice in self.choices():
            op = self.state.op_of(choice)
            entries[self._twins.setdefault((op, choice), replace(op)) if op in entries else op] = choice
        return list(entries.items())

    def here(self, reason: str, lead: str = "") -> Stop:
        """A stop that says what comes next."""
        if self._unstepped:
            return Stop("done", None, "Finished.")
        op = self.next_op()
        if self.state.done:
            left = self.state.unfinished()
            finished = f"Finished, with tasks left behind: {left}." if left else "Finished."
            return Stop("done", None, f"{lead} {finished}".strip() if reason == "edit" else finished)
        if op is None:
            return Stop("deadlock", self.state.traffic.blocked[0].op, f"Deadlock: {self.state.unfinished()}.")
        frame = self.frames[-1]
        if frame.ready or frame.opener is None:
            what = str(op)
        elif frame.opener.control.repeats:
            what = f"the end of iteration {frame.iteration} of {op}"
        else:
            what = f"leaving {op}"
        where = f" in {self.state.task_name(self.task)}" if len(self.state.tasks) > 1 else ""
        return Stop(reason, op, f"{lead} Next: {what}{where}.".strip())

    def feed_stop(self) -> Stop | None:
        problems = "" if self.position else self.feed.problems
        return Stop("error", self.next_op(), problems, FeedError(problems)) if problems else None

    def pause(self) -> None:
        self._pause = True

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
        trap.on_change = _weakly(self._trap_changed)
        if isinstance(trap, BreakRule):
            self.breakpoints = [*self.breakpoints, trap]
        else:
            self.watches = [*self.watches, trap]

    @property
    def traps(self) -> list[BreakRule | WatchRule]:
        return [*self.breakpoints, *self.watches]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For looking at values, which may have to be recomputed. An interrupt is raised at a safe point."""
        with self.gate:
            paused, self._pause = self._pause, False
            try:
                with interrupts_call(self.pause):
                    yield
            finally:
                self._pause = self._pause or paused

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
            lead = [f"Call {self.call:,}."] if self.calls.last > 1 else []
            self.stop = replace(stop, message=" ".join([*lead, stop.message, *remarks]), call=self.call)
            self.notify()
            return self.stop

    def run(self, goal: Goal | None, first: Choice | None = None, *, travel: bool = False) -> Stop:
        """Step until `goal`, a breakpoint, a watch, a pause, a failure or the end.

        To `travel` is to follow the recorded future where there is one, past every breakpoint and watch.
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
        main, recall = state.tasks[0], self.recaller.values
        while main[0].ready or len(main) > 1:  # That is `not state.done`, without a call for every step.
            if state.position == history.horizon and first is None:
                step, values = compute(state, state.first_choice(), self.setup, recall)
                history.record(step, values, None)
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

    def _catch_up(self) -> None:
        """Step the call that has run whole. After an interrupt, the next look goes on from where this one was."""
        history = self.calls.history
        with self.reading():
            try:
                while history.state.position < history.horizon and not history.state.done:
                    self._poll()
                    history.redo(self._recaller.values)
            except OpError as error:
                self._unstepped, self.stop = False, Stop("error", error.op, str(error), error, self.call)
                self._warn(f"Call {self.call:,} ran in one piece, but fails when it is stepped. {error}")
            else:
                self._unstepped = False
                self._check_outputs()

    def _check_outputs(self) -> None:
        """At the end of a call that has run before: warn if its steps have given other outputs."""
        if recorded := self.calls.outputs_on_record():
            outputs = self.outputs()
            if differing := [name for name, value in recorded.items() if _differ(value, outputs[name])]:
                self._warn(
                    f"Call {self.call:,} was stepped again, and gave other bits for {listed(differing)} than at first. "
                    "The values shown in it may not be those that the later calls were given."
                )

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

    def _poll(self) -> None:
        if self._pause:
            raise KeyboardInterrupt

    def _differs(self, ref: Ref) -> None:
        self._warn(
            f'"{ref.name}" was evicted from history, and its op gave other bits when it ran again. '
            "The values shown for it and after it may not be those of the first run; raise history_bytes to keep them."
        )

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _differ(first: Value, second: Value) -> bool:
    """An output that was converted in order to be carried cannot be compared."""
    pairs = zip(tensors_in(first), tensors_in(second), strict=False)
    return any(
        a.shape != b.shape or HOST.fingerprint(a.numpy()) != HOST.fingerprint(b.numpy())
        for a, b in pairs
        if a.dtype == b.dtype
    )


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that a session is in no cycle, and its tensors are freed as soon as it is dropped."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (bound := reference()) is not None:
            bound(*arguments)

    return call


class _Superseded(BaseException):
    """Another thread's command took the session over."""
