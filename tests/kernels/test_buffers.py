"""The pool of memory for large results, and the kernels' paths that use it."""

import numpy as np
import pytest
import torch

from opstep.runtime.kernels.buffers import SMALLEST, Pool
from tests.kernels.harness import assert_matches, one_op, run_onnxruntime, run_op
from tests.kernels.nn_cases import Draw

BYTE = np.dtype("uint8")


@pytest.mark.parametrize("derive", [lambda x: x[5:].T, memoryview, torch.from_numpy, lambda x: x.view("int32")[1:]])
def test_memory_is_lent_again_only_when_nothing_refers_to_it(derive):
    pool = Pool(10 * SMALLEST)
    first = pool.empty([SMALLEST], BYTE)
    address, derived = first.ctypes.data, derive(first)
    del first
    second = pool.empty([SMALLEST], BYTE)
    assert second.ctypes.data != address
    del derived
    assert pool.empty([2, SMALLEST // 8], np.dtype("float32")).ctypes.data == address


def test_idle_memory_is_given_up_before_the_pool_grows():
    pool = Pool(100 * SMALLEST)
    for size in range(SMALLEST, SMALLEST + 50):
        pool.empty([size], BYTE)
        assert pool.nbytes == size


def test_past_its_limit_the_pool_hands_out_ordinary_arrays():
    pool = Pool(2 * SMALLEST)
    arrays = [pool.empty([SMALLEST], BYTE) for _ in range(3)]
    assert [array.flags.owndata for array in arrays] == [False, False, True]
    assert pool.nbytes == 2 * SMALLEST


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Clip"])
def test_large_elementwise_results(op_type):
    d = Draw(0)
    x, row = d.array(3, 100, 90), d.array(2, 1, 1, 90)
    x.flat[:3] = np.nan, np.inf, -np.inf
    bounded = [[x, np.float32(-1), np.float32(1)], [x, np.float32(2), np.float32(1)]]
    for inputs in {"Relu": [[x]], "LeakyRelu": [[x]], "Clip": bounded}.get(op_type, [[x, row], [row, x]]):
        assert_matches(run_op(op_type, *inputs), run_onnxruntime(*one_op(op_type, inputs))[0], 0)
