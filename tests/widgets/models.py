"""Small models for the panels' tests. The browser tests' kernel imports them too."""

import numpy as np
from onnx import TensorProto, helper

import opstep
from opstep.runtime.values.dtypes import onnx_code
from tests.programs import parse

HOSTILE = ['a"b\\c', "<img src=x onerror='window.hacked=1'>", "line\nbreak {}|", "注意力[0]*", "x" * 10_000]
THREE_FEEDS = "g (float[2] a, int64[2] b, float[2] c) => (float[2] y) { f = Cast<to = 1>(b)\n y = Sum(a, f, c) }"


def diamond(feed=None):
    model = parse("""
        diamond (float[2, 3] x) => (float[2, 3] y) <float[3] bias = {1, 2, 3}> {
            ["left"] a = Add(x, bias)
            ["right"] b = Neg(x)
            ["join"] c = Mul(a, b)
            ["root"] y = Abs(c)
        }""")
    return opstep.debug(model, {"x": np.arange(6, dtype=np.float32).reshape(2, 3)} if feed is None else feed)


def doubling(trips=5):
    model = parse("""
        doubling (int64 trips, float[2] state) => (float[2] stateN) <bool go = {1}> {
            ["loop"] stateN = Loop<body = body (int64 i, bool going, float[2] v) => (bool again, float[2] twice) {
                ["double"] twice = Add(v, v)
                ["keep"] again = Identity(going)
            }>(trips, go, state)
        }""")
    return opstep.debug(model, {"trips": trips, "state": np.float32([1, 3])})


def endless():
    return doubling(2**62)


def graph_of(nodes, output):
    """A model of (name, type, inputs, output) rows, from "x" to `output`."""
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in ("x", output)]
    ops = [helper.make_node(op_type, inputs, [out], name) for name, op_type, inputs, out in nodes]
    return helper.make_model(helper.make_graph(ops, "made", *ends), opset_imports=[helper.make_opsetid("", 21)])


def session_of(nodes):
    return opstep.debug(graph_of(nodes, nodes[-1][3]), {"x": np.float32([1, -2])})


def chain_nodes(names):
    return [(name, "Neg", [f"v{i - 1}" if i else "x"], f"v{i}") for i, name in enumerate(names)]


def chain(length):
    return session_of(chain_nodes([f"n{i}" for i in range(length)]))


def layers(count=6, each=40):
    return session_of(chain_nodes([f"/net/layer.{i}/n{j}" for i in range(count) for j in range(each)]))


def deep():
    """Each of many nested modules with long names has two ops of its own."""
    modules = [f"a_module_with_a_long_name.{i}" if i % 2 else "self" for i in range(7)]
    names = [f"/{'/'.join(modules[:depth])}/n{i}" for depth in range(7, 0, -1) for i in range(2)]
    return session_of(chain_nodes(names))


def fan(width):
    return session_of([(f"n{i}", "Neg", ["x"], f"v{i}") for i in range(width)])


def hostile():
    names = ["x", *HOSTILE]
    return session_of([(f"{HOSTILE[1]}/{name}", "Neg", [names[i]], name) for i, name in enumerate(HOSTILE)])


def identity(array):
    """A session that has just fed `array`."""
    kind = onnx_code(array.dtype)
    x, y = (helper.make_tensor_value_info(name, kind, array.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "same", [x], [y])
    session = opstep.debug(helper.make_model(graph), {"x": array})
    session.step()
    return session
