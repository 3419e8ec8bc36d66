"""Small models, written in ONNX's text form."""

import numpy as np
import onnx
import onnxruntime

import opstep
from tests.backends import Recording
from tests.programs import parse_model


def model(graph, opset=21, **weights):
    domains = ", ".join(f'"{domain}": 1' for domain in ("com.microsoft", "ai.onnx.ml", "ai.onnx.contrib", "my"))
    proto = parse_model(f'<ir_version: 10, opset_import: ["": {opset}, {domains}]>\n{graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return proto


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run_noting(source, feed, backend):
    """The outputs as a list, and the note of each op type that ran somewhere else."""
    recording = Recording(backend)
    outputs = opstep.run(source, feed, backend=recording)
    return list(outputs.values()), {op.type: note for op, note in recording.fallbacks}


def run_whole(proto, feed):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


def two_layers():
    graph = """g (float[4,64] x) => (float[4,64] y) {
        [first] a = MatMul(x, w1)
        [squash] b = Tanh(a)
        [second] c = MatMul(b, w2)
        [join] y = Add(c, a)
    }"""
    return model(graph, w1=normal(64, 64, seed=1) / 8, w2=normal(64, 64, seed=2) / 8), {"x": normal(4, 64)}
