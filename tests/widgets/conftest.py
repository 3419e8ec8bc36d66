import pytest

from opstep.widgets import Debugger
from tests.widgets.user import User


@pytest.fixture
def show():
    """Makes a panel for a session, and a user in front of it."""
    widgets = []

    def show(session, panel=Debugger):
        widgets.append(panel(session))
        return User(widgets[-1])

    yield show
    for widget in widgets:
        widget.close()
