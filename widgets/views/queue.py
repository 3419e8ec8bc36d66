"""The ready queue."""

from opstep.runtime.errors import UsageError
from opstep.runtime.execution.state import RESUME, Choice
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
        choices = self.seen.choices(self._start + self._count)
        places = range(self.seen.choice_count())
        notable = {self.seen.next_op(), *self.seen.failed_ops()}
        return self.window(places, lambda place: self._row(choices[place], notable), f"No op is ready: {why}.")

    def on_run(self, name: str, task: int | None = None) -> None:
        with self.seen.reading():
            op = name if task is None else self.seen.ready_in(task, name)
        if op is None:
            raise UsageError(f'"{name}" is no longer ready in that task.')
        self.workspace.selection = None
        self.session.step(op)

    def _row(self, choice: Choice, notable: set[Op | None]) -> Data:
        seen, (task, index) = self.seen, choice
        op = seen.op_of(choice)
        remark = "its block has finished" if index == RESUME else "woken" if task in seen.traffic.woken else ""
        state = seen.status(op) if op in notable or len(seen.tasks) > 1 else "ready"
        row = {"name": op.name, "label": op_label(op), "type": op.type, "state": state, "remark": remark}
        if len(seen.tasks) == 1:
            return row
        state = state if task == seen.task else "ready"
        return {**row, "state": state, "task": task, "taskName": task_label(seen, task)}
