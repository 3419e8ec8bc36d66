"""A torch device that two threads use, or that is full."""

import threading

import numpy as np
import pytest
import torch

import opstep
from opstep.runtime.backends import get_backend
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives import statistics
from opstep.runtime.values.tensor import wrap
from tests import stand_in
from tests.backends import STAND_IN
from tests.runtime.dialects.onnx.kernels.harness import one_op

OP = Op("op", "Mine", ("x",), ("y",))
X = np.float32([[1, np.nan, 0], [-np.inf, 3, 0]])
SUMMARIES = [
    statistics.statistics,
    statistics.value_range,
    statistics.count_zeros,
    statistics.has_nan,
    statistics.has_inf,
    statistics.all_finite,
    lambda tensor: statistics.histogram(tensor, bins=4).counts.tolist(),
    lambda tensor: statistics.take(tensor, (1, slice(None))).tolist(),
]


@pytest.fixture
def users_bfloat16():
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    yield
    torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_second_thread_does_not_lose_its_settings_when_the_first_finishes(users_bfloat16):
    backend, inside, finished, seen = get_backend("torch:cpu"), threading.Event(), threading.Event(), []

    def second(x):
        inside.set()
        finished.wait(10)
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return x

    thread = threading.Thread(target=backend.run, args=(OP, Kernel(second), [wrap(X)], (0,)))

    def first(x):
        thread.start()
        inside.wait(0.3)
        return x

    backend.run(OP, Kernel(first), [wrap(X)], (0,))
    finished.set()
    thread.join()
    assert seen == ["ieee"]
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_all_work_on_a_device_is_done_under_its_lock(monkeypatch):
    unlocked, work, dispatch = [], [], stand_in.dispatch

    def watched(func, args, kwargs):
        if not func.is_view:
            (work if STAND_IN.device.lock._is_owned() else unlocked).append(func)
        return dispatch(func, args, kwargs)

    monkeypatch.setattr(stand_in, "dispatch", watched)
    session = opstep.debug(*one_op("Log", [X]), backend=STAND_IN, precision="float16")
    session.cont()
    opstep.diagnose(session)
    tensor = session.scope["y0"]
    for summary in (*SUMMARIES, np.asarray, lambda tensor: tensor[::-1]):
        summary(tensor)
    assert len(work) > 50 and not unlocked


@pytest.mark.parametrize("summary", SUMMARIES)
def test_a_full_device_leaves_its_summaries_to_the_host(summary, monkeypatch):
    tensor = STAND_IN.place(wrap(X))
    monkeypatch.setattr(stand_in.limits, "largest_allocation", 0)
    assert summary(tensor) == summary(wrap(X))
