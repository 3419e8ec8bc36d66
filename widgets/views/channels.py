"""The tasks, the channels, and who waits on what."""

from opstep.inspection import Inspector
from opstep.runtime.execution.channels import Blocked, Channel
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, describe
from opstep.widgets.text import number, shortened
from opstep.widgets.views.base import Data, ListView

_SHOWN = 6


class ChannelsView(ListView):
    name = "channels"

    def render(self) -> Data:
        seen = self.seen
        # The first choice of each task. A task with none is blocked or has finished.
        self._next = {choice[0]: choice for choice in reversed(seen.choices())}
        self._stuck = not self._next and not self.session.done
        tasks = range(len(seen.tasks))
        left = [task for task in tasks if not self._has_finished(task)]
        entries: list[int | Channel] = [*left, *seen.traffic.buffers, *filter(self._has_finished, tasks)]
        deadlock = "Deadlock: every task that is left waits on a channel." if self._stuck else ""
        return {**self.window(entries, self._row, ""), "deadlock": deadlock}

    def _has_finished(self, task: int) -> bool:
        frames = self.seen.tasks[task]
        return len(frames) == 1 and not frames[0].ready

    def _row(self, entry: int | Channel) -> Data:
        return self._channel(entry) if isinstance(entry, Channel) else self._task(entry)

    def _task(self, task: int) -> Data:
        seen = self.seen
        op, state, doing = None, "done", "finished"
        if blocked := seen.traffic.blocked.get(task):
            op, state, doing = blocked.op, "failed" if self._stuck else "waiting", waiting_text(blocked)
        elif task in self._next:
            op, state = seen.op_of(self._next[task]), "next" if task == seen.task else "ready"
            doing = "was woken" if task in seen.traffic.woken else "runs next" if state == "next" else "is ready"
        elif not self._has_finished(task):
            state, doing = "waiting", "was left behind"
        return {"task": task_label(seen, task), "number": task, "state": state, "doing": doing, "op": op and op.name}

    def _channel(self, channel: Channel) -> Data:
        traffic = self.seen.traffic
        buffer = traffic.buffers[channel]
        waiters = [
            f"{task_label(self.seen, task)} waits to {'receive' if case.message is None else 'send'}"
            for task, blocked in traffic.blocked.items()
            for case in blocked.cases
            if case.channel == channel
        ]
        more = [f"{len(waiters) - _SHOWN:,} more"] * (len(waiters) > _SHOWN)
        return {
            "channel": channel.name,
            "type": shortened(str(channel.element), 200),
            "fill": f"{len(buffer):,}/{channel.capacity:,}" if channel.capacity else "unbuffered",
            "held": [message_text(self.seen, ref) for ref in buffer[:_SHOWN]],
            "free": max(min(channel.capacity, _SHOWN) - len(buffer), 0),
            "closed": channel in traffic.closed,
            "waiters": ", ".join(waiters[:_SHOWN] + more),
        }


def task_label(seen: Inspector, task: int) -> str:
    opener = seen.tasks[task][0].opener
    return "main" if opener is None else f"{shortened(opener.op.name, 60, 'end')} #{task}"


def waiting_text(blocked: Blocked) -> str:
    return shortened(str(blocked).removeprefix(f"{blocked.op} "), 400)


def message_text(seen: Inspector, ref: Ref) -> str:
    """A small value in full, and any other by its type."""
    return shortened(_spelled(seen.value(ref)) if seen.is_kept(ref) else str(ref), 100)


def _spelled(value: Value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value[:_SHOWN]))}{', …' * (len(value) > _SHOWN)})"
    if not isinstance(value, Tensor) or len(value.shape) > 1 or value.size > 4:
        return describe(value)
    texts = [number(float(each), 4) if value.dtype in FLOATS else str(each) for each in value.numpy().flat]
    return f"[{', '.join(texts)}]" if value.shape else texts[0]
