"""The tasks of a run, and the channels between them."""

from typing import Literal, NamedTuple

from opstep.control.stepper import Stepper
from opstep.inspection.binding import Binding
from opstep.runtime.execution.channels import Channel
from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.values.tensor import Value


class Task(NamedTuple):
    number: int
    """The main task is 0."""
    state: Literal["next", "ready", "woken", "failed", "blocked", "finished", "left behind"]
    op: Op | None
    """The op that it waits at, or would run next."""
    waits: str = ""
    """What a blocked task waits for, in words."""


class ChannelState(NamedTuple):
    name: str
    element: Variable
    capacity: int
    held: list[Binding]
    """The oldest first."""
    closed: bool
    waiters: list[tuple[int, Literal["send", "receive"]]]
    """The tasks that wait on it, and for what."""


class Tasks:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    @property
    def count(self) -> int:
        """How many have started."""
        return len(self._stepper.state.tasks)

    @property
    def current(self) -> int:
        """That of the next op, or the main one."""
        return self._stepper.task

    def starter(self, task: int) -> Op | None:
        """The op that started a task. The main task has none."""
        opener = self._stepper.state.tasks[task][0].opener
        return None if opener is None else opener.op

    def all(self) -> list[Task]:
        state = self._stepper.state
        first_choices = {choice[0]: choice for choice in reversed(list(self._stepper.choices()))}
        tasks = []
        for number, frames in enumerate(state.tasks):
            if number in state.traffic.blocked:
                tasks.append(Task(number, "blocked", state.traffic.blocked[number].op, self.waits(number)))
            elif number in first_choices:
                op = state.op_of(first_choices[number])
                tasks.append(Task(number, self._runnable(number, op), op))
            elif len(frames) == 1 and not frames[0].ready:
                tasks.append(Task(number, "finished", None))
            else:
                tasks.append(Task(number, "left behind", None))
        return tasks

    def blocked_ops(self) -> list[Op]:
        return [blocked.op for blocked in self._stepper.state.traffic.blocked.values()]

    def waits(self, task: int) -> str:
        """What a task waits for, such as 'waits to send on "jobs"', or "" if it is not blocked."""
        blocked = self._stepper.state.traffic.blocked.get(task)
        return "" if blocked is None else str(blocked).removeprefix(f"{blocked.op} ")

    def channels(self) -> list[ChannelState]:
        return list(map(self._described, self._stepper.state.traffic.buffers))

    def channel(self, value: Value) -> ChannelState | None:
        """The state of the channel that a value is, if it is one."""
        if isinstance(value, Channel) and value in self._stepper.state.traffic.buffers:
            return self._described(value)
        return None

    def _runnable(self, task: int, op: Op) -> Literal["next", "ready", "woken", "failed"]:
        stop = self._stepper.stop
        if stop.reason == "error" and stop.op and stop.op.name == op.name and task == self._failing_task(op):
            return "failed"
        if task in self._stepper.state.traffic.woken:
            return "woken"
        return "next" if task == self.current else "ready"

    def _failing_task(self, op: Op) -> int | None:
        """Of the tasks that could run the op, the first in the queue."""
        state = self._stepper.state
        return next((choice[0] for choice in state.choices() if state.op_of(choice).name == op.name), None)

    def _described(self, channel: Channel) -> ChannelState:
        traffic = self._stepper.state.traffic
        waiters: list[tuple[int, Literal["send", "receive"]]] = [
            (task, "receive" if case.message is None else "send")
            for task, blocked in traffic.blocked.items()
            for case in blocked.cases
            if case.channel == channel
        ]
        held = [Binding(self._stepper, ref) for ref in traffic.buffers[channel]]
        return ChannelState(channel.name, channel.element, channel.capacity, held, channel in traffic.closed, waiters)
