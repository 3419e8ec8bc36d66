"""What ran inside a branch or a loop can be looked at after the run has left it."""

import numpy as np
import pytest

import opstep
from tests.real_models import model_feed, model_path
from tests.widgets import models

ALTERNATING = """
alternating (int64 trips, float[2] x) => (float[2] y) <bool go = {1}, int64 two = {2}> {
    ["loop"] y = Loop<body = body (int64 i, bool going, float[2] v) => (bool again, float[2] w) {
        again = Identity(going)
        rest = Mod(i, two)
        odd = Cast<to = 9>(rest)
        ["branch"] w = If<
            then_branch = yes () => (float[2] negated) { ["negate"] negated = Neg(v) },
            else_branch = no () => (float[2] doubled) { ["double"] doubled = Add(v, v) }>(odd)
    }>(trips, go, x)
}
"""


def alternating(trips=5, **options):
    return opstep.debug(models.parse(ALTERNATING), {"trips": trips, "x": np.float32([1, 3])}, **options)


def test_an_op_of_a_finished_loop_shows_its_values_time_and_backend_by_iteration(show):
    session = models.doubling()
    session.seek_iteration(3, "loop")
    session.backend = "onnxruntime"
    session.cont()
    user, end = show(session), session.position
    user.do("op", "select_op", name="double")
    assert user.see("op")["runs"].items() >= {"term": "Iteration", "first": 0, "last": 4, "number": 4}.items()
    assert not user.see("op")["reachable"] and user.states() == {"double": "done", "keep": "done"}
    for iteration, (position, value) in enumerate(session.writes("twice").items()):
        user.do("op", "show_run", number=iteration)
        op = user.see("op")
        assert np.float32(user.values()[0]).tolist() == value.tolist()
        assert eval(user.see("tensor")["tools"]["expression"], {"s": session}).tolist() == value.tolist()
        assert op["ran"].startswith(f"at step {position} in ")
        assert op["ran"].endswith("on numpy" if iteration < 3 else "on onnxruntime")
        assert user.see("graph")["remark"].startswith(f"Iteration {iteration} finished")
    assert "from 0 to 4" in user.attempt("op", "show_run", number=5) and session.position == end
    user.do("op", "show_run", number=1)
    user.do("op", "go_to_step", position=user.see("op")["step"])
    assert session.scope["twice"].numpy().tolist() == [4, 12] and user.see("op")["standing"] == "just ran"


@pytest.mark.parametrize("finish", [True, False])
def test_a_branch_in_a_loop_reads_the_values_of_the_iteration_that_it_ran_in(show, finish):
    session = alternating()
    session.cont() if finish else session.seek_iteration(4, "loop")
    user = show(session)
    user.do("op", "select_op", name="negate")
    assert user.see("op")["runs"].items() >= {"term": "Run", "number": 2, "remark": "in iteration 3"}.items()
    assert user.see("op")["reachable"] == (not finish)
    user.do("op", "select_operand", op="negate", name="v")
    assert user.values() == [["-4", "-12"]]
    user.do("op", "show_run", number=1)
    assert user.values() == [["2", "6"]] and not user.see("tensor")["slice"]["editable"]


def test_a_branch_that_was_not_taken_says_so_and_offers_no_way_there(show):
    session = alternating(1)
    session.cont()
    user = show(session)
    user.do("op", "select_op", name="negate")
    assert (user.see("op")["standing"], user.see("op")["reachable"]) == ("did not run", False)
    assert not user.see("tensor")["heading"]["awaited"]


def test_going_back_shows_no_run_that_is_still_to_come(show):
    session = alternating()
    session.cont()
    user = show(session)
    user.do("op", "select_op", name="double")
    user.do("op", "show_run", number=3)
    session.seek_iteration(1, "loop")
    assert (user.values(), user.see("op")["runs"]) == ([["2", "6"]], None)
    session.seek(0)
    assert "slice" not in user.see("tensor") and user.see("op")["reachable"]


def test_an_op_whose_records_history_has_let_go_says_so_and_is_found_again(show):
    nodes = "\n".join(f"v{i + 1} = Neg(v{i})" for i in range(700))
    model = models.parse(f"""g (float[2] x, bool c) => (float[2] v700) {{
        v0 = If<then_branch = a () => (float[2] p) {{ ["inner"] p = Add(x, x) }},
                else_branch = b () => (float[2] q) {{ q = Neg(x) }}>(c)
        {nodes} }}""")
    session = opstep.debug(model, {"x": np.float32([1, 3]), "c": True}, history_bytes=0)
    session.cont()
    user = show(session)
    user.do("op", "select_op", name="inner")
    assert user.see("op")["forgotten"] and user.see("op")["standing"].startswith("has not run since step")
    user.do("op", "go_to_last_run", name="inner")
    assert user.values() == [["2", "6"]]


def test_every_op_that_ran_in_silero_has_its_step_and_the_scope_finds_its_variables(show):
    session = opstep.debug(model_path("silero"), model_feed("silero"))
    session.cont()
    user = show(session)
    ran = [session.program.op(row.name) for row in session.profile().ops]
    inner = sorted((op for op in ran if op not in session.program.ops), key=lambda op: op.name)
    assert len(inner) > 50
    user.open("scope")
    for op in inner[::8]:
        user.do("op", "select_op", name=op.name)
        assert user.see("op")["ran"].endswith("on numpy") and all(row["written"] for row in user.see("op")["inputs"])
        user.do("scope", "filter", text=op.outputs[0])
        (row,) = [row for row in user.see("scope")["rows"] if row.get("name") == op.outputs[0]]
        user.do("scope", "select_variable", name=row["name"], depth=row["depth"], exit=row["exit"])
        (written,) = session.writes(op.outputs[0]).values()
        assert user.see("tensor")["slice"]["shape"] == list(written.shape)
