"""The ready queue."""

from opstep.inspection.ops import Ready
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.widgets.text import op_label
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.views.channels import task_label


class QueueView(ListView):
    name = "queue"
    _count = 9
    """Every row moves at each step, so none is spare. A taller pane asks for more."""

    def render(self) -> Data:
        why = "the run has finished" if self.session.done else "every task waits on a channel"
        queue = self.seen.ops.queue(self._start + self._count)
        places = range(self.seen.ops.queue_length())
        notable = {self.seen.ops.next(), *self.seen.ops.failed()}
        return self.window(places, lambda place: self._row(queue[place], notable), f"No op is ready: {why}.")

    def on_run(self, name: str, task: int | None = None) -> None:
        with self.seen.reading():
            op = name if task is None else self.seen.ops.ready_in(task, name)
        if op is None:
            raise UsageError(f'"{name}" is no longer ready in that task.')
        self.workspace.selection = None
        self.session.step(op)

    def _row(self, entry: Ready, notable: set[Op | None]) -> Data:
        seen, op, task = self.seen, entry.op, entry.task
        remark = "woken" if entry.woken else ""
        if entry.resumes:
            remark = "its block has finished"
        state = seen.ops.status(op) if op in notable or seen.tasks.count > 1 else "ready"
        if state == "failed":
            remark = "failed"
        row = {"name": op.name, "label": op_label(op), "type": op.type, "state": state, "remark": remark}
        if seen.tasks.count == 1:
            return row
        state = state if task == seen.tasks.current else "ready"
        return {**row, "state": state, "task": task, "taskName": task_label(seen, task)}
