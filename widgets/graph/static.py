"""The graph as a still picture, for a notebook that is read without a kernel."""

from opstep.inspection import Inspector
from opstep.session import Session
from opstep.widgets.views.graph import GraphView, latest_view
from opstep.widgets.workspace import workspace_of

_MOST = (900, 520)


def static_svg(session: Session) -> str:
    """What the session's graph shows around the op in focus. Graphviz gets a second, and then it is a plain column."""
    seen = Inspector(session)
    with seen.reading():
        view = latest_view(session) or GraphView(session, seen, workspace_of(session), lambda: None)
        return view.svg(_MOST)
