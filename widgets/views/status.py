"""The status line, with the session's notes and the reason why a click was refused."""

from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View


class StatusView(View):
    name = "status"
    _hidden: frozenset[str] = frozenset()

    def render(self) -> Data:
        stop = self.seen.stop
        # While a cell runs, the kernel does not hear the Pause button.
        running = "Running…" if self.workspace.runner.busy else "Running… Interrupt the kernel to pause."
        reason, message = ("running", running) if self.seen.running else (stop.reason, stop.message)
        notes = [shortened(note, 600) for note in self.session.notes if note not in self._hidden]
        return {
            "reason": reason,
            "message": shortened(message, 4000),
            "notes": notes[:20],
            "refusal": shortened(self.workspace.refusal, 2000),
        }

    def on_dismiss(self) -> None:
        """Any click clears the refusal."""

    def on_hide_notes(self) -> None:
        self._hidden = frozenset(self.session.notes)
