"""A user's kernel can change no value but its own outputs, and only by returning them."""

import numpy as np
import pytest

import opstep
from opstep.runtime.ops import user_kernels
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, run_op


@pytest.fixture
def run_with(monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})

    def run(function, **options):
        opstep.kernel("Mine", domain="test")(function)
        return run_op("Mine", np.ones(2, np.float16), domain="test", **options)

    return run


def test_inputs_are_read_only(run_with):
    with pytest.raises(opstep.Error, match="read-only"):
        run_with(lambda x: np.negative(x, out=x))


def test_results_are_copied(run_with):
    kept = np.zeros(2)
    assert not np.shares_memory(run_with(lambda x: kept), kept)


def test_a_list_is_a_sequence_only_if_it_holds_arrays(run_with):
    assert_matches(run_with(lambda x: [1, 2]), np.array([1, 2]))
    assert_matches(run_with(lambda x: [x, x[:1]]), [np.ones(2, np.float16), np.ones(1, np.float16)])


@pytest.mark.parametrize(
    ("function", "outputs", "words"),
    [
        (lambda x: None, 1, 'the kernel returned None for "y0"'),
        (lambda x: object(), 1, "not an array of numbers or strings"),
        (lambda x: x, 2, "the op has 2 outputs, but its kernel gave 1"),
    ],
)
def test_a_bad_result_is_named(run_with, function, outputs, words):
    with pytest.raises(opstep.Error, match=words):
        run_with(function, outputs=outputs)
