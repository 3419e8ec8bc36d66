"""The tasks, the channels, and who waits on what."""

from opstep.inspection import Inspector
from opstep.inspection.binding import Binding
from opstep.inspection.tasks import ChannelState, Task
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, Value, describe
from opstep.widgets.text import abridged, number, shortened
from opstep.widgets.views.base import Data, ListView

_SHOWN = 6
_STATES = {
    "next": ("next", "runs next"),
    "ready": ("ready", "is ready"),
    "woken": ("ready", "was woken"),
    "failed": ("failed", "failed"),
    "blocked": ("waiting", ""),
    "finished": ("done", "finished"),
    "left behind": ("waiting", "was left behind"),
}
"""For each state of a task, the state of an op that looks the same, and the words for it."""


class ChannelsView(ListView):
    name = "channels"

    def render(self) -> Data:
        tasks = self.seen.tasks.all()
        left = [task for task in tasks if task.state != "finished"]
        finished = [task for task in tasks if task.state == "finished"]
        self._stuck = self.seen.ops.next() is None and not self.session.done
        entries: list[Task | ChannelState] = [*left, *self.seen.tasks.channels(), *finished]
        deadlock = "Deadlock: every task that is left waits on a channel." if self._stuck else ""
        return {**self.window(entries, self._row, ""), "deadlock": deadlock}

    def _row(self, entry: Task | ChannelState) -> Data:
        return self._task(entry) if isinstance(entry, Task) else self._channel(entry)

    def _task(self, task: Task) -> Data:
        state, doing = _STATES[task.state]
        if task.state == "blocked" and self._stuck:
            state = "failed"
        elif task.state == "woken" and task.number == self.seen.tasks.current:
            state = "next"
        return {
            "task": task_label(self.seen, task.number),
            "number": task.number,
            "state": state,
            "doing": shortened(task.waits, 400) or doing,
            "op": task.op and task.op.name,
        }

    def _channel(self, channel: ChannelState) -> Data:
        waiters = [f"{task_label(self.seen, task)} waits to {wish}" for task, wish in channel.waiters[:_SHOWN]]
        if len(channel.waiters) > _SHOWN:
            waiters.append(f"{len(channel.waiters) - _SHOWN:,} more")
        return {
            "channel": channel.name,
            "type": shortened(str(channel.element), 200),
            "fill": f"{len(channel.held):,}/{channel.capacity:,}" if channel.capacity else "unbuffered",
            "held": list(map(message_text, channel.held[:_SHOWN])),
            "more": max(len(channel.held) - _SHOWN, 0),
            "free": max(min(channel.capacity, _SHOWN) - len(channel.held), 0),
            "closed": channel.closed,
            "waiters": ", ".join(waiters),
        }


def task_label(seen: Inspector, task: int) -> str:
    starter = seen.tasks.starter(task)
    return "main" if starter is None else f"{shortened(starter.name, 60, 'end')} #{task}"


def message_text(message: Binding) -> str:
    """A small value in full, and any other by its type."""
    return shortened(_spelled(message.read()) if message.is_kept else str(message), 100)


def _spelled(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({abridged(map(_spelled, value), _SHOWN)})"
    if not isinstance(value, Tensor) or len(value.shape) > 1 or value.size > 4:
        return describe(value)
    texts = [number(float(each), 4) if value.dtype in FLOATS else str(each) for each in value.numpy().flat]
    return f"[{', '.join(texts)}]" if value.shape else texts[0]
