"""Where a session stands among its calls and their steps, and all that can be read from there."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from opstep.control import lookup
from opstep.control.gate import Gate, interrupts_call
from opstep.control.stop import Stop
from opstep.control.traps import Moment
from opstep.history.calls import Calls
from opstep.history.edits import VariableEdit
from opstep.history.journal import History
from opstep.history.recall import Read, Recaller
from opstep.runtime.errors import FeedError, OpError, UsageError, listed
from opstep.runtime.execution.state import Choice, Frame, State, Step
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.values.device import HOST
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value, tensors_in


class Cursor:
    """The side of a stepper that changes nothing which a user could see. Whoever reads it holds `gate`."""

    stop: Stop

    def __init__(self, calls: Calls) -> None:
        self.gate, self.calls = Gate(), calls
        self.warnings: list[str] = []
        self._pause = False

    def _arrive(self) -> None:
        """Take up the call that has just become the present one."""
        self._recaller = Recaller(self.calls.history, weakly(self.poll), weakly(self._differs))
        self._unstepped = False
        """The call has run whole and the session is at its end, but `calls.history` has yet to get there."""
        self._twins: dict[tuple[Op, Choice], Op] = {}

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
        return Recaller(self.calls.open(number, self.poll), self._recaller.poll, self._recaller.differs)

    def choices(self) -> Iterator[Choice]:
        """What may run now, the next first. Where the recorded run took a step out of turn, that is the next."""
        recorded = self.history.script.choices.get(self.state.position)
        if recorded is None or recorded not in self.state.choices():
            return self.state.choices()
        return chain([recorded], (choice for choice in self.state.choices() if choice != recorded))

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

    def _catch_up(self) -> None:
        """Step the call that has run whole. After an interrupt, the next look goes on from where this one was."""
        history = self.calls.history
        with self.reading():
            try:
                while history.state.position < history.horizon and not history.state.done:
                    self.poll()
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

    def poll(self) -> None:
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


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """So that a session is in no cycle, and its tensors are freed as soon as it is dropped."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (bound := reference()) is not None:
            bound(*arguments)

    return call
