"""The widgets. Each carries some views to the browser: their data as traits, and clicks back as messages."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar

import anywidget
import traitlets

from opstep.runtime.errors import UsageError
from opstep.session import Session
from opstep.widgets import assets
from opstep.widgets.presenter import Presenter
from opstep.widgets.still import Still
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.calls_plot import CallsPlotView
from opstep.widgets.views.channels import ChannelsView
from opstep.widgets.views.feed_fetch import FeedFetchView
from opstep.widgets.views.findings import FindingsView
from opstep.widgets.views.graph import GraphView
from opstep.widgets.views.op import OpView
from opstep.widgets.views.profile import ProfileView
from opstep.widgets.views.queue import QueueView
from opstep.widgets.views.scope import ScopeView
from opstep.widgets.views.search import SearchView
from opstep.widgets.views.status import StatusView
from opstep.widgets.views.stops import StopsView
from opstep.widgets.views.tabs import TabsView
from opstep.widgets.views.tensor import TensorView
from opstep.widgets.views.toolbar import ToolbarView
from opstep.widgets.workspace import workspace_of


def _as_text(data: Data, widget: object) -> str:
    """ipywidgets goes through a dict item by item, several times, in the kernel and in the browser."""
    return json.dumps(data, separators=(",", ":"))


class Panel(anywidget.AnyWidget):
    _esm = assets.loader()
    _assets = traitlets.Dict(assets.bundle()).tag(sync=True)
    _kind = traitlets.Unicode().tag(sync=True)
    """Which arrangement of main.js to draw."""
    _still_id = traitlets.Unicode().tag(sync=True)
    _thread_updates = traitlets.Int().tag(sync=True)
    """Counts the updates that background threads have sent. The page says how many it has heard."""
    _views: ClassVar[tuple[type[View], ...]]

    def __init__(self, session: Session, *, tokenizer: Any = None) -> None:
        if not isinstance(session, Session):
            raise UsageError(f"A panel shows a session, as opstep.debug returns, not a {type(session).__name__}.")
        if tokenizer is not None:
            if not callable(getattr(tokenizer, "decode", None)):
                raise UsageError(f"A tokenizer has a method decode(ids), and a {type(tokenizer).__name__} does not.")
            workspace_of(session).tokenizer = tokenizer
        presenter = Presenter(session, (*self._views, StatusView), self._publish)
        self._presenter = weakref.ref(presenter)
        self._held: Presenter | None = presenter
        self._still = Still(has_graph=GraphView in self._views)
        self._from_threads: set[str] = set()
        """The traits that a background thread has ever changed."""
        traits = {f"_{name}": traitlets.Dict().tag(sync=True, to_json=_as_text) for name in presenter.views}
        traits |= {f"_{name}_stable": traitlets.Dict().tag(sync=True) for name in presenter.views}
        traitlets.HasTraits.add_traits(self, **traits)
        super().__init__(_kind=self._arrangement(), _still_id=self._still.id, layout={"width": "100%"})
        self.on_msg(self._receive)
        presenter.start()

    def close(self) -> None:
        """Take the panel off the page, and let go of the session."""
        if hasattr(self, "_held"):
            if presenter := self._presenter():
                presenter.stop()
            self._held = None
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        presenter = self._presenter()
        return f"<{type(self).__name__}, closed>" if presenter is None else repr(presenter.session)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """Where there is no kernel, as on GitHub, the picture shows in place of the widget."""
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        if presenter := self._presenter():
            svg = self._still.svg(presenter.session)
            self._still.show(presenter.session, svg)
            if svg is not None:
                data["image/svg+xml"] = svg
        return data, metadata

    def _arrangement(self) -> str:
        return self._views[0].name

    def _set_shown(self, shown: bool) -> None:
        """A page that is closed or reloaded says nothing, so pages are not counted: when one leaves, all are asked."""
        if presenter := self._presenter():
            presenter.set_watched(shown)
        if not shown:
            self.send({"roll_call": True})

    def _publish(self, views: Mapping[str, Data]) -> None:
        traits = {f"_{name}_stable": data.pop("stable") for name, data in views.items() if "stable" in data}
        traits |= {f"_{name}": data for name, data in views.items()}
        with self.hold_sync():
            if threading.current_thread() is not threading.main_thread():
                self._note_thread_update([name for name, data in traits.items() if getattr(self, name) != data])
            for name, data in traits.items():
                setattr(self, name, data)

    def _note_thread_update(self, changed: list[str]) -> None:
        if changed:
            self._from_threads = {*self._from_threads, *changed}
            self._thread_updates += 1

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        presenter = self._presenter()
        if presenter is None:
            return
        if "shown" in message:
            self._set_shown(message["shown"])
            return
        answer: Data = {"answered": message.get("ticket")}
        try:
            if "poll" in message:
                answer["pending"] = presenter.catch_up()
                if not answer["pending"]:
                    self._still.refresh(presenter.session)
            else:
                presenter.handle(message["view"], message["action"], message["args"])
        finally:
            if "poll" in message and message["heard"] != self._thread_updates:
                self.send_state(["_thread_updates", *self._from_threads])
            self.send(answer)


class Toolbar(Panel):
    """The buttons that move the run, the timeline, the backend menu and the status line."""

    _views = (ToolbarView,)


class Graph(Panel):
    """The program as a graph that follows the next op."""

    _views = (GraphView, SearchView)


class Queue(Panel):
    """The ready ops, in order. A click runs one out of turn."""

    _views = (QueueView,)


class Scope(Panel):
    """The variables of each scope."""

    _views = (ScopeView,)


class FeedFetch(Panel):
    """The feeds and fetches, with what was expected beside what was given."""

    _views = (FeedFetchView,)


class Breakpoints(Panel):
    """The breakpoints and watches."""

    _views = (StopsView,)


class Profile(Panel):
    """The time and bytes of the steps so far."""

    _views = (ProfileView,)


class Findings(Panel):
    """What the last analysis of the session found. A click goes there."""

    _views = (FindingsView,)


class Channels(Panel):
    """The tasks, the channels' buffers, and who waits on what."""

    _views = (ChannelsView,)


class Inspector(Panel):
    """The op and the tensor selected in any panel of the session, or else those of the last step."""

    _views = (OpView, CallsPlotView, TensorView)

    def _arrangement(self) -> str:
        return "inspector"


class Debugger(Panel):
    """All the panels in one."""

    _views = (ToolbarView, GraphView, SearchView, TabsView, *TabsView.pages, OpView, CallsPlotView, TensorView)

    def _arrangement(self) -> str:
        return "debugger"
