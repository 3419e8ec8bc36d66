"""Shape arithmetic that repeats is run once, and nothing but its speed shows that."""

import numpy as np
import onnxruntime
import pytest

import opstep
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.ops import user_kernels
from tests.backends import BACKENDS
from tests.programs import parse

LOOKALIKES = parse("""
g (float[2, 3] x, float[3, 2] y, int64[2] wide, int32[4] narrow, int64[1, 2] row) => (
    int64[2] a, int64[2] b, int64[2] c, int64[1] d, int64[2] e, int32[4] f, int64[1, 2] g, int64[2] h,
    int64[1, 2] i, int64[1, 2] j, int64[2] k
) {
    [first] a = Shape(x)  [again] b = Shape(x)  c = Shape(y)  d = Shape<start=1>(x)
    [negate] e = Neg(wide)  f = Neg(narrow)  g = Neg(row)  h = Abs(e)
    i = ConstantOfShape<value=int64[1] {5}>(wide)  j = ConstantOfShape<value=int64[1] {6}>(wide)
    [twin] k = Neg(wide)
}""")
FEED = {
    "x": np.ones((2, 3), np.float32),
    "y": np.ones((3, 2), np.float32),
    "wide": np.array([1, 2], np.int64),
    "narrow": np.array([1, 2], np.int64).view(np.int32),
    "row": np.array([[1, 2]], np.int64),
}


class Counting(NumpyBackend):
    def __init__(self):
        super().__init__()
        self.ran = []

    def run(self, op, *others):
        self.ran.append(op.name)
        return super().run(op, *others)


def outputs(backend):
    session = opstep.debug(LOOKALIKES, FEED, backend=backend)
    session.cont()
    return session.outputs


def test_only_the_ops_that_repeat_another_are_left_out():
    backend = Counting()
    outputs(backend)
    assert {op.name for op in opstep.load(LOOKALIKES).ops} - set(backend.ran) == {"again", "twin"}


@pytest.mark.parametrize("backend", [*BACKENDS, "onnxruntime"], ids=str)
def test_ops_and_operands_that_look_alike_keep_their_own_results(backend):
    expected = onnxruntime.InferenceSession(LOOKALIKES.SerializeToString()).run(None, FEED)
    for got, wanted in zip(outputs(backend).values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_an_edited_op_is_run():
    session = opstep.debug(LOOKALIKES, FEED)
    session.set_op("again", {"end": 1})
    session.set_op("twin", function=lambda x: x * 10)
    session.cont()
    assert [session.outputs[name].tolist() for name in "abek"] == [[2, 3], [2], [-1, -2], [10, 20]]


def test_a_kernel_of_the_users_runs_every_time_and_slows_no_other_op(monkeypatch):
    monkeypatch.setattr(user_kernels, "_current", {})
    opstep.kernel("Neg")(lambda x: x * 10)
    backend = Counting()
    assert outputs(backend)["k"].tolist() == [10, 20]
    assert "twin" in backend.ran and "again" not in backend.ran
