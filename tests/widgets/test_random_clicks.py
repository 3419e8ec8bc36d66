"""Whatever is clicked, in whatever order, every field and label agrees with the session, and a refusal has words."""

import contextlib
import json
import random

import numpy as np
import pytest

import opstep
from opstep.widgets.text import number
from tests.real_models import model_feed, model_path
from tests.widgets import models
from tests.widgets.user import User

NESTED = """
nested (float[3, 2] x) => (float[2] total, float[3, 2] rows, float[3, 2] y)
<float[2] zero = {0, 0}, int64 twice = {2}, bool go = {1}> {
    total, rows = Scan<num_scan_inputs = 1, body = scan (float[2] sum, float[2] row) => (float[2] new, float[2] out) {
        out = Loop<body = loop (int64 i, bool going, float[2] v) => (bool again, float[2] w) {
            again = Identity(going)
            w = If<then_branch = yes () => (float[2] a) { a = local.Wobble(v) },
                   else_branch = no () => (float[2] b) { b = Neg(v) }>(going)
        }>(twice, go, row)
        new = Add(sum, out)
    }>(zero, x)
    y = MeanVarianceNormalization<axes = [0]>(rows)
}
<domain: "local", opset_import: ["": 21]>
Wobble (p) => (q) { noise = RandomUniformLike(p)
                    q = Div(p, noise) }
"""


def compared():
    session = models.doubling(4)
    session.set_op("double", function=lambda a, b: a + b + 1)
    opstep.compare(session, models.doubling(4))
    return session


SESSIONS = {
    "compared": compared,
    "nested": lambda: opstep.debug(models.parse(NESTED), np.ones((3, 2), np.float32), history_bytes=0),
    "silero": lambda: opstep.debug(model_path("silero"), model_feed("silero"), order="fifo"),
    "layers": lambda: models.layers(5, 90),
}
VIEWS = (
    "toolbar",
    "graph",
    "queue",
    "scope",
    "feed_fetch",
    "stops",
    "profile",
    "findings",
    "comparison",
    "op",
    "tensor",
)


def possible_clicks(user, rng):
    """One click for each control that is on the screen."""
    drawing, data = user.drawing(), {view: user.see(view) for view in VIEWS}
    toolbar, op, tensor = data["toolbar"], data["op"], data["tensor"]
    yield from [("toolbar", "command", {"command": rng.choice(toolbar["enabled"])})] * 3
    yield from [("toolbar", "seek", {"position": rng.randint(0, toolbar["extent"])})] * 2
    yield "tabs", "open", {"view": rng.choice(VIEWS[2:9])}
    yield "graph", rng.choice(["overview", "follow"]), {}
    yield "graph", "go", rng.choice(data["graph"]["crumbs"])["to"]
    yield "graph", "hide_shapes", {"hidden": rng.random() < 0.5}
    yield "graph", "colour_by", {"measure": rng.choice(["", "time", "memory", "range", "error"])}
    for chip in data["graph"]["offers"] + data["graph"]["filters"]:
        yield "graph", chip["action"], chip.get("args", {})
    for loop in toolbar["loops"]:
        yield "toolbar", "iteration", {"name": loop["name"], "iteration": rng.randrange(4)}
    on_drawing = {"drawing": drawing["serial"]}
    for node in rng.choices(drawing["nodes"], k=2):
        actions = {"op": ["pick", "pick", "toggle_breakpoint"], "group": ["unfold"], "port": ["pick"]}[node["kind"]]
        yield "graph", rng.choice(actions), {"id": node["id"], **on_drawing}
    if drawing["clusters"]:
        yield "graph", "fold", {"id": rng.choice(drawing["clusters"])["id"], **on_drawing}
    if drawing["edges"]:
        yield "graph", "pick_edge", {"id": rng.randrange(len(drawing["edges"])), **on_drawing}
    if rows := data["queue"].get("rows"):
        yield "queue", "run", {"name": rng.choice(rows)["name"]}
    if rows := [row for row in data["scope"].get("rows", ()) if "name" in row]:
        yield (
            "scope",
            "select_variable",
            {key: value for key, value in rng.choice(rows).items() if key in ("name", "depth", "exit")},
        )
    if ports := data["feed_fetch"].get("ports"):
        yield "feed_fetch", "select", {key: value for key, value in rng.choice(ports).items() if key in ("side", "col")}
    for view in ("findings", "comparison"):
        if rows := data[view].get("rows"):
            yield view, "show", {"number": rng.choice(rows)["number"]}
    if rows := [row for row in data["profile"].get("rows", ()) if row["action"]]:
        yield "profile", rows[0]["action"], {"name": rng.choice(rows)["name"]}
    if op and (runs := op["runs"]):
        yield from [("op", "show_run", {"number": rng.randint(runs["first"], runs["last"] + 1)})] * 2
    if op and op.get("step"):
        yield "op", "go_to_step", {"position": op["step"]}
    if op:
        yield "op", "select_operand", {"op": op["name"], "name": rng.choice(op["inputs"] + op["outputs"])["name"]}
        yield "op", "run_to", {"name": op["name"]}
        for role, _ in op["blocks"]:
            yield "op", "show_block", {"name": op["name"], "role": role}
    for action, control in [("go_to_writer", "wrote"), ("run_until_written", "awaited"), ("plot", "iterable")]:
        if tensor.get("heading", {}).get(control):
            yield "tensor", action, {}
    if part := tensor.get("slice"):
        yield "tensor", "move", {"cursor": [rng.randrange(size) for size in part["shape"]]}
        role = rng.choice(["index", "rows", "columns", "tiles"])
        yield "tensor", "use_axis", {"axis": rng.randrange(len(part["shape"]) or 1), "role": role}
        for wanted in [*(tensor["summary"] or {}).get("searches", [])[:1], *(["difference"] if part["panes"] else [])]:
            yield "tensor", "find", {"wanted": wanted}
        if part["panes"]:
            yield "tensor", "pane", {"pane": rng.randrange(3)}
        if part["editable"]:
            yield "tensor", "edit", {"name": part["name"], "index": part["cursor"], "text": rng.choice(["1", "nan"])}


def check_the_run(user, session):
    toolbar, status, queue = user.see("toolbar"), user.see("status"), user.see("queue")
    assert (toolbar["position"], toolbar["backend"]) == (session.position, session.backend)
    assert (status["reason"], status["message"]) == (session.stop.reason, session.stop.message)
    assert ("step" in toolbar["enabled"]) == (not session.done or session.call < session.calls)
    if not toolbar["open"]:
        twin = session.fork()
        assert twin.seek(10**6).reason == "error" or toolbar["extent"] == twin.position
    for loop in toolbar["loops"]:
        twin = session.fork()
        twin.seek_iteration(loop["iteration"], loop["name"])
        assert twin.position <= session.position
        with contextlib.suppress(opstep.Error):  # The loop may have no further iteration.
            twin.seek_iteration(loop["iteration"] + 1, loop["name"])
            assert twin.position > session.position
    if "rows" in queue:
        ready = [op.name for op in session.ready]
        assert (queue["total"], [row["name"] for row in queue["rows"]]) == (len(ready), ready[: len(queue["rows"])])
    for name, state in user.states().items():
        if state == "next" and user.node(name)["kind"] == "op":
            assert session.ready[0].name == name
    assert [row["text"] for row in user.see("stops").get("rows", [])] in ([], list(map(str, session.breakpoints)))


def check_the_scope(user, session):
    for row in user.see("scope").get("rows", []):
        if row.get("written") and row["exit"] is None and row["name"] in session.scope:
            check_type(row["type"], session.scope[row["name"]])


def check_type(text, value):
    if isinstance(value, opstep.Tensor | np.ndarray):
        assert text == f"{value.dtype}[{','.join(map(str, value.shape))}]"


def check_the_op(user, session):
    """The step that the op is said to have run at is one that writes its outputs, with the types shown."""
    op = user.see("op")
    if "ran" not in op or op["blocks"] or not op["outputs"]:
        return
    twin = session.fork()
    step = int(op["ran"].split()[2].strip(",").replace(",", ""))
    twin.seek(step - 1)
    assert step <= session.position and op["name"] in [each.name for each in twin.ready]
    twin.seek(step)
    check_type(op["outputs"][0]["type"], twin.scope[op["outputs"][0]["name"]])


def check_the_tensor(user, session):
    """What Copy gives is the slice on show, and the grid's numbers are its elements. Returns whether there was one."""
    tensor = user.see("tensor")
    part, expression = tensor.get("slice"), tensor.get("tools", {}).get("expression")
    if not part or not expression:
        return False
    copied = np.asarray(eval(expression, {"s": session}))
    axes = [part["roles"].index(role) for role in ("tiles", "rows", "columns") if role in part["roles"]]
    cells = [cell for row in part["page"]["cells"] for cell in row]
    assert part["cursor"] in [cell["index"] for cell in cells]
    assert copied.shape == tuple(part["shape"][axis] for axis in axes)
    for cell in cells:
        value = copied[tuple(cell["index"][axis] for axis in axes)]
        assert cell["exact"] == str(value)
        if part["panes"] and cell["index"] == part["cursor"]:
            assert part["panes"][0]["value"] == cell["text"]
    if tensor["summary"] and copied.size == np.prod(part["shape"]):
        figures = {label: text for label, text, _ in tensor["summary"]["figures"]}
        finite = copied[np.isfinite(copied)]
        assert figures["NaN"] == f"{np.isnan(copied).sum():,}"
        assert not finite.size or copied.dtype == bool or figures["max"] == number(finite.max().item(), 4)
    return True


class Screen(User):
    """What is drawn between two clicks. It is drawn once, and not at every look."""

    def __init__(self, user):
        super().__init__(user.widget)
        self._drawing = user.drawing()

    def see(self, view):
        data = getattr(self.widget, f"_{view}")
        assert "failure" not in data, data
        json.dumps(data, allow_nan=False)
        return data

    def drawing(self):
        return self._drawing


def click_about(user, session, seed):
    rng, tensors = random.Random(seed), 0
    screen = Screen(user)
    for _ in range(100):
        view, action, args = rng.choice(list(possible_clicks(screen, rng)))
        assert not user.attempt(view, action, **args).startswith("That failed"), (view, action, args)
        screen = Screen(user)
        check_the_run(screen, session)
        check_the_scope(screen, session)
        check_the_op(screen, session)
        tensors += check_the_tensor(screen, session)
    assert tensors >= 10


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize("name", SESSIONS)
def test_after_random_clicks_the_screen_agrees_with_the_session(show, name, seed):
    session = SESSIONS[name]()
    click_about(show(session), session, seed)
