"""Random ops: their distributions, and that every backend draws the same numbers."""

import numpy as np
import pytest
from scipy import stats

from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, run_op

COUNT = 20_000
LIKE = np.ones(COUNT, np.float32)
UNLIKELY = 1e-4


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "distribution"),
    [
        ("RandomNormal", [], {"shape": [COUNT], "mean": 3.0, "scale": 2.0}, stats.norm(3, 2)),
        ("RandomNormalLike", [LIKE], {}, stats.norm()),
        ("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 4.0}, stats.uniform(-1, 5)),
        ("RandomUniformLike", [LIKE.astype("i4")], {"dtype": 1}, stats.uniform()),
    ],
)
def test_continuous(op_type, inputs, attrs, distribution):
    y = run_op(op_type, *inputs, **attrs)
    assert (y.dtype, y.shape) == (np.float32, (COUNT,))
    assert stats.kstest(y, distribution.cdf).pvalue > UNLIKELY


def test_uniform_stays_below_its_upper_end_when_rounded():
    assert run_op("RandomUniformLike", LIKE.astype("bfloat16"), opset=22).astype("f4").max() < 1


@pytest.mark.parametrize("p", [0, 0.2, 1])
def test_bernoulli(p):
    y = run_op("Bernoulli", LIKE * np.float32(p))
    assert set(y) <= {0, 1}
    assert stats.binomtest(int(y.sum()), COUNT, p).pvalue > UNLIKELY


def test_multinomial():
    y = run_op("Multinomial", np.array([[100, -np.inf, 100 + np.log(3)]], np.float32), sample_size=COUNT)
    assert (y.dtype, y.shape, set(y.flat)) == (np.int32, (1, COUNT), {0, 2})
    assert stats.binomtest(int((y == 0).sum()), COUNT, 0.25).pvalue > UNLIKELY


def test_dropout_in_training():
    y, kept = run_op("Dropout", LIKE, np.float32(0.75), np.True_, outputs=2)
    assert_matches(y, kept * np.float32(4))
    assert stats.binomtest(int(kept.sum()), COUNT, 0.25).pvalue > UNLIKELY


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [("RandomNormalLike", [LIKE]), ("Bernoulli", [LIKE / 2]), ("Dropout", [LIKE, np.float32(0.5), np.True_])],
)
def test_numbers_depend_on_the_seed_and_not_on_the_backend(op_type, inputs, backend):
    kind = int if op_type == "Dropout" else float
    first = run_op(op_type, *inputs, seed=kind(1))
    assert_matches(run_op(op_type, *inputs, seed=kind(1), backend=backend), first, tolerance=0)
    assert (run_op(op_type, *inputs, seed=kind(2), backend=backend) != first).any()
