"""A still picture of a panel, for a notebook that is read without the kernel that made it.

JupyterLab shows an error for a widget that it cannot find, whatever else the same output holds. So the picture is an
output of its own, just above, which the live widget hides and keeps up to date.
"""

import base64
import logging
import uuid
from html import escape

from IPython.core.getipython import get_ipython
from IPython.display import display, update_display

from opstep.inspection import Inspector
from opstep.session import Session
from opstep.widgets.text import shortened
from opstep.widgets.views.graph import GraphView, latest_view
from opstep.widgets.workspace import workspace_of

_MOST = (900, 520)
_HIDE_FALLBACK = (
    "<style>.jp-OutputArea-child:has(.opstep-still) + .jp-OutputArea-child"
    ":is(:has(.jp-RenderedSVG), :has(.jupyter-widgets):not(:has(.jupyter-widgets > *))) {display: none}</style>"
)
"""In place of the widget, the output below has JupyterLab's error or, in an exported page, an older picture."""


class Still:
    def __init__(self, has_graph: bool) -> None:
        self.id = uuid.uuid4().hex
        self._has_graph = has_graph
        self._shown: str | None = None

    def svg(self, session: Session) -> str | None:
        try:
            return static_svg(session) if self._has_graph else None
        except Exception:
            logging.getLogger("opstep.widgets").debug("The still picture failed", exc_info=True)
            return None

    def show(self, session: Session, svg: str | None) -> None:
        """Add the picture to the outputs of the cell that is running, if one is."""
        if hasattr(get_ipython(), "kernel"):
            self._shown = self._html(session, svg)
            display({"text/html": self._shown}, raw=True, display_id=self.id)  # type: ignore[no-untyped-call]

    def refresh(self, session: Session) -> None:
        if self._shown is not None and (html := self._html(session, self.svg(session))) != self._shown:
            self._shown = html
            update_display({"text/html": html}, raw=True, display_id=self.id)  # type: ignore[no-untyped-call]

    def _html(self, session: Session, svg: str | None) -> str:
        """An image, unlike SVG markup, shows in a notebook that is not trusted too."""
        source = "" if svg is None else f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        image = f'<img alt="The graph" src="{source}">' if source else ""
        state = escape(shortened(f"Step {session.position:,}. {session.stop.message}", 600))
        words = f"<p>{state}<br><i>This is a picture. Run the cell for the live debugger.</i></p>"
        classes = f"opstep-still opstep-still-{self.id} tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}">{_HIDE_FALLBACK}{image}{words}</div>'


def static_svg(session: Session) -> str:
    """What the session's graph shows around the op in focus. Graphviz gets a second, and then it is a plain column."""
    seen = Inspector(session)
    with seen.reading():
        view = latest_view(session) or GraphView(session, seen, workspace_of(session), lambda: None)
        return view.svg(_MOST)
