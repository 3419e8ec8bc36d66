"""The ready queue."""

from opstep.runtime.state import RESUME, Choice
from opstep.widgets.views.base import Data, ListView


class QueueView(ListView):
    name = "queue"

    def render(self) -> Data:
        return self.window(self.seen.choices(), self._row, "No op is ready: the run has finished.")

    def on_run(self, name: str) -> None:
        self.workspace.selection = None
        self.session.step(name)

    def _row(self, choice: Choice) -> Data:
        op = self.seen.op_of(choice)
        remark = "its block has finished" if choice[1] == RESUME else ""
        return {"name": op.name, "type": op.type, "state": self.seen.status(op), "remark": remark}
