"""The pool of memory for large results, and the kernels' paths that use it."""

import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import opstep
from opstep.runtime.primitives.buffers import SMALLEST, Pool
from tests.backends import BACKENDS
from tests.runtime.dialects.onnx.kernels.harness import assert_matches, one_op, run_onnxruntime, run_op
from tests.runtime.dialects.onnx.kernels.nn_cases import Draw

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


def churn(pool, held, rounds, first=0):
    """Borrow, return and release. Each array that is held is filled with its own number."""
    for number in range(first, first + rounds):
        array = pool.empty([SMALLEST + number % 3], BYTE)
        array[:] = number % 256
        held[number % 5] = number % 256, array
        if number % 7 == 6:
            pool.release()


def assert_in_order(pool, held):
    """Nothing was lent twice, and the pool still lends, takes back and lets go."""
    for number in range(10):
        pool.empty([SMALLEST + number % 3], BYTE)[:] = 255 - number
    assert all((array == number).all() for number, array in held.values())
    held.clear()
    assert not pool.empty([SMALLEST], BYTE).flags.owndata
    pool.release()
    assert pool.nbytes == 0


def interrupt_at(line):
    remaining = iter(range(line, -1, -1))

    def trace(frame, event, argument):
        if event == "line" and frame.f_globals["__name__"] == Pool.__module__ and not next(remaining):
            raise KeyboardInterrupt
        return trace

    return trace


def test_an_interrupt_at_any_line_leaves_the_pool_in_order():
    for line in range(1000):
        pool, held, tracer = Pool(8 * SMALLEST), {}, sys.gettrace()
        sys.settrace(interrupt_at(line))
        try:
            churn(pool, held, 9)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert_in_order(pool, held)
    assert 100 < line < 999


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no interval timer")
def test_real_signals_leave_the_pool_in_order():
    pool, held, rng = Pool(8 * SMALLEST), {}, random.Random(0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        for _ in range(500):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 3e-4))
                churn(pool, held, 10**6)
            assert_in_order(pool, held)
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def test_threads_never_get_the_same_memory():
    pool, holdings, interval = Pool(20 * SMALLEST), [{}, {}, {}], sys.getswitchinterval()
    threads = [threading.Thread(target=churn, args=(pool, held, 2000, 50 * i)) for i, held in enumerate(holdings)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert all(len(held) == 5 for held in holdings)
    assert_in_order(pool, {(i, slot): held.pop(slot) for i, held in enumerate(holdings) for slot in range(5)})


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Relu", "LeakyRelu", "Clip"])
@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_large_elementwise_results(op_type, backend):
    d = Draw(0)
    x, row = d.array(3, 100, 90), d.array(2, 1, 1, 90)
    x.flat[:3] = np.nan, np.inf, -np.inf
    bounded = [[x, np.float32(-1), np.float32(1)], [x, np.float32(2), np.float32(1)]]
    for inputs in {"Relu": [[x]], "LeakyRelu": [[x]], "Clip": bounded}.get(op_type, [[x, row], [row, x]]):
        assert_matches(run_op(op_type, *inputs, backend=backend), run_onnxruntime(*one_op(op_type, inputs))[0], 0)


def large_cases():
    d = Draw(0)
    x, channel, matrix = d.array(2, 30, 70, 71), d.array(30), d.array(71, 20) / 8
    pooling = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return [
        *[(op_type, [x], {}) for op_type in ("Sigmoid", "HardSigmoid", "HardSwish", "Erf", "Softmax")],
        ("Softmax", [x], {"axis": 1}),
        ("LeakyRelu", [x], {"alpha": -2.0}),
        ("Pow", [x, np.float32(2)], {}),
        ("Pow", [x, np.float32(3)], {}),
        ("Add", [(x * 99).astype("int32"), np.int32(3)], {}),
        ("Relu", [(x * 99).astype("int32")], {}),
        ("Clip", [(x * 99).astype("int64"), None, np.int64(7)], {}),
        *[("Cast", [x * 9], {"to": to}) for to in (3, 7, 9, 10, 11)],
        ("Concat", [x, x[:, :7]], {"axis": 1}),
        ("Concat", [np.array(["a", "bc"] * 3000)] * 2, {"axis": 0}),
        ("MatMul", [x, matrix], {}),
        ("MatMul", [matrix.T, x.mT], {}),
        ("MatMulInteger", [d.array(2, 100, 90, dtype="uint8"), d.array(90, 400, dtype="uint8"), np.uint8(9)], {}),
        ("DynamicQuantizeLinear", [x], {"outputs": 3}),
        ("Conv", [x[:1], d.array(8, 30, 1, 1) / 8, channel[:8]], {}),
        ("ConvTranspose", [x, d.array(30, 2, 2, 3) / 8], {"strides": [2, 3]}),
        ("ConvTranspose", [x, d.array(30, 2, 4, 4) / 16], {"strides": [2, 2], "pads": [1, 0, 1, 2]}),
        ("BatchNormalization", [x, channel, channel, channel, np.abs(channel) + 1], {}),
        ("LayerNormalization", [x, matrix[:, 0]], {}),
        ("MaxPool", [x], pooling),
        ("AveragePool", [x], pooling | {"dilations": [2, 1]}),
        ("Resize", [x, None, np.float32([1, 1, 2, 3])], nearest),
        ("Resize", [x[:, :2], None, np.float32([1, 2, 1, 9])], nearest),
    ]


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_large_results_are_whole_and_leave_inputs_alone(backend):
    for op_type, inputs, attrs in large_cases():
        model, feed = one_op(op_type, inputs, **attrs)
        expected = run_onnxruntime(model, feed)
        for given in {name: np.roll(x, 1) if x.size > 9 else x for name, x in feed.items()}, feed:
            session = None  # The first run leaves other values in the memory that the second gets.
            session = opstep.debug(model, given, backend=backend)
            session.cont()
        assert_matches(list(session.outputs.values()), expected, context=f"{op_type} {attrs}")
        assert_matches([np.asarray(session.scope[name]) for name in feed], list(feed.values()), 0, op_type)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_dynamic_quantization_shows_what_is_not_finite_in_its_scale(backend, odd):
    scale = run_op("DynamicQuantizeLinear", np.float32([1, odd, -2]), outputs=3, backend=backend)[1]
    assert_matches(scale, np.array(abs(odd), "float32"))
