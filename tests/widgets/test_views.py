import gc
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import opstep
from opstep import widgets
from opstep.widgets.display import display_of
from opstep.widgets.views.queue import QueueView
from tests.real_models import model_feed, model_path
from tests.widgets import models
from tests.widgets.user import User, wait_until


def test_a_step_restyles_the_graph_and_fills_in_shapes_without_a_new_layout(show):
    user = show(models.diamond())
    serial = user.drawing()["serial"]
    assert user.labels()["a"] == ""
    assert user.node("left")["rows"] == [("bias", "= [1, 2, 3]")]
    user.press("step")
    assert list(user.states().values()) == ["done", "next", "ready", "waiting", "waiting", "waiting"]
    user.press("step")
    assert user.labels()["a"] == "2×3"
    assert user.drawing()["serial"] == serial
    assert user.values() == [["1", "3", "5"], ["4", "6", "8"]]


def test_the_graph_follows_the_run_into_folded_modules(show):
    session = models.layers()
    user = show(session)
    assert user.node("net/layer.4")["kind"] == "group"
    session.run_to("/net/layer.4/n7")
    assert user.states()["/net/layer.4/n7"] == "next"
    assert user.states()["net/layer.1"] == "done"
    assert [crumb["label"] for crumb in user.see("graph")["crumbs"]][1:] == ["net", "layer.4"]
    cluster = next(cluster for cluster in user.drawing()["clusters"] if cluster["title"] == "layer.4")
    user.do("graph", "fold", id=cluster["id"], drawing=user.drawing()["serial"])
    assert user.states()["net/layer.4"] == "next"
    assert user.see("graph")["progress"][cluster["id"]] == 7 / 40


def test_the_graph_shows_the_running_block_with_a_way_back_out(show):
    session = models.doubling()
    user = show(session)
    session.run_to("double")
    assert user.states() == {"double": "next", "keep": "ready"}
    user.do("graph", "go", **user.see("graph")["crumbs"][0]["to"])
    assert user.states()["loop"] == "running"
    user.press("step")
    user.press("step")
    assert user.states() == {"double": "done", "keep": "done"}
    assert [(row["name"], row["remark"]) for row in user.see("queue")["rows"]] == [("loop", "its block has finished")]


def test_a_block_can_be_looked_at_before_it_runs(show):
    session = models.doubling()
    user = show(session)
    user.do("op", "show_block", name="loop", role="body")
    user.click_node("toggle_breakpoint", "keep")
    assert user.see("graph")["remark"] == "This block is not running."
    user.press("continue")
    assert session.ready[0].name == "keep"


def test_the_queue_runs_an_op_out_of_turn_and_a_waiting_op_says_what_for(show):
    user = show(models.diamond())
    user.press("step")
    assert [row["name"] for row in user.see("queue")["rows"]] == ["left", "right"]
    user.do("queue", "run", name="right")
    user.click_node("pick", "join")
    assert user.see("op")["waits"] == [{"name": "left", "type": "Add"}]
    assert 'waits for "left"' in user.attempt("queue", "run", name="join")


def test_long_lists_send_only_a_window(show):
    user = show(models.fan(10_000))
    user.press("step")
    user.do("queue", "scroll", start=7000, count=20)
    queue = user.see("queue")
    assert (queue["total"], queue["start"], len(queue["rows"]), queue["rows"][0]["name"]) == (10_000, 7000, 20, "n7000")
    assert len(user.open("scope")["rows"]) < 50


def test_the_scope_lists_the_chain_with_unwritten_variables_and_a_filter(show):
    session = models.doubling()
    session.run_to("keep")
    user = show(session, widgets.Scope)
    rows = {row.get("name") or row["heading"]: row for row in user.see("scope")["rows"]}
    assert list(rows)[:2] == ['Loop "loop", iteration 0 (5)', "twice"]
    assert rows["twice"].items() >= {"type": "float32[2]", "place": "cpu", "bytes": "8 B", "range": "2 … 6"}.items()
    assert rows["again"]["range"] == "not written yet"
    user.do("scope", "filter", text="GO")
    assert [row.get("name") for row in user.see("scope")["rows"]] == [None, "going", None, "go"]


def test_separate_panels_share_the_selection(show):
    session = models.diamond()
    session.cont()
    graph, inspector = show(session, widgets.Graph), show(session, widgets.Inspector)
    edge = next(i for i, edge in enumerate(graph.drawing()["edges"]) if edge["name"] == "b")
    graph.do("graph", "pick_edge", id=edge, drawing=graph.drawing()["serial"])
    wait_until(lambda: inspector.widget._op["name"] == "right")
    inspector.do("tensor", "go_to_writer")
    assert session.position == 3


@pytest.mark.parametrize("text", ["[[1, 2, 3], [4, 5, 6]]", "file", "batch"])
def test_a_bad_feed_shows_and_can_be_corrected(show, text, tmp_path, monkeypatch):
    good = np.float32([[1, 2, 3], [4, 5, 6]])
    np.save(tmp_path / "x.npy", good)
    shell = type("Shell", (), {"user_ns": {"batch": {"x": good}}})
    monkeypatch.setattr(InteractiveShell, "_instance", shell)
    monkeypatch.setattr(InteractiveShell, "instance", lambda: shell)
    with pytest.warns(UserWarning, match="does not fit"):
        session = models.diamond({"x": np.zeros(4, np.float32)})
    user = show(session)
    port = user.see("feed_fetch")["ports"][0]
    assert (port["expected"], port["given"], port["problem"]) == ("float32[2,3]", "float32[4]", "the rank is 1, not 2")
    assert user.states()["feed:x"] == "failed"
    assert "rank is 1" in user.attempt("feed_fetch", "correct", col=0, text="[1]")
    user.do("feed_fetch", "correct", col=0, text=str(tmp_path / "x.npy") if text == "file" else text)
    user.press("continue")
    np.testing.assert_array_equal(session.outputs["y"], (good + np.float32([1, 2, 3])) * good)


def test_a_feed_card_takes_the_near_name_and_casts_a_dtype_but_never_loses_a_value(show):
    def remedies():
        return {port["name"]: port["remedy"] for port in user.see("feed_fetch")["ports"] if port["problem"]}

    feed = {"A": np.int32([1, 2]), "b": np.float32([10, 20]), "c": np.int32([100, 200])}
    with pytest.warns(UserWarning):
        session = opstep.debug(models.parse(models.THREE_FEEDS), feed)
    user = show(session)
    assert remedies() == {"a": 'Use "A" as float32', "b": "Cast to int64", "c": "Cast to float32"}
    for col in range(3):
        user.do("feed_fetch", "remedy", col=col)
    user.press("continue")
    assert session.outputs["y"].tolist() == [111, 222]
    with pytest.warns(UserWarning):
        session.restart({"a": [1, 2], "b": np.float32([0.5, 1]), "c": [1, 2]})
    assert remedies() == {"b": ""}


def test_replacing_feeds_in_mid_run_keeps_each_and_a_refused_one_moves_nothing(show):
    session = opstep.debug(models.parse(models.THREE_FEEDS), {"a": [0, 0], "b": [0, 0], "c": [0, 0]})
    user = show(session)
    user.press("step")
    assert "rank" in user.attempt("feed_fetch", "correct", col=0, text="[[1]]") and session.position == 1
    user.do("feed_fetch", "correct", col=1, text="[10, 20]")
    user.do("feed_fetch", "correct", col=0, text="[1, 2]")
    user.press("continue")
    assert session.outputs["y"].tolist() == [11, 22]


@pytest.mark.parametrize(
    ("words", "count", "breakpoints"),
    [("net.layer.1", 3, 1), ("LAYER.1 neg", 3, 1), ("net.*.n2", 2, 2), ("*/n2", 2, 1), ("n?g", 6, 1)],
)
def test_the_search_the_scope_and_breakpoints_take_the_same_words(show, words, count, breakpoints):
    session = models.layers(2, 3)
    user = show(session)
    user.do("search", "find", text=words)
    found = [session.program.op(entry["name"]) for entry in user.see("search")["found"]]
    assert len(found) == count
    user.open("scope")
    user.do("scope", "filter", text=words)
    assert {row["name"] for row in user.see("scope")["rows"][1:]} == {op.outputs[0] for op in found}
    user.do("stops", "add", kind="name", pattern=words, option="")
    assert len(session.breakpoints) == breakpoints
    assert [session.cont().op for _ in range(count + 1)] == [*found, None]
    user.do("stops", "add", kind="range", pattern=words, option="-0.5, 0.5")
    session.breakpoints[0].enabled = session.breakpoints[-1].enabled = False
    session.restart()
    assert session.cont().op is found[0]


def test_the_total_is_open_until_the_end_of_a_loop_has_been_recorded(show):
    def total():
        return user.see("toolbar")["extent"], user.see("toolbar")["open"]

    session = models.doubling(9)
    user = show(session)
    session.seek(20)
    session.seek(4)
    assert total() == (20, True)
    session.cont()
    end = session.position
    for position in (4, 0, end):
        session.seek(position)
        assert total() == (end, False)


def test_the_total_is_open_before_an_op_that_runs_by_its_definition(show):
    model = models.parse("g (float[2] x) => (float[2] y) { y = MeanVarianceNormalization<axes = [0]>(x) }")
    session = opstep.debug(model, np.float32([1, 2]))
    toolbar = show(session).see("toolbar")
    session.cont()
    assert toolbar["open"] and toolbar["extent"] < session.position


def test_a_refused_jump_leaves_the_status_as_it_was(show):
    session = models.doubling()
    session.run_to("keep")
    user = show(session)
    before = user.see("status")["message"], session.position
    assert "has 5 iterations" in user.attempt("toolbar", "iteration", name="loop", iteration=9)
    assert (user.see("status")["message"], session.position) == before


def test_undo_brings_back_a_dropped_future_and_steps_cross_between_calls(show):
    session = models.diamond()
    user = show(session)
    session.cont()
    session.seek(1)
    user.do("queue", "run", name="right")
    assert "undo" in user.see("toolbar")["enabled"]
    user.press("undo")
    assert user.see("toolbar")["recorded"] == 6 and "undo" not in user.see("toolbar")["enabled"]

    session = models.doubling(1)
    user = show(session)
    for command in ("continue", "feed_back", "back", "step"):
        assert command in user.see("toolbar")["enabled"]
        user.press(command)
    assert session.call == 2


def test_a_run_ends_when_the_last_panel_of_its_session_leaves_the_page(show):
    session = models.endless()
    toolbar, graph = show(session, widgets.Toolbar), show(session, widgets.Graph)
    for user in (toolbar, graph):
        user.widget._receive(None, {"shown": True}, [])
    toolbar.send("toolbar", "command", command="continue")
    graph.widget._receive(None, {"shown": False}, [])
    position = session.position
    wait_until(lambda: session.position > position + 100)
    toolbar.widget._receive(None, {"shown": False}, [])
    wait_until(lambda: session.stop.reason == "paused")


def test_selecting_a_feed_lights_its_path(show):
    user = show(models.diamond())
    user.open("feed_fetch")
    user.do("feed_fetch", "select", side="feed", col=0)
    assert set(user.see("graph")["lit"]["nodes"]) == {user.node(name)["id"] for name in ("feed:x", "left", "right")}


def test_a_failing_op_is_shown_with_its_inputs(show):
    session = models.diamond()
    user = show(session)
    session.run_to("join")
    session.set("a", np.float32([7, 8]), check=False)
    user.click_node("pick", "root")
    user.press("continue")
    assert user.states()["join"] == "failed"
    assert user.see("status")["reason"] == "error"
    assert (user.see("op")["name"], user.values()) == ("join", [["7", "8"]])


def test_breakpoints_and_watches_are_added_disabled_and_removed(show):
    session = models.diamond()
    user = show(session)
    user.open("stops")
    assert 'Did you mean "Mul"' in user.attempt("stops", "add", kind="type", pattern="Mull", option="")
    assert "two numbers" in user.attempt("stops", "add", kind="range", pattern="", option="3")
    user.do("stops", "add", kind="type", pattern="Neg", option="")
    user.do("stops", "add", kind="range", pattern="", option="-10,")
    first, second = user.see("stops")["rows"]
    user.do("stops", "enable", key=first["key"], enabled=False)
    assert user.see("graph")["breakpoints"] == {user.node("right")["id"]: "off"}
    user.press("continue")
    assert (session.stop.reason, user.see("op")["name"]) == ("watch", "join")
    user.do("stops", "enable", key=first["key"], enabled=True)
    user.do("stops", "remove", key=second["key"])
    user.press("reverse")
    assert (session.ready[0].name, session.watches) == ("right", [])


def test_a_breakpoint_by_click_is_on_that_op_alone(show):
    session = models.session_of(models.chain_nodes(["n*", "n1"]))
    user = show(session)
    user.click_node("toggle_breakpoint", "n*")
    assert list(user.see("graph")["breakpoints"]) == [user.node("n*")["id"]]
    user.click_node("toggle_breakpoint", "n*")
    assert session.breakpoints == []


def test_edits_and_non_finite_values_show_in_the_graph_and_on_the_timeline(show):
    session = models.diamond()
    user = show(session)
    session.seek(2)
    user.do("tensor", "edit", name="a", index=[1, 2], text="inf")
    session.break_at("root")
    user.press("continue")
    user.press("continue")
    marks = {mark["kind"]: mark["position"] for mark in user.see("toolbar")["marks"]}
    assert marks == {"edit": 2, "non-finite": 4, "breakpoint": 4}
    assert user.see("graph")["badges"] == {user.node("left")["id"]: "edited", user.node("join")["id"]: "NaN/Inf"}
    user.press("undo")
    assert (user.see("graph")["badges"], user.values()[1]) == ({}, ["4", "6", "8"])


def test_any_iteration_is_reached_and_a_variable_is_plotted_across_them(show):
    session = models.doubling()
    user = show(session)
    user.do("op", "iteration", name="loop", iteration=3)
    assert user.see("toolbar")["loops"][0]["iteration"] == 3
    user.press("step")
    assert user.values() == [["16", "48"]]
    user.do("tensor", "plot")
    course = user.see("tensor")["course"]
    assert np.float64(course["lines"]).tolist() == [[2, 4, 8, 16], [6, 12, 24, 48], [4, 8, 16, 32]]
    user.do("tensor", "seek", position=course["positions"][1])
    assert user.values() == [["4", "12"]]
    assert "has 5 iterations" in user.attempt("toolbar", "iteration", name="loop", iteration=9)


def test_an_edit_in_a_loop_shows_only_in_its_own_iteration(show):
    session = models.doubling()
    session.seek_iteration(1, "loop")
    session.set("v", [0, 0])
    user = show(session)
    assert user.see("graph")["badges"] == {user.node("v")["id"]: "edited"}
    session.seek_iteration(2)
    assert user.see("graph")["badges"] == {}


def test_outputs_are_fed_back(show):
    session = models.doubling(2)
    user = show(session)
    assert "feed_back" not in user.see("toolbar")["enabled"]
    for command in ("continue", "feed_back", "continue"):
        user.press(command)
    assert session.outputs["stateN"].tolist() == [16, 48]
    user.do("feed_fetch", "pair", fetch="stateN", feed="")
    assert "feed_back" not in user.see("toolbar")["enabled"]


def test_the_backend_is_switched_in_mid_run_and_each_op_says_where_it_ran(show):
    session = models.diamond()
    user = show(session)
    session.seek(2)
    user.do("toolbar", "list_backends")
    wait_until(lambda: user.see("toolbar")["backends"])
    assert "onnxruntime" in user.see("toolbar")["backends"]
    user.do("toolbar", "switch_backend", name="onnxruntime")
    user.press("step")
    assert user.see("op")["ran"].endswith("on onnxruntime")
    user.click_node("pick", "left")
    assert user.see("op")["ran"].endswith("on numpy")


def test_the_profile_adds_up_to_the_whole_by_op_type_module_and_backend(show):
    session = models.layers(2, 3)
    session.seek(4)
    session.backend = "onnxruntime"
    session.cont()
    user = show(session, widgets.Profile)
    ran_on = {row["name"]: row["backends"] for row in user.see("profile")["rows"]}
    assert (len(ran_on), ran_on["/net/layer.0/n2"], ran_on["/net/layer.1/n0"]) == (8, "numpy", "onnxruntime")
    for by, first in [("type", ("Neg", "6", "48 B")), ("backend", None), ("module", ("net", "6", "48 B"))]:
        user.do("profile", "arrange", by=by, order="bytes")
        rows = user.see("profile")["rows"]
        assert first in (None, (rows[0]["name"], rows[0]["calls"], rows[0]["bytes"]))
        assert sum(row["share"] for row in rows) == pytest.approx(1)
    user.do("profile", "enter", name="net")
    inside = user.see("profile")["rows"]
    assert {row["name"]: row["backends"] for row in inside} == {"layer.0": "numpy", "layer.1": "onnxruntime"}
    assert sum(row["share"] for row in inside) == pytest.approx(rows[0]["share"])


def test_minilm_attention_is_found_run_to_and_shown(show):
    session = opstep.debug(model_path("minilm"), model_feed("minilm"))
    user = show(session)
    user.do("search", "select_found", text="layer.1 softmax")
    user.do("tensor", "run_until_written")
    assert user.see("op")["standing"] == "just ran"
    attention = np.asarray(session.scope["/encoder/layer.1/attention/self/Softmax_output_0"])
    assert user.widget._tensor_stable["heat"]["panes"][0]["values"] == attention.tobytes()


def test_pause_stops_an_endless_run_and_updates_are_few(show):
    session = models.endless()
    user = show(session, widgets.Toolbar)
    updates = []
    user.widget.observe(updates.append, "_toolbar")
    start = time.monotonic()
    user.send("toolbar", "command", command="continue")
    wait_until(lambda: len(updates) >= 5)
    assert user.widget._toolbar["enabled"] == ["pause"]
    user.press("pause")
    assert session.stop.reason == "paused"
    for _ in range(300):
        session.step()
    wait_until(lambda: user.widget._toolbar["position"] == session.position)
    assert len(updates) <= 5 + 20 * (time.monotonic() - start)


def test_a_view_that_fails_says_so_and_the_others_go_on(show, monkeypatch):
    monkeypatch.setattr(QueueView, "render", lambda self: 1 / 0)
    user = show(models.diamond())
    user.press("step")
    assert "ZeroDivisionError" in user.widget._queue["failure"]
    assert user.see("toolbar")["position"] == 1


def test_a_panel_wants_a_session():
    with pytest.raises(opstep.Error, match="not a str"):
        widgets.Graph("model.onnx")


def test_a_display_that_has_left_the_page_frees_its_session_and_threads():
    def use():
        session = models.diamond()
        widget = display_of(session)
        assert session._repr_mimebundle_()[0]["text/plain"] == repr(session)
        widget._receive(None, {"shown": True}, [])
        User(widget).press("continue")
        return weakref.ref(session), widget

    session, widget = use()
    gc.collect()
    assert session() is not None
    widget._receive(None, {"shown": False}, [])
    wait_until(lambda: not any(isinstance(thread, threading.Timer) for thread in threading.enumerate()))
    gc.collect()
    assert session() is None and widget.comm is None


def test_showing_a_debugger_imports_no_other_backend():
    code = "import sys, tests.widgets.models as m; m.diamond()._repr_mimebundle_(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "opstep.widgets" in modules and not {"torch", "onnxruntime", "pygraphviz"} & set(modules)


@pytest.mark.parametrize(("condition", "stops"), [({"when": lambda v, _: v[0] in (2, 8)}, 2), ({"hit": 3}, 1), ({}, 5)])
def test_the_timeline_marks_a_breakpoint_only_where_it_stops(show, condition, stops):
    def marked():
        return [mark["position"] for mark in user.see("toolbar")["marks"] if mark["kind"] == "breakpoint"]

    session, positions = models.doubling(), []
    user = show(session)
    breakpoint = session.break_at("double", **condition)
    while session.cont().reason == "breakpoint":
        positions.append(session.position)
    assert marked() == positions and len(positions) == stops
    breakpoint.enabled = False
    assert marked() == []
    breakpoint.enabled = True
    session.seek(0)
    session.set("state", np.float32([100, 100]))
    assert marked() == []


def test_a_click_is_answered_before_the_next_tensor_is_read(show):
    session = models.diamond()
    session.step()
    user = show(session)
    widget, sent = user.widget, []
    widget.observe(lambda _: sent.append((widget._toolbar["position"], widget._op, widget._tensor)), "_tensor")
    user.send("toolbar", "command", command="step")
    assert sent[0] == (2, {"pending": True}, {"pending": True})
    assert (widget._op["name"], widget._tensor["heading"]["name"]) == ("left", "a")
    user.send("tensor", "move", cursor=[1, 2])
    assert widget._tensor["slice"]["cursor"] == [1, 2]
