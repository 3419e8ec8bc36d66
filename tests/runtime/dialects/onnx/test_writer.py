"""What is read and written again means the same to ONNX Runtime."""

import numpy as np
import onnx

import opstep
from opstep.runtime.dialects.onnx.writer import write_model, write_node
from opstep.runtime.ir.program import Op
from tests.runtime.backends.models import model, normal, run_whole


def test_branches_functions_and_weights_survive():
    graph = """g (float[2] x, bool flag) => (float[2] y) {
        a = my.Scale <by = 2.0> (x)
        b = my.Scale <by = 5.0> (a)
        y = If(flag) <
            then_branch = yes () => (float[2] p) { p = Add(b, w) },
            else_branch = no () => (float[2] q) { q = LeakyRelu <alpha = 0.5> (b) }
        >
    }
    <domain: "my", opset_import: ["": 21]>
    Scale <by> (v) => (r) { k = Constant <value_float: float = @by> () r = Mul(v, k) }"""
    proto = model(graph, w=normal(2))
    written = write_model(opstep.load(proto).block)
    onnx.checker.check_model(written)
    assert [function.name for function in written.functions] == ["Scale", "Scale_1"]
    for flag in (True, False):
        feed = {"x": np.float32([1, -1]), "flag": np.array(flag)}
        np.testing.assert_array_equal(run_whole(written, feed), run_whole(proto, feed))


def test_attributes_take_the_type_that_the_standard_declares():
    attrs = {"clip": 2, "activation_alpha": (), "activations": ("Tanh",), "hidden_size": np.int64(3)}
    node = write_node(Op("rnn", "RNN", ("x", "w", "r"), ("y",), attrs, version=14))
    types = [onnx.AttributeProto.AttributeType.Name(attribute.type) for attribute in node.attribute]
    assert types == ["FLOAT", "FLOATS", "STRINGS", "INT"]
