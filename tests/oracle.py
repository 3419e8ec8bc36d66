"""Checking whole models against ONNX Runtime: their outputs, and each op on the same inputs."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import opstep

# By dtype: (relative to the element, relative to the tensor's largest magnitude). Any other dtype must be equal.
OP_TOLERANCES = {
    np.dtype("float64"): (1e-12, 1e-13),
    np.dtype("float32"): (1e-5, 2e-6),
    np.dtype("float16"): (2e-3, 1e-3),
}
# Rounding adds up over hundreds of ops.
OUTPUT_TOLERANCES = {np.dtype("float64"): (1e-9, 1e-10), np.dtype("float32"): (1e-4, 1e-4)}


def ort_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def assert_close(got, want, tolerances, label=""):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    if want.dtype not in tolerances:
        np.testing.assert_array_equal(got, want, err_msg=label)
        return
    relative, of_largest = tolerances[want.dtype]
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    np.testing.assert_allclose(got, want, rtol=relative, atol=of_largest * largest, err_msg=label)


def check_outputs(model, feed, backend="numpy"):
    """Step `model`, a path or a proto, to its end and compare its outputs."""
    session = opstep.debug(model, feed, backend=backend)
    while not session.done:
        stop = session.step()
        assert stop.reason in ("step", "done"), stop
    oracle = ort_session(model)
    assert list(session.outputs) == [output.name for output in oracle.get_outputs()]
    for (name, got), want in zip(session.outputs.items(), oracle.run(None, feed), strict=True):
        assert_close(got, want, OUTPUT_TOLERANCES, name)


def check_op_by_op(model, feed, backend="numpy"):
    """Compare what each step writes with ONNX Runtime's result for the file's own node. Returns the count."""
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    nodes = {tuple(node.output): node for node in _nodes(proto.graph)}
    session = opstep.debug(model, feed, backend=backend)
    checked = 0
    while not session.done:
        op = session.ready[0]
        node = None if op.blocks or op.type in ("feed", "fetch") else nodes.get(op.outputs)
        inputs = {name: np.asarray(session.scope[name]) for name in op.inputs if name} if node else {}
        stop = session.step()
        assert stop.reason in ("step", "done"), stop
        if node is None:
            continue
        if op.type.startswith("Random"):  # The oracle has a generator of its own.
            assert session.scope[op.outputs[0]].shape == _run_node(node, inputs, proto)[0].shape
            continue
        for name, want in zip(filter(None, node.output), _run_node(node, inputs, proto), strict=True):
            assert_close(session.scope[name], want, OP_TOLERANCES, f"{op}: {name}")
        checked += 1
    return checked


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _nodes(attribute.g)


def _run_node(node, inputs, parent):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "one op", declared, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=parent.opset_import)
    return ort_session(model).run(None, {name: np.array(array, order="C") for name, array in inputs.items()})
