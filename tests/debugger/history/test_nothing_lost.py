"""Going back and on again follows the record, and what was dropped can be brought back."""

import numpy as np
import pytest

import opstep
from opstep.runtime.ops import user_kernels
from tests.programs import diamond, nested, parse

DETOURS = {
    "out of turn": lambda session: session.step("right"),
    "another backend": lambda session: setattr(session, "backend", "torch:cpu"),
}


def edited(detour=lambda session: None):
    session = opstep.debug(*diamond())
    session.step()
    detour(session)
    session.run_to("join")
    session.set("b", [100, 200])
    session.cont()
    return session


@pytest.mark.parametrize("detour", DETOURS)
@pytest.mark.parametrize("move", ["cont", "step", "step_over"])
def test_going_on_follows_the_record(detour, move):
    session = edited(DETOURS[detour])
    session.seek(0)
    while not session.done:
        getattr(session, move)()
    assert session.outputs["y"].tolist() == [110, 240]


def test_the_next_op_and_the_backend_are_the_records():
    session = edited(lambda session: [detour(session) for detour in DETOURS.values()])
    assert session.seek(1).op.name == session.ready[0].name == "right"
    assert session.backend == "numpy"
    session.step()
    assert session.backend == "torch:cpu"
    session.seek(0)
    session.break_at("right")
    assert (session.cont().reason, session.position) == ("breakpoint", 1)


@pytest.mark.parametrize("detour", DETOURS)
def test_undo_brings_back_a_future_that_another_choice_dropped(detour):
    session = edited()
    session.seek(1)
    first = DETOURS[detour](session)
    last = session.cont()
    assert "dropped, with its 1 edit" in (first or last).message and session.outputs["y"].tolist() == [11, 42]
    assert "is back, with its 1 edit" in session.undo().message
    assert (session.position, session.backend) == (1, "numpy")
    session.cont()
    assert session.outputs["y"].tolist() == [110, 240]


def test_undo_brings_back_a_future_that_an_edit_dropped():
    session = edited()
    session.seek(1)
    session.set("x", [0, 0])
    outputs = []
    for _ in range(2):
        session.undo()
        session.cont()
        outputs.append(session.outputs["y"].tolist())
    assert outputs == [[110, 240], [11, 42]]
    with pytest.raises(opstep.Error, match="no edit to undo"):
        session.undo()


def test_a_new_kernel_leaves_the_record_only_at_its_own_op(monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    session = edited()
    session.seek(0)
    opstep.kernel("Add")(lambda a, b: a - b)
    session.cont()
    assert session.outputs["y"].tolist() == [90, 160]


def test_a_value_in_a_block_that_has_finished_is_reached():
    session = opstep.debug(*nested())
    session.cont()
    last = max(session.writes("wobble").items())
    assert session.seek_writer("wobble").op.name == "wobble" and session.position == last[0]
    np.testing.assert_array_equal(session.scope["wobble"], last[1])


def test_editing_a_weight_that_nothing_will_read_says_so():
    session = opstep.debug(*diamond())
    assert "already run" not in session.set("w", [1, 1]).message
    session.run_to("join")
    assert "Every op that reads it has already run" in session.set("w", [2, 2]).message


def test_a_refused_jump_leaves_the_stop_as_it_was():
    session = opstep.debug(*nested())
    stop = session.seek(4)
    with pytest.raises(opstep.Error, match="has 3 iterations"):
        session.seek_iteration(9, "loop")
    assert session.stop is stop and session.position == 4


@pytest.mark.parametrize(
    "arm", [lambda s: None, lambda s: s.break_at("look"), lambda s: s.watch("range", on="j", high=3)]
)
def test_a_restored_session_knows_why_it_stopped(arm, tmp_path):
    model = parse("g (int64[1] i) => (float[1] y) <float[2] w = {1, 2}> { j = Abs(i)  [look] y = Gather(w, j) }")
    session = opstep.debug(model, [7])
    arm(session)
    stop = session.cont()
    session.save(tmp_path / "saved")
    again = opstep.restore(tmp_path / "saved").stop
    assert stop.reason in ("error", "breakpoint", "watch")
    assert (again.reason, again.op.name, again.message) == (stop.reason, stop.op.name, stop.message)
    assert type(again.error) is type(stop.error)
