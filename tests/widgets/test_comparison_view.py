"""Two runs side by side: the three tensors, the rows, the plot and the marks in the graph."""

import numpy as np
import pytest

import opstep
from tests.widgets import models

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def with_a_wrong_negation():
    """Its "right" is off by 4 in one element, and by 1 in another."""
    session = models.diamond()
    session.set_op("right", function=lambda x: -x + np.float32([[0, 1, 0], [0, 0, -4]]))
    return session


def recorded():
    session = models.diamond()
    session.cont()
    return {name: np.asarray(session.scope[name]) for name in "abcy"}


def panes(user):
    shape = user.see("tensor")["slice"]["shape"]
    drawn = user.widget._tensor_stable["heat"]["panes"]
    return [np.frombuffer(pane["values"], "<f4").reshape(shape).tolist() for pane in drawn]


def at_cursor(user):
    return {pane["title"]: pane["value"] for pane in user.see("tensor")["slice"]["panes"]}


@pytest.mark.parametrize("reference", [models.diamond, recorded])
def test_each_paired_op_shows_this_run_the_reference_and_the_difference(show, reference):
    session, truth = with_a_wrong_negation(), recorded()
    opstep.compare(session, reference())
    session.seek(1)
    user = show(session)
    for name in "abcyy":  # The fetch op shows the output once more.
        user.press("step")
        ours = np.asarray(session.scope[name])
        assert panes(user) == [ours.tolist(), truth[name].tolist(), (ours - truth[name]).tolist()]
    user.do("tensor", "side_by_side", wanted=False)
    assert len(panes(user)) == 1


def test_the_cursor_goes_to_the_largest_difference_and_the_next_and_any_pane_has_its_numbers(show):
    session = with_a_wrong_negation()
    opstep.compare(session, models.diamond())
    user = show(session)
    user.do("findings", "show", number=0)
    user.do("tensor", "move", cursor=[0, 0])
    user.do("tensor", "find", wanted="difference")
    assert at_cursor(user) == {"This run": "-9", "Reference": "-5", "Difference": "-4"}
    user.do("tensor", "find", wanted="difference")
    assert at_cursor(user) == {"This run": "0", "Reference": "-1", "Difference": "1"}
    assert user.see("tensor")["slice"]["editable"]
    user.do("tensor", "pane", pane=2)
    assert user.values() == [["0", "1", "0"], ["0", "0", "-4"]] and not user.see("tensor")["slice"]["editable"]
    assert ["min", "-4", False] in user.see("tensor")["summary"]["figures"]


def test_a_torch_module_is_a_reference_like_any_other(show):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)).eval()
    session = opstep.debug(module, (torch.from_numpy(X),))
    tanh = next(op for op in session.program.ops if op.type == "Tanh")
    session.set_op(tanh, function=np.sin)
    opstep.compare(session, module)
    session.seek(0)
    session.run_to(tanh)
    session.step()
    expected = module[:2](torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(panes(show(session))[1], expected, rtol=1e-6)


def test_each_iteration_of_a_loop_is_beside_its_own_counterpart(show):
    session = models.doubling(3)
    session.set_op("double", function=lambda a, b: a + b + 1)
    opstep.compare(session, models.doubling(3))
    session.cont()
    user = show(session)
    user.do("op", "select_op", name="double")
    for iteration, (ours, theirs) in enumerate([([3, 7], [2, 6]), ([7, 15], [4, 12]), ([15, 31], [8, 24])]):
        user.do("op", "show_run", number=iteration)
        assert panes(user)[:2] == [ours, theirs]


def test_an_old_comparison_is_not_drawn_beside_a_run_that_has_changed(show):
    session = with_a_wrong_negation()
    opstep.compare(session, models.diamond())
    session.seek(1)
    user = show(session)
    session.set("x", X + 1)
    user.press("step")
    assert len(panes(user)) == 1 and user.see("graph")["compared"] == {}
    assert user.open("comparison")["stale"] and user.see("comparison")["total"] >= 4


def test_every_row_is_listed_sorts_either_way_and_leads_to_its_step(show):
    def listed():
        return [row["label"] for row in user.see("comparison")["rows"] if row["type"] != "feed"]

    session = with_a_wrong_negation()
    user = show(session)
    assert "comparison" in user.see("tabs")["absent"]
    result = opstep.compare(session, models.diamond())
    assert user.open("comparison")["total"] == len(result.rows) and listed()[0] == "right"
    user.do("comparison", "sort", column="step")
    assert listed() == ["left", "right", "join", "root"]
    user.do("comparison", "sort", column="error")
    errors = {row.op.name: row.error for row in result.rows if row.op.type != "feed"}
    assert [errors[name] for name in listed()] == sorted(errors.values(), reverse=True)
    user.do("comparison", "sort", column="error")
    assert listed()[0] == "left"
    points = user.widget._comparison_stable["points"][-4:]
    assert [(point["position"], point["suspect"]) for point in points] == [
        (2, False),
        (3, True),
        (4, False),
        (5, False),
    ]
    assert points[1]["introduced"] > 0 == points[2]["introduced"] and points[2]["inherited"] > 0
    user.do("comparison", "show", number=points[2]["number"])
    assert (session.position, user.see("op")["name"], len(panes(user))) == (4, "join", 3)


def test_the_plot_of_a_long_run_is_bounded_and_keeps_the_suspect(show):
    session = models.chain(1000)
    session.set_op("n701", function=lambda x: 2 * x)
    opstep.compare(session, models.chain(1000))
    user = show(session)
    assert user.open("comparison")["total"] >= 1000
    points = user.widget._comparison_stable["points"]
    assert len(points) <= 800 and [point["label"] for point in points if point["suspect"]] == ['Neg "n701"']


def test_the_graph_marks_the_suspect_and_the_ops_with_no_counterpart(show):
    session, reference = with_a_wrong_negation(), recorded()
    del reference["c"]
    opstep.compare(session, reference)
    user = show(session)
    names = {node["id"]: node["name"] for node in user.drawing()["nodes"]}
    marks = {names[id]: mark for id, mark in user.see("graph")["compared"].items()}
    assert marks == {"right": "suspect", "join": "unpaired"}
