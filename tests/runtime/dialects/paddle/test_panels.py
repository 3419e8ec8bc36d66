"""Paddle's programs in the notebook panels."""

from contextlib import closing

import pytest

import opstep
from opstep.widgets import Debugger
from tests.runtime.dialects.paddle.editing import copy_of
from tests.runtime.dialects.paddle.models import FIXTURES, cases
from tests.widgets.user import User


def test_the_op_panel_shows_slots_and_the_python_line():
    model = FIXTURES / "legacy/sequences"
    session = opstep.debug(model, cases(model)[0][0])
    session.break_at(type="crf_decoding")
    session.cont()
    with closing(Debugger(session)) as widget:
        op = User(widget).see("op")
        assert [label for label, _ in User(widget).node(op["name"])["rows"]] == ["Transition"]
    assert [(row["slot"], row["type"]) for row in op["inputs"]] == [
        ("Emission", "float32[12,5]"),
        ("Transition", "float32[7,5]"),
    ]
    assert op["source"]["place"].startswith("networks.py:")


@pytest.mark.parametrize("name", ["legacy/control", "pir/control"])
def test_every_step_through_branches_and_loops_is_shown(name):
    session = opstep.debug(FIXTURES / name, cases(FIXTURES / name)[1][0])
    with closing(Debugger(session)) as widget:
        user = User(widget)
        user.open("scope")
        while not session.done:
            assert session.step().reason != "error"
            assert all(user.see(view) for view in ("op", "tensor", "scope", "graph"))


@pytest.mark.parametrize("name", ["legacy/control", "pir/control"])
def test_a_program_without_weights_draws(name, tmp_path):
    folder = copy_of(name, tmp_path)
    (folder / "model.pdiparams").unlink()
    session = opstep.debug(folder, cases(FIXTURES / name)[0][0])
    with closing(Debugger(session)) as widget:
        user = User(widget)
        assert "feed:x" in user.states()
        assert "is missing" in session.cont().message
        assert user.states()[session.stop.op.name] == "failed"
        assert all(user.see(view) for view in ("op", "tensor", "status"))
