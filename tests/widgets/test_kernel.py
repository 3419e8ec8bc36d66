"""What a displayed session leaves behind in a real kernel and in a saved notebook. No browser is needed."""

import ast
import threading
from concurrent.futures import Future
from xml.etree import ElementTree

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbconvert import HTMLExporter

from opstep.widgets import Debugger
from opstep.widgets.graph.layout import column_layout
from opstep.widgets.views import graph as graph_view
from tests.widgets import lab, models
from tests.widgets.user import wait_until

IDLE = {"execution_state": "idle"}
SETUP = f"""
import gc, sys, threading, time, ipywidgets, opstep, psutil
sys.path.insert(0, {str(lab.ROOT)!r})
from opstep.inspection import Inspector
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.display import display_of
from tests.widgets import models
from tests.widgets.user import User, wait_until

def census():
    while any(isinstance(thread, threading.Timer) for thread in threading.enumerate()):
        time.sleep(0.01)
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    return {{
        "tensors": kinds.count(Tensor),
        "widgets": sum(issubclass(kind, ipywidgets.Widget) for kind in kinds),
        "threads": threading.active_count(),
        "processes": len(psutil.Process().children(recursive=True)),
    }}
"""


@pytest.fixture(scope="module")
def run():
    """Runs code as a notebook runs a cell, and gives what that displayed as its value."""
    manager, kernel = start_new_kernel()

    def run(code, cell):
        request = kernel.session.msg(
            "execute_request", {"code": code, "silent": False, "stop_on_error": False}, metadata={"cellId": cell}
        )
        kernel.shell_channel.send(request)
        result = None
        while True:
            message = kernel.get_iopub_msg(timeout=lab.PATIENCE)
            assert message["msg_type"] != "error", message["content"]
            if message["msg_type"] == "execute_result":
                result = message["content"]["data"]
            if message["parent_header"].get("msg_id") == request["msg_id"] and message["content"] == IDLE:
                return result

    run(SETUP, "setup")
    yield run
    kernel.stop_channels()
    manager.shutdown_kernel(now=True)


def test_rerunning_a_cell_a_hundred_times_piles_up_no_values_widgets_or_threads(run):
    def census_after(reruns):
        for _ in range(reruns):
            run("s = opstep.debug(program, feed); s.cont(); s", "debugger")
        for _ in range(2):  # A widget is closed after the cell, and freed in the next.
            run("counted = census()", "census")
        return ast.literal_eval(run("counted", "census")["text/plain"])

    run("program, feed = opstep.load(models.graph_of(models.chain_nodes(list('abcdefgh')), 'v7')), [1, 2]", "model")
    few, many = census_after(5), census_after(100)
    assert many.pop("tensors") - few.pop("tensors") <= 100  # `Out` has each session, and each session its feed.
    assert many == few


def test_a_rerun_leaves_out_alone_and_releases_only_what_no_cell_shows(run):
    def holds(expression):
        return run(expression, "check")["text/plain"] == "True"

    run("s = models.diamond(); s.cont(); s", "first")
    run("s", "second")
    run("s", "second")
    run("older = s; s = models.diamond(); s", "first")
    is_kept = "Inspector(older).values.in_scope('a').is_kept"
    assert holds(is_kept)
    run("1", "second")
    assert holds(f"not {is_kept}")
    assert holds("sum(result is older for result in Out.values()) == 3")
    assert holds("older.scope['a'].numpy().tolist() == [[1, 3, 5], [4, 6, 8]]")
    assert "application/vnd.jupyter.widget-view+json" in run("older", "third")


def test_a_rerun_stops_the_run_that_the_cell_s_debugger_had_under_way(run):
    run("s = models.endless(); widget = display_of(s); s", "endless")
    run("User(widget).send('toolbar', 'command', command='continue')", "click")
    assert run("Inspector(s).running", "check")["text/plain"] == "True"
    run("older = s; wait_until(lambda: not Inspector(older).running)", "endless")
    assert run("older.stop.reason", "check")["text/plain"] == "'paused'"


def test_a_saved_notebook_is_small_and_shows_the_graph(run):
    data = run("s = models.layers(count=20, each=200); s.seek(3); s", "saved")
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("execute_result", data)])
    saved = nbformat.v4.new_notebook(cells=[cell])
    assert len(nbformat.writes(saved)) < 30_000
    assert "Neg" in ElementTree.fromstring(data["image/svg+xml"]).itertext()
    page, _ = HTMLExporter(template_name="basic").from_notebook_node(saved)
    assert "image/svg+xml" in page and "widget-view" not in page


def test_a_view_goes_on_in_one_page_when_it_leaves_another(show, monkeypatch):
    session, sent = models.diamond(), []
    widget = show(session, Debugger).widget
    monkeypatch.setattr(widget, "send", sent.append)
    widget._receive(None, {"shown": False}, [])
    session.step()
    assert widget._toolbar["position"] == 0 and sent == [{"roll_call": True}]
    widget._receive(None, {"shown": True}, [])
    assert widget._toolbar["position"] == 1


def test_a_poll_repeats_what_a_thread_sent_and_says_whether_more_is_to_come(show, monkeypatch):
    def poll():
        widget._receive(None, {"poll": True, "heard": page["_thread_updates"]}, [])
        return answers.pop()["pending"]

    def deliver(message, buffers=None):
        if threading.current_thread() is threading.main_thread():
            page.update(message.get("state", {}))
            answers.append(message.get("content"))

    late = Future()
    monkeypatch.setattr(graph_view, "request_layout", lambda picture: late)
    widget = show(models.diamond(), Debugger).widget
    page, answers = widget.get_state(), []
    monkeypatch.setattr(widget, "_send", deliver)
    assert page["_graph_stable"] == {} and poll()
    late.set_result(column_layout(widget._presenter().views["graph"]._wanted.picture))
    wait_until(lambda: widget._graph_stable)
    assert page["_graph_stable"] == {}
    assert not poll() and len(page["_graph_stable"]["nodes"]) == 6
