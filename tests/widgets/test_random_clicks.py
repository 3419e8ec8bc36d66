"""Whatever is clicked, in whatever order, every view draws and no click ends in anything but a worded refusal."""

import random

import numpy as np
import pytest

import opstep
from tests.real_models import model_feed, model_path
from tests.widgets import models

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

SESSIONS = {
    "nested": lambda: opstep.debug(models.parse(NESTED), np.ones((3, 2), np.float32), history_bytes=0),
    "silero": lambda: opstep.debug(model_path("silero"), model_feed("silero"), order="fifo"),
    "layers": lambda: models.layers(5, 90),
}
VIEWS = ("toolbar", "graph", "queue", "scope", "feed_fetch", "stops", "profile", "op", "tensor")


def possible_clicks(user, rng):
    """One click for each control that is on the screen."""
    drawing, data = user.drawing(), {view: user.see(view) for view in VIEWS}
    toolbar, op, tensor = data["toolbar"], data["op"], data["tensor"]
    yield from [("toolbar", "command", {"command": rng.choice(toolbar["enabled"])})] * 3
    yield from [("toolbar", "seek", {"position": rng.randint(0, toolbar["extent"])})] * 2
    yield "tabs", "open", {"view": rng.choice(VIEWS[2:7])}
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
            {key: value for key, value in rng.choice(rows).items() if key in ("name", "depth")},
        )
    if ports := data["feed_fetch"].get("ports"):
        yield "feed_fetch", "select", {key: value for key, value in rng.choice(ports).items() if key in ("side", "col")}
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
        if part["editable"]:
            yield "tensor", "edit", {"name": part["name"], "index": part["cursor"], "text": rng.choice(["1", "nan"])}


@pytest.mark.parametrize("name", SESSIONS)
def test_random_clicks(show, name):
    user, rng = show(SESSIONS[name]()), random.Random(0)
    for _ in range(120):
        view, action, args = rng.choice(list(possible_clicks(user, rng)))
        assert not user.attempt(view, action, **args).startswith("That failed"), (view, action, args)
