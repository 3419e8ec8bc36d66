"""`compare` with a recording on either side."""

import io

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opstep

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, scale=0.25, axis=-1, activation=F.gelu):
        super().__init__()
        self.scale, self.axis, self.activation = scale, axis, activation
        self.norm, self.qkv, self.linear = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = q @ k.transpose(1, 2) * self.scale
        x = x + scores.softmax(self.axis) @ v
        return x + self.activation(self.linear(x))


def network(**changes):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(**changes), Block()).eval()


def recording(function):
    return opstep.debug(opstep.record(function, X))


def export(module):
    file = io.BytesIO()
    torch.onnx.export(module, (X,), file, input_names=["input"], output_names=["output"], dynamo=False)
    return opstep.debug(onnx.load_from_string(file.getvalue()), X)


@pytest.mark.parametrize(("changes", "code"), [({"scale": 1.0}, "self.scale"), ({"axis": 1}, "softmax")])
def test_two_versions_of_the_code(changes, code):
    culprit = opstep.compare(recording(network(**changes)), recording(network())).culprit
    assert culprit.module == ("1",) and code in culprit.source.code


def test_autocast_against_float32():
    def under_autocast(module):
        return torch.autocast("cpu", torch.bfloat16)(lambda input: module(input))

    assert opstep.compare(recording(under_autocast(network())), recording(network())).ok
    culprit = opstep.compare(recording(under_autocast(network(axis=1))), recording(network()), 1e-2).culprit
    assert (culprit.type, culprit.module) == ("_softmax", ("1",))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_an_export_against_the_eager_run_is_answered_with_a_line():
    assert opstep.compare(export(network()), recording(network())).ok
    wrong, right = export(network(activation=F.relu)), recording(network())
    line = right.program.op("gelu_1").source.line
    result = opstep.compare(wrong, right)
    assert result.culprit.name == "/1/Relu" and f"test_comparing.py:{line}" in str(result)
    assert opstep.compare(right, wrong).culprit.name == "gelu_1"


def test_a_wrong_gradient_is_weighed_past_a_closing_item():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def step(module):
        def run(x):
            loss = module(x).square().mean()
            loss.backward()
            return loss.item()

        return run

    wrong = opstep.compare(
        recording(step(network(activation=lambda x: Doubling.apply(F.gelu(x))))), recording(step(network()))
    )
    assert wrong.culprit.source.code == "return gradient * 2"
    scaled = opstep.compare(recording(step(network(scale=1.0))), recording(step(network())))
    assert "self.scale" in scaled.culprit.source.code and "breaks the outputs" not in str(scaled)


def test_where_an_operand_lay_in_memory_is_not_given_as_a_cause():
    torch.manual_seed(0)
    weight = torch.randn(1 + 16 * 16)[1:].view(16, 16)
    other = weight * 1.5
    result = opstep.compare(recording(lambda x: x @ weight), recording(lambda x: x @ other))
    assert result.culprit.attrs["alignments"] and "alignments" not in str(result)
