"""The debugger that a session displays as, and how long that keeps the session alive.

ipywidgets keeps every widget until it is closed, and nobody has this one to close it. So it holds its session only
while it is on a page or on its way there, and it closes when the session is freed.
"""

import weakref
from typing import Any

from IPython.core.getipython import get_ipython

from opstep.inspection.runner import when_idle
from opstep.session import Session
from opstep.widgets.panels import Debugger


class _Display(Debugger):
    def __init__(self, session: Session) -> None:
        self._cells: dict[str, str] = {}
        """For each cell that shows this, the request that ran it."""
        super().__init__(session)

    def _set_shown(self, shown: bool) -> None:
        super()._set_shown(shown)
        self._held = self._presenter() if shown else None


_displays: weakref.WeakKeyDictionary[Session, _Display] = weakref.WeakKeyDictionary()


def display_of(session: Session) -> Debugger:
    if session not in _displays:
        _displays[session] = _Display(session)
        weakref.finalize(session, _close_safely, _displays[session]).atexit = False
    display = _displays[session]
    display._held = display._presenter()
    shell: Any = get_ipython()
    request = getattr(shell, "parent_header", None) or {}
    if cell := (request.get("metadata") or {}).get("cellId"):
        run = display._cells[cell] = request["header"]["msg_id"]
        _forget_earlier_runs(shell, cell, run)
    return display


def _forget_earlier_runs(shell: Any, cell: str, run: str) -> None:
    """IPython keeps the value of every run of a cell, as `Out[n]` and `_n`. A session may be gigabytes."""
    for session, display in list(_displays.items()):
        if display._cells.get(cell, run) == run:
            continue
        del display._cells[cell]
        if display._cells:
            continue
        if not display._shown:
            display._held = None
        results = shell.user_ns.get("_oh", {})
        for number in [number for number, result in results.items() if result is session]:
            del results[number]
            for names in (shell.user_ns, shell.user_ns_hidden):
                if names.get(f"_{number}") is session:
                    del names[f"_{number}"]


def _close_safely(display: _Display) -> None:
    """The garbage collector may strike in the middle of another widget's message."""
    if not when_idle(display.close):
        display.close()
