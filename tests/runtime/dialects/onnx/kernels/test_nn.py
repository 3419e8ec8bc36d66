"""The neural-network kernels against ONNX Runtime, over opsets, shapes, dtypes and attributes."""

import os

import numpy as np
import pytest

import opstep
from tests.backends import BACKENDS, Recording
from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME, TOLERANCES, assert_matches, one_op, run_onnxruntime
from tests.runtime.dialects.onnx.kernels.nn_cases import GENERATORS, Draw

EXAMPLES = int(os.environ.get("OPSTEP_TEST_EXAMPLES", 25))
HOST_ONLY = ("MelWeightMatrix", "NonMaxSuppression")
LONG_SUMS = ("Conv", "ConvTranspose", "DeformConv")


def examples(op_type, count):
    for seed in range(count):
        case = GENERATORS[op_type](Draw(seed), op_type)
        model, feed = one_op(op_type, case.inputs, opset=case.opset, outputs=case.outputs, **case.attrs)
        yield model, feed, f"seed {seed}, opset {case.opset}, {case.attrs}"


def tolerance(op_type, feed, expected):
    if expected.dtype.kind != "f":
        return None
    if op_type in LONG_SUMS and expected.dtype == np.float32:
        return max(1e-5, 1e-6 * np.abs(expected).max())  # A sum that cancels keeps the rounding of its large terms.
    return max(TOLERANCES.get(x.dtype.name, 0) for x in (expected, *feed.values()))


@pytest.mark.parametrize("op_type", sorted(GENERATORS))
def test_matches_onnxruntime(op_type):
    if op_type in ("DeformConv", "TensorScatter") and OLD_RUNTIME:
        pytest.skip("this ONNX Runtime has no kernel for the op")
    for model, feed, context in examples(op_type, EXAMPLES):
        expected = run_onnxruntime(model, feed)
        for backend in BACKENDS:
            recording = Recording(backend)
            for got, wanted in zip(opstep.run(model, feed, backend=recording).values(), expected, strict=True):
                assert_matches(got, wanted, tolerance(op_type, feed, wanted), f"{backend}, {context}")
            if op_type not in HOST_ONLY and feed["x0"].dtype == np.float32:
                assert not recording.fallbacks, context


@pytest.mark.parametrize("op_type", sorted(GENERATORS))
@pytest.mark.parametrize("backend", ["numpy", "torch:cpu"])
def test_leaves_inputs_alone_and_repeats_itself(op_type, backend):
    for model, feed, context in examples(op_type, 5):
        session = opstep.debug(model, feed, backend=backend)
        session.cont()
        for name, given in feed.items():
            assert np.asarray(session.scope[name]).tobytes() == given.tobytes(), context
        for name, again in opstep.run(model, feed, backend=backend).items():
            assert session.outputs[name].tobytes() == again.tobytes(), context
