"""Which of the debugger's lists is open. The others cost nothing."""

from opstep.inspection.structure import structure_of
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.channels import ChannelsView
from opstep.widgets.views.comparison import ComparisonView
from opstep.widgets.views.feed_fetch import FeedFetchView
from opstep.widgets.views.findings import FindingsView
from opstep.widgets.views.profile import ProfileView
from opstep.widgets.views.queue import QueueView
from opstep.widgets.views.scope import ScopeView
from opstep.widgets.views.stops import StopsView


class TabsView(View):
    name = "tabs"
    pages = (QueueView, ScopeView, FeedFetchView, StopsView, ProfileView, FindingsView, ComparisonView, ChannelsView)
    _open = QueueView.name
    _news: tuple[object, ...] = (False, False, False)

    def render(self) -> Data:
        """A tab comes forward when it has news: a deadlock, findings, or a feed that does not fit."""
        seen = self.seen
        latest = next(reversed(seen.results.values()), None)
        news = seen.stop.reason == "deadlock", latest if latest and latest.findings else None, bool(seen.feed.problems)
        for page, now, before in zip((ChannelsView, FindingsView, FeedFetchView), news, self._news, strict=True):
            if now and now is not before:
                self._open = page.name
        self._news = news
        present = {ComparisonView: seen.comparison, ChannelsView: structure_of(self.session.program.block).channel_ops}
        return {"open": self._open, "absent": [page.name for page, has_content in present.items() if not has_content]}

    def hides(self, view: View) -> bool:
        return isinstance(view, self.pages) and view.name != self._open

    def on_open(self, view: str) -> None:
        self._open = view
