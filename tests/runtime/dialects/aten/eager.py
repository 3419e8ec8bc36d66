"""Holding a replay against eager torch."""

import numpy as np
import torch

import opstep
from opstep.runtime.dialects.aten.structure import named_parts


def as_array(tensor):
    return opstep.Tensor(tensor.detach().resolve_conj().resolve_neg()).numpy()


def assert_same_bits(got, expected, name=""):
    expected = as_array(expected) if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if got.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(got, expected, err_msg=name)
        raise AssertionError(f"{name} differs in the sign of a zero or the bits of a NaN")


def check_replay(make):
    """`make` builds a function, its arguments and perhaps a module. One copy runs eagerly, and another is recorded.

    The replay must give the eager run's results and gradients, and the new values of the weights that it changed.
    """
    torch.manual_seed(0)
    function, args, *modules = make()
    expected = {name: part for name, part in named_parts(function(*args)) if isinstance(part, torch.Tensor)}
    for module in modules:
        expected |= {f"{name}@GRAD": p.grad for name, p in module.named_parameters() if p.grad is not None}
    torch.manual_seed(0)
    function, args, *_ = make()
    program = opstep.record(function, *args)
    fetches = [variable.name for variable in program.fetches]
    assert fetches and fetches == list(expected), fetches
    for module in modules:
        for name, tensor in module.state_dict(keep_vars=True).items():
            if f"{name}@NEW" in program.block.variables:
                expected[f"{name}@NEW"] = tensor
            elif name in program.block.weights:
                assert_same_bits(program.block.weights[name].numpy(), tensor, name)
    for name, got in opstep.run(program, fetch=list(expected)).items():
        assert_same_bits(got, expected[name], name)
    return program


def training_step(module, *inputs, optimizer=None, loss=lambda result: result.float().square().mean()):
    """What `check_replay` needs for one step."""

    def step(*inputs):
        value = loss(module(*inputs))
        value.backward()
        if optimizer is not None:
            optimizer.step()
        return value

    return step, inputs, module
