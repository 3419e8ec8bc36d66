"""The debugger that a session displays as, and what becomes of it when its cell is run again.

ipywidgets keeps every widget until it is closed, and nobody has this one to close it. So it holds its session only
while it is on a page or on its way there, and it closes when the session is freed or no cell shows it any more.
"""

import weakref
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from opstep.inspection.runner import release, when_idle
from opstep.session import Session
from opstep.widgets.panels import Debugger
from opstep.widgets.workspace import workspace_of


class _Display(Debugger):
    def __init__(self, session: Session) -> None:
        self.cells: set[str] = set()
        """The ids of the cells that show this."""
        self._closing = weakref.finalize(session, _close_safely, self)
        self._closing.atexit = False
        super().__init__(session)

    def close(self) -> None:
        self._closing.detach()
        super().close()

    def redraw(self) -> None:
        if presenter := self._presenter():
            presenter.draw_soon()

    def hold(self, held: bool) -> None:
        self._held = self._presenter() if held else None

    def _set_shown(self, shown: bool) -> None:
        super()._set_shown(shown)
        self.hold(shown)


_displays: weakref.WeakKeyDictionary[Session, _Display] = weakref.WeakKeyDictionary()
_rerun: weakref.WeakSet[Session] = weakref.WeakSet()
"""The sessions that the cell which is running showed the last time."""


def display_of(session: Session) -> Debugger:
    if session not in _displays:
        _displays[session] = _Display(session)
    display = _displays[session]
    display.hold(True)
    shell: Any = get_ipython()
    request = getattr(shell, "parent_header", None) or {}
    if cell := (request.get("metadata") or {}).get("cellId"):
        display.cells.add(cell)
        shell.events.register("pre_run_cell", _before_cell)  # IPython registers a function once.
        shell.events.register("post_run_cell", _after_cell)
    return display


def _before_cell(info: ExecutionInfo) -> None:
    """The cell's output is gone, and with it the Pause button."""
    for session, display in list(_displays.items()):
        if info.cell_id in display.cells:
            display.cells.remove(info.cell_id)
            _rerun.add(session)
            if not display.cells:
                workspace_of(session).pause(session)


def _after_cell(result: ExecutionResult | None) -> None:
    """IPython keeps the value of every run of a cell in `Out`, and a session's history may be gigabytes."""
    while _rerun:
        session = _rerun.pop()
        if not _displays[session].cells:
            _displays.pop(session).close()  # First, since drawing would compute a dropped value again.
            release(session)
    for display in list(_displays.values()):
        display.redraw()  # The cell may have given a session's name, which the inspector shows, to another.


def _close_safely(display: _Display) -> None:
    """The garbage collector may strike in the middle of another widget's message."""
    if not when_idle(display.close):
        display.close()
