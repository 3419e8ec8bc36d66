"""The general kernels against ONNX Runtime, over opsets, shapes, dtypes and attributes."""

import os

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import opstep
from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.general_cases import GENERATORS, Draw
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_onnxruntime

EXAMPLES = int(os.environ.get("OPSTEP_TEST_EXAMPLES", 25))


def examples(op_type):
    """Models with ONNX Runtime's outputs. It has no kernel for many dtypes, and those draws do not count."""
    found = 0
    for seed in range(20 * EXAMPLES):
        draw = Draw(op_type, seed)
        inputs, attrs = GENERATORS[op_type](draw)
        model, feed = one_op(op_type, inputs, opset=draw.opset, **attrs)
        try:
            expected = run_onnxruntime(model, feed)
        except NoKernel:
            continue
        yield model, feed, expected, f"seed {seed}, opset {draw.opset}, {attrs}, {feed}"
        if (found := found + 1) == EXAMPLES:
            return
    raise AssertionError(f"ONNX Runtime ran only {found} examples")


@pytest.mark.parametrize("op_type", sorted(GENERATORS))
def test_matches_onnxruntime(op_type):
    for model, feed, expected, context in examples(op_type):
        for backend in BACKENDS:
            got = list(opstep.run(model, feed, backend=backend).values())
            assert_matches(got, expected, context=f"{backend}, {context}")
