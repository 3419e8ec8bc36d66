import numpy as np
import onnx
import pytest
import torch

import opstep
from opstep.runtime.gradients.rule import RULES
from tests.backends import BACKENDS, Recording
from tests.runtime.dialects.onnx.kernels.harness import OLD_RUNTIME
from tests.runtime.gradients.cases import CASES

NEWEST_OPSET = onnx.defs.onnx_opset_version()
TOO_NEW = pytest.mark.skip(reason="this onnx lacks the op's opset")
EACH_CASE = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case.opset <= NEWEST_OPSET else TOO_NEW) for case in CASES], ids=str
)


def by_torch(case, dtype):
    """A feed, and the gradients that torch computes for it in float64."""
    feed = case.feed(dtype)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in feed.values()]
    y = case.oracle(*inputs)
    weights = np.asarray(np.random.default_rng(1).uniform(-1, 1, y.shape), dtype)
    gradients = torch.autograd.grad(y, inputs, torch.tensor(weights, dtype=y.dtype))
    return feed | {"weights": weights}, {name: d.numpy().astype(dtype) for name, d in zip(feed, gradients, strict=True)}


def assert_gradients(program, feed, expected, tolerance, backend="numpy"):
    outputs = opstep.run(program, feed, backend=backend)
    for name, gradient in expected.items():
        np.testing.assert_allclose(outputs[f"{name}@GRAD"], gradient, rtol=tolerance, atol=tolerance, strict=True)


def test_every_rule_has_a_case():
    built = {op.type for case in CASES if case.opset <= NEWEST_OPSET for op in case.program("float32").ops}
    assert set(RULES) <= built | {case.label.partition("-")[0] for case in CASES if case.opset > NEWEST_OPSET}


@EACH_CASE
def test_against_torch_and_finite_differences(case):
    feed, expected = by_torch(case, np.float64)
    forward = case.program("float64")
    program = opstep.append_backward(forward, "loss", list(expected))
    assert_gradients(program, feed, expected, 1e-11)
    outputs, rng, step = opstep.run(program, feed), np.random.default_rng(2), 1e-6
    for name in expected:
        direction = rng.standard_normal(feed[name].shape)
        up, down = (opstep.run(forward, feed | {name: feed[name] + h * direction})["loss"] for h in (step, -step))
        slope = (outputs[f"{name}@GRAD"] * direction).sum()
        assert slope == pytest.approx((up - down).sum() / (2 * step), rel=1e-6, abs=1e-7)


@EACH_CASE
def test_open_sizes_on_every_backend(case):
    feed, expected = by_torch(case, np.float32)
    program = opstep.append_backward(case.program("float32", lambda shape: [None] * len(shape)), "loss", list(expected))
    refused = "ConvTranspose" in case.label and "('strides',[1,1])" in case.label  # Its output_padding, going forward.
    # An older ONNX Runtime cannot reduce over no axes, nor broadcast a norm's scale.
    refused |= OLD_RUNTIME and ("noop_with_empty_axes" in case.label or "(2,3,4)-(4,)-('axis',1)" in case.label)
    for backend in BACKENDS if refused else [*BACKENDS, "onnxruntime"]:
        recording = Recording(backend)
        assert_gradients(program, feed, expected, 2e-5, recording)
        assert backend == "onnxruntime" or not recording.fallbacks


NEED_RANKS = "MatMul", "Global", "BatchNormalization", "InstanceNormalization", "training", "LayerNormalization"


@EACH_CASE
def test_an_open_rank_is_handled_or_refused(case):
    feed, expected = by_torch(case, np.float64)
    try:
        program = opstep.append_backward(case.program("float64", lambda shape: None), "loss", list(expected))
    except opstep.Error as error:
        assert case.label.startswith(NEED_RANKS)
        assert "the rank of" in str(error)
    else:
        assert_gradients(program, feed, expected, 1e-11)
