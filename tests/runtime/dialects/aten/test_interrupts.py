"""An interrupt at any moment of an op leaves torch's settings as the user had them."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opstep
from opstep.runtime.backends import get_backend
from opstep.runtime.dialects.aten.replay import replay
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.on_torch.device import TorchDevice
from tests.runtime.backends.test_torch import OP, changed, default_float64, precisions


def interrupt(job, moment):
    """Python handles a signal when a function begins and when one in C returns. This raises at one such moment."""
    moments = itertools.count()

    def profile(frame, event, arg):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        job()
    finally:
        sys.setprofile(None)


def after_each_interrupt(attempt):
    """Yields each moment, once `attempt(moment)` has been interrupted there."""
    for moment in itertools.count():
        try:
            attempt(moment)
        except KeyboardInterrupt:
            pass
        else:
            assert moment > 50
            return
        yield moment


def settings():
    modes = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.empty(0).device
    return precisions(), torch.get_default_dtype(), modes, torch.get_rng_state().numpy().tobytes()


def on_the_backend():
    backend, x = get_backend("torch:cpu"), opstep.Tensor(torch.ones(64, 64))
    return lambda: backend.run(OP, Kernel(lambda x: x @ x), [x], (0,))


def replaying(op_type, function):
    program = opstep.record(function)
    op = next(op for op in program.ops if op.type == op_type)
    values = {name: opstep.Tensor(array) for name, array in opstep.run(program, fetch=list(op.inputs)).items()}
    return lambda: replay(op, None, [values[name] for name in op.inputs], (0,))


def random_op():
    with default_float64():
        return replaying("rand", lambda: torch.rand(3))


def op_without_gradients():
    return replaying("mkldnn_rnn_layer", torch.no_grad()(lambda: torch.nn.LSTM(2, 2)(torch.ones(1, 1, 2))))


@pytest.mark.parametrize("make", [on_the_backend, random_op, op_without_gradients])
def test_an_interrupt_leaves_the_users_settings_and_no_lock(make):
    job = make()
    with (
        default_float64(),
        torch.autocast("cpu", torch.bfloat16),
        torch.device("meta"),
        changed(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    ):
        job()
        before = settings()
        for moment in after_each_interrupt(lambda moment: interrupt(job, moment)):
            assert settings() == before, moment

    def lock_is_free():
        if is_free := TorchDevice.lock.acquire(blocking=False):
            TorchDevice.lock.release()
        return is_free

    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(lock_is_free).result()


def test_torch_works_after_an_interrupt_of_a_recorded_call():
    x = torch.ones(2)
    job = torch.inference_mode()(lambda moment: interrupt(lambda: torch.nn.functional.softmax(x, 0), moment))
    try:
        for moment in after_each_interrupt(lambda moment: opstep.record(job, moment)):
            assert torch._C._len_torch_dispatch_stack() == 0, moment
            assert torch.nn.functional.softmax(x, 0).tolist() == [0.5, 0.5], moment
    finally:
        while torch._C._len_torch_function_stack():  # An idle one that torch has put back must not reach other tests.
            torch._C._pop_torch_function_stack()
