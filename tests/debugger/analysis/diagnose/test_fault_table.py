"""One table of faults, which must get the same explanation in every dialect.

To add a dialect, write a function that builds each fault of `FAULTS` in it, and list that in `DIALECTS`.
"""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch

import opstep
from tests.programs import parse
from tests.runtime.dialects.paddle.writing import legacy_model, pir_model


class Fault(NamedTuple):
    feed: dict
    kind: str
    says: str
    """Words that the explanation must have."""
    alike_up_to: str | None = None
    """After these words the explanation tells where the format keeps a constant, which differs between formats."""


def floats(*rows):
    return np.array(rows, np.float32)


FAULTS = {
    # y = abs(x) / relu(d)
    "division by zero": Fault({"x": floats(1, 2, 3), "d": floats(2, -1, 4)}, "inf", "= 0"),
    # y = log(relu(x))
    "log of zero": Fault({"x": floats(1, 2, -3)}, "inf", "-inf"),
    # y = table[ids]
    "bad index": Fault({"table": np.ones((4, 3), np.float32), "ids": np.array([1, 7])}, "origin", '"ids"[1] = 7'),
    # y = softmax(x + mask)
    "masked row": Fault(
        {"x": floats([1, 2], [3, 4]), "mask": floats([0, -np.inf], [-np.inf, -np.inf])}, "masked_row", '"mask"'
    ),
    # y = relu(x).reshape(1, 6)
    "baked-in size": Fault({"x": np.ones((4, 6), np.float32)}, "origin", "batch size 1 baked in", "baked in"),
    # y = x + table[:6], where the table has 4 rows
    "clamped slice": Fault(
        {"x": np.ones((6, 3), np.float32), "table": np.ones((4, 3), np.float32)}, "origin", "clamped to 4"
    ),
}


# Each builder gives a source for `diagnose`, and the type of the op to blame, or None for the feed.


def in_onnx(fault, feed, folder):
    blamed, body = {
        "division by zero": ("Div", "a = Abs(x) r = Relu(d) y = Div(a, r)"),
        "log of zero": ("Log", "r = Relu(x) y = Log(r)"),
        "bad index": (None, "y = Gather(table, ids)"),
        "masked row": ("Softmax", "s = Add(x, mask) y = Softmax(s)"),
        "baked-in size": ("Reshape", "r = Relu(x) y = Reshape(r, target)"),
        "clamped slice": ("Slice", "rows = Slice(table, start, end) y = Add(x, rows)"),
    }[fault]
    types = {"float32": "float", "int64": "int64"}
    inputs = [f"{types[value.dtype.name]}[{','.join('?' * value.ndim)}] {name}" for name, value in feed.items()]
    constants = "int64[2] target = {1, 6}, int64[1] start = {0}, int64[1] end = {6}"
    return parse(f"g ({', '.join(inputs)}) => (float[] y) <{constants}> {{ {body} }}"), blamed


def in_legacy_paddle(fault, feed, folder):
    relu = ("relu", {"X": "x"}, "r", {})
    blamed, *ops = {
        "division by zero": [
            "elementwise_div",
            ("abs", {"X": "x"}, "a", {}),
            ("relu", {"X": "d"}, "r", {}),
            ("elementwise_div", {"X": "a", "Y": "r"}, "y", {"axis": -1}),
        ],
        "log of zero": ["log", relu, ("log", {"X": "r"}, "y", {})],
        "bad index": [None, ("lookup_table_v2", {"W": "table", "Ids": "ids"}, "y", {})],
        "masked row": [
            "softmax",
            ("elementwise_add", {"X": "x", "Y": "mask"}, "s", {"axis": -1}),
            ("softmax", {"X": "s"}, "y", {"axis": -1}),
        ],
        "baked-in size": ["reshape2", relu, ("reshape2", {"X": "r"}, "y", {"shape": [1, 6]})],
        "clamped slice": [
            "slice",
            ("slice", {"Input": "table"}, "rows", {"axes": [0], "starts": [0], "ends": [6]}),
            ("elementwise_add", {"X": "x", "Y": "rows"}, "y", {"axis": -1}),
        ],
    }[fault]
    return legacy_model(folder, feed, ops), blamed


def in_pir(fault, feed, folder, suffix=""):
    def numbers(name, *values):
        return "full_int_array", [], name, {"value": values}

    divide, log, softmax, reshape = (name + suffix for name in ("divide", "log", "softmax", "reshape"))
    relu = ("relu", ["x"], "r", {})
    blamed, *ops = {
        "division by zero": [divide, ("abs", ["x"], "a", {}), ("relu", ["d"], "r", {}), (divide, ["a", "r"], "y", {})],
        "log of zero": [log, relu, (log, ["r"], "y", {})],
        "bad index": [None, ("embedding", ["ids", "table"], "y", {})],
        "masked row": [softmax, ("add", ["x", "mask"], "s", {}), (softmax, ["s"], "y", {"axis": -1})],
        "baked-in size": [reshape, relu, numbers("target", 1, 6), (reshape, ["r", "target"], "y", {})],
        "clamped slice": [
            "slice",
            numbers("start", 0),
            numbers("end", 6),
            ("slice", ["table", "start", "end"], "rows", {"axes": [0]}),
            ("add", ["x", "rows"], "y", {}),
        ],
    }[fault]
    return pir_model(folder, feed, ops), blamed


def in_pir_in_place(fault, feed, folder):
    return in_pir(fault, feed, folder, "_")


def in_torch(fault, feed, folder):
    blamed, function = {
        "division by zero": ("div.Tensor", lambda x, d: x.abs() / d.relu()),
        "log of zero": ("log", lambda x: x.relu().log()),
        "bad index": (None, lambda table, ids: table[ids]),
        "masked row": ("_softmax", lambda x, mask: (x + mask).softmax(-1)),
        "baked-in size": ("view", lambda x: x.relu().reshape(1, 6)),
        "clamped slice": ("slice.Tensor", lambda x, table: x + table[:6]),
    }[fault]
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    with warnings.catch_warnings(action="ignore"):  # The recording warns that the call raised.
        return opstep.record(lambda **given: {"y": function(**given)}, **tensors), blamed


DIALECTS = [in_onnx, in_legacy_paddle, in_pir, in_pir_in_place, in_torch]


def explanation(build, fault, folder):
    """What `diagnose` says of the cause, without the names that a format gives to its ops and inner variables."""
    feed, kind, says, alike_up_to = FAULTS[fault]
    source, blamed = build(fault, feed, folder)
    result = opstep.diagnose(source, feed)
    # An op that fails is reported first, in its kernel's words. The explanation is the fault after that.
    faults = [finding for finding in result.findings if finding.severity == "fault" and finding.kind != "error"]
    assert [(finding.kind, finding.op.type) for finding in faults] == [(kind, blamed or "feed")], result
    (finding,) = faults
    assert says in finding.message
    text = finding.message.partition(alike_up_to)[0] if alike_up_to else finding.message
    ops = result.session.program.ops
    for op in ops:
        text = text.replace(str(op), "CULPRIT" if op is finding.op else "OP")
    for name in {name for op in ops for name in op.outputs if name} - feed.keys():
        text = re.sub(rf'"{re.escape(name)}"|(?<![\w%]){re.escape(name)}(?=\[)', "VARIABLE", text)
    return text


@pytest.mark.parametrize("build", DIALECTS[1:], ids=lambda build: build.__name__)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_explained_as_in_onnx(fault, build, tmp_path):
    assert explanation(build, fault, tmp_path) == explanation(in_onnx, fault, tmp_path)
