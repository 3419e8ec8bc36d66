"""`diagnose` on recorded PyTorch calls, whose results are more than their outputs."""

import pytest
import torch

import opstep


def diagnosed(function, *args):
    return opstep.diagnose(opstep.record(function, *args))


def test_a_nan_that_an_optimizer_leaves_in_a_weight():
    layer = torch.nn.Linear(2, 2).half()
    optimizer = torch.optim.Adam(layer.parameters())

    def step(x):
        loss = layer(x).sum()
        loss.backward()
        optimizer.step()
        return loss

    result = diagnosed(step, torch.tensor([[0.0, 1.0]]).half())
    assert result.culprit.type == "addcdiv_"
    assert "underflows float16" in result.findings[0].message and "updated value" in result.findings[0].message


def test_a_nan_that_only_python_reads():
    logged = []
    result = diagnosed(lambda x: logged.append(x.log().sum().item()) or x + 1, torch.tensor([-1.0, 1.0]))
    assert result.culprit.type == "log"


def test_a_hidden_overflow_is_weighed_though_python_reads_the_loss():
    logged = []

    def step(x):
        loss = (x * x.pow(2).mean().rsqrt()).sum()
        logged.append(loss.item())
        return loss

    result = diagnosed(step, torch.full((4,), 300.0).half())
    assert result.culprit.type.startswith("pow") and "changes an output" in result.findings[0].message


def test_a_backward_op_is_named_with_its_forward_op():
    weight = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
    result = diagnosed(lambda x: (weight * x).sqrt().sum().backward(), torch.ones(2))
    assert 'in the backward pass of "sqrt"' in result.summary and "derivative" in result.findings[0].advice


def test_a_size_that_is_written_in_the_code():
    with pytest.warns(UserWarning, match="raised"):
        origin = diagnosed(lambda x: x.relu().reshape(1, 6), torch.ones(4, 6)).findings[1]
    assert "batch size 1 baked in" in origin.message and "x.shape[0]" in origin.advice
