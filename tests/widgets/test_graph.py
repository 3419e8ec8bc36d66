"""The data behind the graph: findings, gradients, tasks, filters, colours, search, export and scale."""

import cProfile
import json
import random
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import opstep
from opstep.analysis.diagnose.diagnosis import Diagnosis
from opstep.analysis.findings import Finding
from opstep.inspection.results import store
from opstep.widgets import Graph
from opstep.widgets.still import static_svg
from opstep.widgets.text import duration
from opstep.widgets.workspace import workspace_of
from tests.real_models import model_feed, model_path
from tests.runtime.dialects.paddle.models import FIXTURES, cases
from tests.widgets import graph_models, models

SVG = "{http://www.w3.org/2000/svg}"


def named(user, entries):
    """Entries by node id, or a list of ids, with the nodes' names instead."""
    names = {node["id"]: node["name"] for node in user.drawing()["nodes"]}
    return {names[id]: entries[id] for id in entries} if isinstance(entries, dict) else {names[id] for id in entries}


def seen(user, key):
    user.drawing()
    return user.see("graph")[key]


def press(user, label):
    (chip,) = [chip for chip in seen(user, "offers") + seen(user, "filters") if chip["label"].startswith(label)]
    user.do("graph", chip["action"], **chip.get("args", {}))


def figures(user, measure):
    user.do("graph", "colour_by", measure=measure)
    return {name: text for name, (_, text) in named(user, seen(user, "heat")).items()}


def exported(user, format):
    user.drawing()
    user.do("graph", "export", format=format, ticket=1)
    text = user.see("graph")["file"]["text"]
    user.do("graph", "saved")
    assert user.see("graph")["file"] is None
    return text


def read_by_graphviz(dot):
    """In a process of its own: once Graphviz's libraries are loaded, starting the software GPU crashes."""
    script = """
import json, sys, pygraphviz
graph = pygraphviz.AGraph(string=json.load(sys.stdin))
print(json.dumps([len(graph.nodes()), len(graph.edges()), graph.draw(format="svg", prog="dot").decode()]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script], input=json.dumps(dot), text=True))


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.text]


def test_a_finding_marks_its_op_and_the_module_around_it_until_the_run_changes(show):
    session = graph_models.bad_root()
    user = show(session, Graph)
    workspace_of(session).finding = opstep.diagnose(session).findings[0]
    marks = named(user, seen(user, "findings"))
    assert {name: mark["badge"] for name, mark in marks.items()} == {"/net/layer.1/n4": "✕ nan"}
    user.do("graph", "overview")
    assert list(named(user, seen(user, "findings"))) == ["net/layer.1"]
    session.seek(1)
    session.set("x", np.float32([1, 2]))
    assert (seen(user, "findings"), seen(user, "lit")) == ({}, None)


def test_a_loop_shows_the_worst_finding_in_its_body(show):
    session = models.doubling()
    keep, double = (session.program.op(name) for name in ("keep", "double"))
    store(
        session,
        "diagnose",
        Diagnosis(
            None, [Finding("note", "inf", keep, "Harmless."), Finding("warning", "overflow", double, "Near.")], session
        ),
    )
    user = show(session, Graph)
    assert named(user, seen(user, "findings")) == {
        "loop": {"severity": "warning", "badge": "▲ overflow +1", "message": "Near."}
    }


def lit(user):
    path, edges = seen(user, "lit"), user.drawing()["edges"]
    return path and (named(user, path["nodes"]), {edges[index]["name"] for index in path["edges"]})


def test_explain_lights_its_path_at_once_and_it_can_be_put_out(show):
    session = models.diamond()
    user = show(session, Graph)
    session.step()
    session.step()
    session.set("a", np.full((2, 3), np.nan, np.float32))
    session.cont()
    assert [op.name for op in session.explain("y", (0, 0)).path] == ["join", "root"]
    assert lit(user) == ({"join", "root"}, {"c"})
    press(user, "Path")
    assert lit(user) is None
    session.explain("y", (0, 1))
    assert lit(user) is not None


def test_of_several_findings_the_selected_one_is_lit(show):
    session = models.diamond()
    paths = [tuple(map(session.program.op, [first, "join"])) for first in ("left", "right")]
    findings = [Finding("warning", "inf", path[0], "Infinite.", path=path) for path in paths]
    store(session, "diagnose", Diagnosis(None, findings, session))
    user = show(session, Graph)
    assert lit(user) is None
    workspace_of(session).finding = findings[1]
    assert lit(user) == ({"right", "join"}, {"b"})


def test_gradient_ops_and_their_forward_op_mark_and_lead_to_each_other(show):
    session = graph_models.with_gradients()
    user = show(session, Graph)
    user.click_node("pick", "root")
    gradients = [op.name for op in session.program.ops if op.name.startswith("root@GRAD")]
    assert named(user, seen(user, "paired")) == set(gradients) != set()
    press(user, "Gradient")
    assert named(user, [seen(user, "selected")]) == {gradients[0]}
    assert named(user, seen(user, "paired")) == {"root"}
    press(user, "Forward: Sqrt")
    assert named(user, [seen(user, "selected")]) == {"root"}


def test_a_deadlock_shows_who_waits_in_every_task(show):
    session = graph_models.deadlocked()
    user = show(session, Graph)
    assert session.cont().reason == "deadlock"
    assert {name for name, state in user.states().items() if state == "blocked"} == {"worker", "take"}
    assert user.node("results")["rows"] == [("results", "capacity 2")]
    user.do("search", "select_found", text="give")
    assert {name: user.states()[name] for name in ("squash", "give")} == {"squash": "done", "give": "blocked"}
    assert seen(user, "remark") == ""
    session.seek(0)
    assert "blocked" not in user.states().values()


def test_a_feed_shows_its_layout(show):
    b = opstep.Builder()
    b.fetch(b.op("Relu", b.feed("x", "float32", [1, 3, 2, 2], layout="NC4HW4")), "y")
    session = opstep.debug(b.build(), np.ones((1, 3, 2, 2), np.float32))
    user = show(session, Graph)
    session.cont()
    assert ("layout", "NC4HW4") in user.node("feed:x")["rows"]
    assert user.labels()["x"] == "1×3×2×2"


@pytest.mark.parametrize("name", ["legacy/control", "pir/control"])
def test_in_a_paddle_program_the_next_op_is_drawn_with_an_edge_from_each_writer(show, name):
    session = opstep.debug(FIXTURES / name, cases(FIXTURES / name)[1][0])
    user = show(session, Graph)
    while not session.done:
        op, frame = session.ready[0], session._stepper.frames[-1]
        if frame.ready:
            assert user.states()[op.name] == "next"
            carried = {name for edge in user.drawing()["edges"] for name in edge["name"].split(", ")}
            assert {name for name in op.inputs if name in frame.plan.writers} <= carried
        session.step()


def test_a_variable_that_a_paddle_loop_overwrites_enters_from_outside(show):
    model = FIXTURES / "legacy/control"
    session = opstep.debug(model, cases(model)[1][0])
    session.break_at(type="increment")
    counter = session.cont().op.inputs[0]
    user = show(session, Graph)
    assert user.node(counter)["id"].startswith("i")
    assert all(edge["points"][0][1] < edge["points"][-1][1] for edge in user.drawing()["edges"])


def test_only_what_feeds_or_follows_an_op(show):
    user = show(models.diamond(), Graph)
    user.click_node("pick", "left")
    press(user, "Only what follows")
    assert list(user.states()) == ["left", "join", "root", "fetch:y"]
    assert list(user.labels()) == ["a", "c", "y"]
    assert seen(user, "remark") == "The next op is hidden."
    press(user, "Only what feeds")
    assert list(user.states()) == ["feed:x", "left"]
    press(user, "What feeds left")
    assert len(user.states()) == 6
    press(user, "Only what feeds")
    user.do("search", "select_found", text="right")
    assert (len(user.states()), seen(user, "filters")) == (6, [])


def test_a_filter_keeps_the_modules_unfolded(show):
    user = show(models.layers(), Graph)
    user.click_node("unfold", "net/layer.1")
    user.do("search", "select_found", text="/net/layer.3/n5")
    press(user, "Only what feeds")
    names = list(user.states())
    assert "/net/layer.1/n0" in names and names[-1] == "/net/layer.3/n5"


def test_hiding_shape_arithmetic_keeps_what_becomes_data(show):
    user = show(graph_models.reshaping(), Graph)
    user.do("graph", "hide_shapes", hidden=True)
    assert list(user.states()) == ["feed:x", "reshape", "width", "cast", "divide", "fetch:y"]
    press(user, "No shape arithmetic")
    assert len(user.states()) == 8


def test_a_block_that_is_all_shape_arithmetic_draws_empty(show):
    model = models.parse("""
        sized (float[2] x, bool flag) => (int64[1] y) {
            y = If<then_branch = yes () => (int64[1] a) { ["measure"] a = Shape(x) },
                   else_branch = no () => (int64[1] b) { b = Shape(x) }>(flag)
        }""")
    session = opstep.debug(model, {"x": np.float32([1, 2]), "flag": True})
    user = show(session, Graph)
    user.do("graph", "hide_shapes", hidden=True)
    session.run_to("measure")
    assert (user.states(), seen(user, "remark")) == ({}, "The next op is hidden.")
    assert texts(static_svg(session)) == ["sized › If then_branch · step 3"]


def test_a_stop_at_a_hidden_op_brings_the_graph_near_and_the_button_shows_the_op(show):
    chain = models.chain_nodes([f"n{i}" for i in range(400)])
    session = models.session_of(
        [*chain, ("measure", "Shape", ["v399"], "size"), ("fit", "Reshape", ["v399", "size"], "y")]
    )
    user = show(session, Graph)
    user.do("graph", "hide_shapes", hidden=True)
    session.run_to("measure")
    assert user.states()["n399"] == "done" and "measure" not in user.states()
    assert named(user, [seen(user, "focus")]) == {"n399"} and seen(user, "remark") == "The next op is hidden."
    user.do("graph", "follow")
    assert (user.states()["measure"], seen(user, "filters")) == ("next", [])


def test_in_minilm_the_hidden_ops_are_those_that_write_a_few_integers(show):
    session = opstep.debug(model_path("minilm"), model_feed("minilm"))
    user = show(session, Graph)
    session.cont()
    user.do("graph", "hide_shapes", hidden=True)
    shown = user.widget._presenter().views["graph"]._folding.tree.shown
    results = [session.scope[op.outputs[0]] if op.type != "fetch" else None for op in session.program.ops]
    assert list(~shown) == [value is not None and value.dtype == np.int64 and value.size <= 4 for value in results]


def test_colours_by_time_memory_and_range_follow_the_position(show):
    session = models.diamond()
    user = show(session, Graph)
    assert (figures(user, "range"), seen(user, "legend")["note"]) == ({}, "No op in sight has a figure yet.")
    session.cont()
    assert figures(user, "time") == {row.name: duration(row.seconds) for row in session.profile().ops}
    assert figures(user, "memory")["join"] == "24 B"
    assert figures(user, "range") == {
        "feed:x": "5",
        "left": "8",
        "right": "5",
        "join": "40",
        "root": "40",
        "fetch:y": "40",
    }
    assert seen(user, "legend") == {"title": "Largest magnitude", "low": "5", "high": "40", "note": ""}
    shares = named(user, seen(user, "heat"))
    assert shares["right"][0] < shares["left"][0] < shares["join"][0] == 1
    session.seek(2)
    assert list(figures(user, "range")) == ["feed:x", "left"]
    session.set("a", np.full((2, 3), np.inf, np.float32))
    session.cont()
    assert figures(user, "range")["join"] == "not finite"
    assert (figures(user, ""), seen(user, "legend")) == ({}, None)


def test_a_module_and_a_loop_add_up_what_ran_inside(show):
    session = models.layers()
    user = show(session, Graph)
    session.cont()
    user.do("graph", "overview")
    assert figures(user, "memory")["net/layer.2"] == "320 B"
    session = models.doubling()
    user = show(session, Graph)
    session.cont()
    inside = [row.seconds for row in session.profile().ops if row.name in ("loop", "double", "keep")]
    assert figures(user, "time")["loop"] == duration(sum(inside))


def test_colours_by_error_come_from_compare(show):
    session, reference = models.diamond(), models.diamond()
    user = show(session, Graph)
    assert figures(user, "error") == {} and "opstep.compare" in seen(user, "legend")["note"]
    reference.cont()
    recorded = {name: np.asarray(reference.scope[name]) * (2 if name in "cy" else 1) for name in "abcy"}
    opstep.compare(session, recorded)
    assert figures(user, "error") == {"left": "0", "right": "0", "join": "0.5", "root": "0.5"}
    assert figures(user, "introduced") == {"left": "0", "right": "0", "join": "0.5", "root": "0"}


def test_colours_by_error_go_when_the_run_changes(show):
    session, reference = models.diamond(), models.diamond()
    user = show(session, Graph)
    session.cont()
    opstep.compare(session, reference)
    session.set("a", np.zeros((2, 3), np.float32))
    opstep.diagnose(session)  # New findings say nothing of the old comparison.
    assert figures(user, "error") == {} and "The run has changed" in seen(user, "legend")["note"]
    opstep.compare(session, reference)
    assert "join" in figures(user, "error") and seen(user, "legend")["note"] == ""


def test_a_tuple_on_an_edge_is_called_one(show):
    b = opstep.Builder()
    x = b.feed("x", "float32", [2])
    pairs = b.channel((("float32", [2]), ("float32", [2])), capacity=1, name="pairs")
    b.send(pairs, (x, x))
    b.fetch(b.recv(pairs)[0][1], "y")
    session = opstep.debug(b.build(), {"x": np.float32([1, 2])})
    session.cont()
    labels = set(show(session, Graph).labels().values())
    assert "tuple of 2" in labels and "sequence of 2" not in labels


def test_search_goes_by_module_into_blocks_and_ranks_among_many(show):
    def found(user, text):
        user.do("search", "find", text=text)
        return [entry["name"] for entry in user.see("search")["found"]], user.see("search")["total"]

    assert found(show(models.layers(), Graph), "LAYER.2 n39") == (["/net/layer.2/n39"], 1)
    assert found(show(models.doubling(), Graph), "twice") == (["twice"], 1)
    names = [*(f"negate{i}" for i in range(500)), "other", "neg"]
    nodes = [(name, "Neg" if name == "other" else "Abs", *rest) for name, _, *rest in models.chain_nodes(names)]
    user = show(models.session_of(nodes), Graph)
    assert found(user, "neg") == (["neg", "other", *names[:38]], 502)
    assert found(user, " ") == ([], 0)


@pytest.mark.parametrize(
    ("text", "first", "op", "variable"),
    [("mul", "Mul", "join", None), ("bias", "weight", "left", "bias"), ("c", "tensor", "join", "c")],
)
def test_search_finds_ops_weights_and_tensors(show, text, first, op, variable):
    session = models.diamond()
    user = show(session, Graph)
    user.do("search", "select_found", text=text)
    assert user.see("search")["found"][0]["type"] == first
    selection = workspace_of(session).selection
    assert (selection.op.name, selection.variable and selection.variable.name) == (op, variable)


def test_hostile_names_stay_text_in_the_exports(show):
    names = [*models.HOSTILE, "ends with\\", '\\N &lt; \\"', "<b>", "nul\0\x1b"]
    rows = [
        (name, name if i else "Neg", [f"{names[i - 1]}!" if i else "x"], f"{name}!") for i, name in enumerate(names)
    ]
    session = models.session_of(rows)
    user = show(session, Graph)
    wanted = {name.replace("\n", " ").replace("\0\x1b", "\ufffd\ufffd") for name in names if len(name) < 300}
    wanted.add("x" * 299 + "…")
    svg, dot = exported(user, "svg"), exported(user, "dot")
    assert wanted <= set(texts(svg))
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "g", "rect", "path", "text", "title"}
    nodes, edges, drawn = read_by_graphviz(dot)
    assert (nodes, edges) == (len(names) + 2, len(names) + 1)
    assert wanted <= set(texts(drawn))
    assert "注意力[0]*" in texts(static_svg(session)) and max(len(svg), len(dot)) < 20_000


def test_the_still_picture_is_the_part_of_the_view_around_the_focus(show):
    session = models.session_of(
        [(f"n{i}", "Abs" if i == 60 else "Neg", *rest) for i, (_, _, *rest) in enumerate(models.chain_nodes(range(70)))]
    )
    assert "feed" in texts(static_svg(session)) and "Abs" not in texts(static_svg(session))
    user = show(session, Graph)
    user.do("search", "select_found", text="abs")
    assert "Abs" in texts(static_svg(session)) and "feed" not in texts(static_svg(session))
    assert len(static_svg(session)) < 10_000 and {"Abs", "feed"} <= set(texts(exported(user, "svg")))


def test_states_that_are_kept_up_step_by_step_match_a_fresh_count(show):
    session, rng = graph_models.funnel(200), random.Random(0)
    user = show(session, Graph)
    session.cont()
    session.seek(0)
    for _ in range(60):
        if rng.random() < 0.2 and session.ready:
            session.step(rng.choice(session.ready))
        else:
            session.seek(min(max(session.position + rng.randint(-8, 16), 0), 204))
        states = seen(user, "states")
        picture = user.widget._presenter().views["graph"]._shown.picture
        waiting = np.array(session._stepper.frames[0].waiting)
        for owner, state in enumerate(states):
            own = waiting[picture.owners == owner]
            assert state.replace("next", "ready") == ("done" if max(own) < 0 else "ready" if 0 in own else "waiting")


def calls_in_steps(user, session):
    """How many functions the graph calls over 100 steps, which unfold several slices."""
    view, profile = user.widget._presenter().views["graph"], cProfile.Profile()
    user.widget._presenter().set_watched(False)
    for _ in range(100):
        session.step()
        profile.runcall(view.render)
        view._wanted.layout.result()
        assert len(view._wanted.picture.nodes) <= 150 and len(view._wanted.picture.edges) <= 400
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(("make", "size"), [(models.chain, 20_000), (models.fan, 10_000), (graph_models.funnel, 5_000)])
def test_a_step_in_a_huge_graph_takes_about_the_calls_of_one_in_a_small_graph(show, make, size):
    calls = []
    for session in (make(1_000), make(size)):
        session.break_at("n900")
        calls.append(calls_in_steps(show(session, Graph), session))
    assert calls[1] < 2 * calls[0]


def test_opening_and_searching_a_huge_graph_calls_no_function_for_each_op(show):
    session, profile = models.chain(20_000), cProfile.Profile(builtins=False)
    user = profile.runcall(show, session)
    profile.runcall(user.send, "search", "find", text="n1999")
    assert user.see("search")["total"] == 11
    assert max(entry.callcount for entry in profile.getstats()) < 10_000


def test_labels_and_the_count_of_steps_that_are_kept_up_match_a_fresh_view(show):
    session, rng = models.doubling(3), random.Random(0)
    user = show(session)
    for _ in range(80):
        user.press(rng.choice(["step", "step", "step", "back"]) if not session.done else "restart")
        fresh = show(session)
        assert user.labels() == fresh.labels()
        assert user.see("graph")["written"] == fresh.see("graph")["written"]
        assert user.see("toolbar")["extent"] == fresh.see("toolbar")["extent"]
        fresh.widget.close()
