"""Keeps a widget's views in step with its session, without flooding the browser or slowing the run."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opstep.inspection import Inspector
from opstep.runtime.errors import Error
from opstep.session import Session
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.tabs import TabsView
from opstep.widgets.workspace import workspace_of

_INTERVAL = 0.05
_HEAD_START = 0.03
"""The seconds that the page gets to paint the answer to a click, before the slow views follow."""
_log = logging.getLogger("opstep.widgets")


class Presenter:
    """Views are drawn with the session locked, on whichever thread asks, so they need no lock of their own."""

    def __init__(self, session: Session, views: Sequence[type[View]], publish: Callable[[Mapping[str, Data]], None]):
        self.session = session
        self._seen = Inspector(session)
        self._workspace = workspace_of(session)
        self.views = {view.name: view(session, self._seen, self._workspace, self.draw_soon) for view in views}
        self._publish = publish
        self._unsubscribe: Callable[[], None] | None = None
        self._watched = True
        self._handling = False
        self._due = 0.0
        self._timer: threading.Timer | None = None
        self._timer_lock = threading.Lock()

    def start(self) -> None:
        with self._seen.reading():
            self._workspace.notice(self._seen)
        self._unsubscribe = self._seen.subscribe(self._changed)
        self.draw()

    def stop(self) -> None:
        self.set_watched(False)
        if self._unsubscribe is not None:
            self._unsubscribe()
        self._unsubscribe = None
        self._cancel_timer()

    def set_watched(self, watched: bool) -> None:
        """Nothing is drawn for a widget that has left the page. A run ends when its last panel goes."""
        before, self._watched = self._watched, watched
        watchers = self._workspace.watchers
        if watched:
            watchers.add(self)
        elif self in watchers:
            watchers.remove(self)
            if not watchers:
                self._workspace.pause(self.session)
        if watched and not before:
            self.draw()

    def handle(self, view: str, action: str, arguments: Mapping[str, Any]) -> None:
        """Do what a click asks, and draw the result at once."""
        self._handling = True
        try:
            with self._workspace.refusing():
                getattr(self.views[view], f"on_{action}")(**arguments)
            self._seen.announce()
        except KeyboardInterrupt:
            self.session.pause()
        finally:
            self._handling = False
        if self.draw(hurried=True):
            time.sleep(_HEAD_START)
            self.draw()

    def draw(self, hurried: bool = False) -> bool:
        """In a hurry, a view with slow work ahead is only marked as pending. Returns whether one was."""
        with self._seen.reading():
            self._cancel_timer()
            if self._unsubscribe is None or not self._watched:
                return False
            start = time.monotonic()
            tabs = self.views.get(TabsView.name)
            data: dict[str, Data] = {}
            for name, view in self.views.items():
                hidden = isinstance(tabs, TabsView) and tabs.hides(view)
                data[name] = {"hidden": True} if hidden else _render(view, hurried)
            self._publish(data)
            end = time.monotonic()
            # However slow drawing is, a run gets most of the time.
            self._due = end + min(max(_INTERVAL, 4 * (end - start)), 0.5)
            return any("pending" in view for view in data.values())

    def catch_up(self) -> bool:
        """Draw what a timer has yet to. Returns whether background work is pending, so that more will come.

        During a run this does not wait for the session's lock, which a long op would keep.
        """
        workspace = self._workspace
        if workspace.runner.busy or workspace.diagnoser.busy or self._seen.running:
            return True
        pending = any(view.awaits_work() for view in self.views.values())
        self.draw()
        return pending or any(view.awaits_work() for view in self.views.values())

    def draw_soon(self) -> None:
        with self._timer_lock:
            if self._timer is None:
                # ipykernel holds a thread that has sent a message for seconds after it ends. The timer gives up its
                # reference as it fires, so that it does not keep a closed debugger alive.
                pending = [self.draw]
                self._timer = threading.Timer(max(self._due - time.monotonic(), 0), lambda: pending.pop()())
                self._timer.daemon = True
                self._timer.start()

    def _changed(self) -> None:
        self._workspace.runner.keep_pausing(self.session)
        self._workspace.notice(self._seen)
        if self._handling or not self._watched:
            return
        if time.monotonic() >= self._due:
            self.draw()
        else:
            self.draw_soon()

    def _cancel_timer(self) -> None:
        with self._timer_lock:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None


def _render(view: View, hurried: bool) -> Data:
    """A view that fails says so in its place, and the others go on."""
    try:
        return {"pending": True} if hurried and view.is_slow() else view.render()
    except KeyboardInterrupt:
        return {"failure": "Interrupted while a value was being computed again."}
    except Error as error:
        return {"failure": str(error)}
    except Exception as error:
        _log.debug("The %s view failed", view.name, exc_info=True)
        return {"failure": f"This panel failed: {error!r}"}
