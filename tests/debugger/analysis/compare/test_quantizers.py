"""The facts about a quantizer, on inputs whose shares are known by construction."""

import numpy as np
import onnx
import pytest

import opstep
from opstep.analysis.quantizers import quantizer_facts
from opstep.session import record_run
from tests.programs import parse


def facts_of(body, feed, original=None, **constants):
    inputs = ", ".join(f"float[{', '.join(map(str, array.shape))}] {name}" for name, array in feed.items())
    model = parse(f"g ({inputs}) => (y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items())
    run = record_run(opstep.debug(model, {name: np.float32(array) for name, array in feed.items()}))
    return quantizer_facts(run, next(step for step in run.steps if step.op.name == "it"), original)


def quantized(x, scale, zero=0):
    return facts_of("[it] y = QuantizeLinear(x, s, z)", {"x": np.asarray(x)}, s=np.float32(scale), z=np.int8(zero))


def test_the_shares_clipped_and_flattened():
    facts = quantized([0, 0.2, -0.3, 5, 100, 200, -300, 127.4], 1)
    assert (facts.scale, facts.low, facts.high, facts.clipped, facts.flattened) == (1, -128, 127, 2 / 8, 2 / 5)
    assert not facts.destroys and "too narrow" in facts.advice
    assert "clips 25% of the numbers and flattens 40% to zero" in facts.describe()


def test_a_range_from_zero_stands_for_a_relu():
    facts = quantized(np.linspace(-50, 25.5, 756), 0.1, -128)
    assert facts.clipped == 0 and facts.error < 1e-6 and facts.stretch is None


@pytest.mark.parametrize("x", [[1, -2, 3, -1e9, -1e9], [1, -2, 3]])
def test_a_mask_stretches_the_range_whether_or_not_this_input_has_it(x):
    facts = quantized(x, 1e9 / 255, 127)
    assert (facts.stretch.cause, facts.flattened, facts.destroys) == ("mask", 1, True)


def test_other_causes_of_a_wide_range():
    x = np.random.default_rng(0).standard_normal((40, 50))
    assert quantized(x, 1).stretch.cause == "calibration"
    assert quantized(x, 0.03).stretch is None
    x[:, 17] *= 30
    assert "channel 17 of axis 1" in quantized(x, np.abs(x).max() / 127).describe()
    assert quantized([*x[:, :10].ravel(), 50], 50 / 127).stretch.cause == "outliers"


@pytest.mark.parametrize(
    "body",
    [
        "c = Concat<axis = 0>(boxes, scores) t = Identity(c) [it] y = QuantizeLinear(t, s, z)",
        """[it] q = QuantizeLinear(scores, s, z) d = DequantizeLinear(q, s, z)
        r = QuantizeLinear(boxes, s, z) e = DequantizeLinear(r, s, z) y = Concat<axis = 0>(e, d)""",
    ],
)
def test_a_scale_shared_across_a_join(body):
    feed = {"boxes": np.linspace(0, 500, 8), "scores": np.linspace(0, 0.9, 8)}
    facts = facts_of(body, feed, s=np.float32(2), z=np.uint8(0))
    assert facts.stretch.cause == "concat" and facts.destroys


def test_a_quantizer_that_chooses_its_scale():
    facts = facts_of("[it] y, s, z = DynamicQuantizeLinear(x)", {"x": np.array([0.1, 100, 510])})
    assert (facts.scale, facts.high, facts.clipped, facts.flattened) == (2, 510, 0, 1 / 3)


def test_a_stored_weight_with_a_scale_for_each_row():
    body, feed = "[it] w = DequantizeLinear<axis = 0>(q, s) y = Mul(w, x)", {"x": np.ones(2)}
    constants = {"q": np.int8([[0, 127], [1, 127]]), "s": np.float32([1, 0.01])}
    assert facts_of(body, feed, **constants) is None
    facts = facts_of(body, feed, np.float32([[0.3, 127], [0.01, 2]]), **constants)
    assert (facts.scale, facts.clipped, facts.flattened) == (1, 1 / 4, 1 / 3)
