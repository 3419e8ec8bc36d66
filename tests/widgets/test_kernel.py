"""What a displayed session leaves behind in a real kernel and in a saved notebook. No browser is needed."""

import ast
from xml.etree import ElementTree

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbconvert import HTMLExporter

from opstep.widgets import Debugger
from tests.widgets import lab, models

IDLE = {"execution_state": "idle"}
SETUP = f"""
import gc, sys, threading, time, ipywidgets, psutil
sys.path.insert(0, {str(lab.ROOT)!r})
from opstep.runtime.values.tensor import Tensor
from tests.widgets import models

def census():
    while any(isinstance(thread, threading.Timer) for thread in threading.enumerate()):
        time.sleep(0.01)
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    return {{
        "sessions": kinds.count(type(s)),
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
        request = kernel.session.msg("execute_request", {"code": code, "silent": False}, metadata={"cellId": cell})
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


def test_rerunning_a_cell_a_hundred_times_leaks_nothing(run):
    def census_after(reruns):
        for _ in range(reruns):
            run("s = models.diamond(); s.cont(); s", "debugger")
        for _ in range(2):  # A freed session's widget is closed after the cell, and freed in the next.
            run("counted = census()", "census")
        return ast.literal_eval(run("counted", "census")["text/plain"])

    assert census_after(5) == census_after(100)


def test_a_rerun_forgets_only_what_no_cell_shows(run):
    run("s = models.diamond(); s", "first")
    run("s", "second")
    run("older = s; s = models.diamond(); s", "first")
    count = "sum(result is older for result in Out.values())"
    assert run(count, "count")["text/plain"] == "2"
    run("s", "second")
    assert run(count, "count")["text/plain"] == "0"
    assert run("older.cont().reason", "count")["text/plain"] == "'done'"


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
