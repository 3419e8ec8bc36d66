"""One-op models, run by opstep and by ONNX Runtime. An input of None is an omitted one."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import opstep
from opstep.runtime.values.dtypes import FLOATS, onnx_code

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Relative to the value, or to 1 for smaller values. Every other dtype must match exactly."""

OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
"""An older ONNX Runtime has no answer for some forms of some ops, so tests draw only the other forms."""


def one_op(op_type, inputs, *, opset=21, outputs=1, domain="", **attrs):
    """A model and its feed. Attributes of None are left out."""
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feed = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in feed.items()}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    while names and not names[-1]:
        names.pop()
    attrs = {name: numpy_helper.from_array(a) if isinstance(a, np.ndarray) else a for name, a in attrs.items()}
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], "op", domain=domain, **attrs)
    graph = helper.make_graph(
        [node],
        op_type,
        [helper.make_tensor_value_info(n, onnx_code(x.dtype), x.shape) for n, x in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def run_op(op_type, *inputs, backend="numpy", **options):
    """The op's output, or a list if it has several."""
    results = list(opstep.run(*one_op(op_type, inputs, **options), backend=backend).values())
    return results[0] if len(results) == 1 else results


def run_onnxruntime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, feed)


def assert_matches(got, expected, tolerance=None, context=""):
    """The same dtype, shape and values, for arrays or for lists of them."""
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_matches(*pair, tolerance, context)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), context
    if got.dtype in FLOATS:
        bound = TOLERANCES.get(got.dtype.name, 0) if tolerance is None else tolerance
        np.testing.assert_allclose(got.astype("f8"), expected.astype("f8"), rtol=bound, atol=bound, err_msg=context)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=context)
