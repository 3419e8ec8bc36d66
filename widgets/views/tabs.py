"""Which of the debugger's lists is open. The others cost nothing."""

from opstep.widgets.views.base import Data, View
from opstep.widgets.views.feed_fetch import FeedFetchView
from opstep.widgets.views.profile import ProfileView
from opstep.widgets.views.queue import QueueView
from opstep.widgets.views.scope import ScopeView
from opstep.widgets.views.stops import StopsView


class TabsView(View):
    name = "tabs"
    pages = (QueueView, ScopeView, FeedFetchView, StopsView, ProfileView)
    _open = QueueView.name
    _feed_was_bad = False

    def render(self) -> Data:
        bad = bool(self.seen.feed.problems)
        if bad and not self._feed_was_bad:
            self._open = FeedFetchView.name
        self._feed_was_bad = bad
        return {"open": self._open}

    def hides(self, view: View) -> bool:
        return isinstance(view, self.pages) and view.name != self._open

    def on_open(self, view: str) -> None:
        self._open = view
