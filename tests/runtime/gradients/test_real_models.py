"""The gradient of every weight of MiniLM and of ResNet-50."""

import functools
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import opstep
from opstep.runtime.ir.program import EMPTY
from tests.backends import BACKENDS, Recording
from tests.real_models import model_feed, model_path, tokens

TORCH_OPS = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Relu")},
    "MatMul": torch.matmul,
    "Cast": lambda x, to: x.double(),
    "Shape": lambda x: torch.tensor(x.shape),
    "Gather": lambda x, i, axis=0: x[(*[slice(None)] * axis, i)],
    "Unsqueeze": lambda x, axes: functools.reduce(torch.unsqueeze, axes, x),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Slice": lambda x, start, end, axis, step: x.narrow(int(axis), int(start), int(end - start)),
    "Softmax": lambda x, axis: x.softmax(axis),
    "ReduceMean": lambda x, axes, **attrs: x.mean([int(axis) for axis in axes], keepdim=True),
    "Conv": lambda x, w, bias, strides, pads, **attrs: F.conv2d(x, w, bias, strides, pads[:2]),
    "MaxPool": lambda x, kernel_shape, strides, pads, **attrs: F.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "Gemm": lambda x, w, bias, **attrs: F.linear(x, w, bias),
}


def in_float64(program, changes=EMPTY):
    def wide(variable):
        return replace(variable, dtype=np.dtype(np.float64)) if variable.dtype == np.float32 else variable

    block = program.block
    weights = {
        name: opstep.Tensor(w.numpy().astype(np.float64) + changes.get(name, 0)) if w.dtype == np.float32 else w
        for name, w in block.weights.items()
    }
    ops = tuple(replace(op, attrs={"to": onnx.TensorProto.DOUBLE}) if op.type == "Cast" else op for op in block.ops)
    block = replace(block, ops=ops, weights=weights, variables={n: wide(v) for n, v in block.variables.items()})
    return replace(program, block=block, feeds=tuple(map(wide, program.feeds)))


class Problem:
    """A model, a random gradient for its output, and what torch's autograd makes of that in float64."""

    def __init__(self, model):
        self.program = program = opstep.load(model_path(model))
        self.loss, self.feed = program.fetches[0].name, tokens(32) if model == "minilm" else model_feed(model)
        if model == "resnet50":  # On a plain background, rounding would choose among the equal elements of a MaxPool.
            self.feed["pixel_values"] += 0.1 * np.random.default_rng(0).standard_normal((1, 3, 224, 224))
        self.wide_feed = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in self.feed.items()}
        given = {name: w.numpy() for name, w in in_float64(program).block.weights.items()} | self.wide_feed
        self.wrt = [name for name, x in given.items() if x.dtype == np.float64 and x.size > 1]
        values = {name: torch.tensor(x, requires_grad=name in self.wrt) for name, x in given.items()}
        for op in program.ops:
            values[op.outputs[0]] = TORCH_OPS[op.type](*(values[name] for name in op.inputs), **op.attrs)
        self.relus = {op.outputs[0]: values[op.outputs[0]].detach().numpy() for op in program.ops if op.type == "Relu"}
        self.seed = np.random.default_rng(0).standard_normal(values[self.loss].shape)
        gradients = torch.autograd.grad(values[self.loss], [values[name] for name in self.wrt], torch.tensor(self.seed))
        self.expected = {name: gradient.numpy() for name, gradient in zip(self.wrt, gradients, strict=True)}

    def gradients(self, program, feed, backend="numpy"):
        s = opstep.debug(opstep.append_backward(program, self.loss, self.wrt), feed, backend=backend)
        s.run_to(f"{self.loss}@GRAD/Expand")
        s.step()
        s.set(f"{self.loss}@GRAD", self.seed.astype(s.scope[self.loss].dtype))
        # In float32 a few of ResNet's ReLUs land on the other side of 0, and the gradient jumps there. So the backward
        # pass starts from torch's side of each.
        for name, value in self.relus.items() if s.scope[self.loss].dtype == np.float32 else ():
            s.set(name, value.astype(np.float32))
        assert s.cont().reason == "done"
        outputs = s.outputs
        return {name: outputs[f"{name}@GRAD"] for name in self.wrt}

    def worst_error(self, gradients):
        """Relative to each gradient's norm. Those of the attention keys' biases are zero but for rounding."""
        assert [d.shape for d in gradients.values()] == [d.shape for d in self.expected.values()]
        norms = {name: np.linalg.norm(d) for name, d in self.expected.items()}
        floor = 1e-3 * np.median(list(norms.values()))
        return max(np.linalg.norm(gradients[name] - d) / max(norms[name], floor) for name, d in self.expected.items())


@pytest.fixture(scope="module", params=["minilm", "resnet50"])
def problem(request):
    return Problem(request.param)


def test_float64_against_torch_and_finite_differences(problem):
    gradients = problem.gradients(in_float64(problem.program), problem.wide_feed)
    assert len(gradients) > 100
    assert problem.worst_error(gradients) < 1e-10

    rng, step = np.random.default_rng(1), 1e-10  # So small that no ReLU changes sides.
    direction = {name: rng.random(d.shape) - 0.5 for name, d in gradients.items() if name not in problem.feed}

    def loss(h):
        moved = in_float64(problem.program, {name: h * d for name, d in direction.items()})
        return (opstep.run(moved, problem.wide_feed)[problem.loss] * problem.seed).sum()

    slope = sum(np.vdot(gradients[name], d) for name, d in direction.items())
    assert slope == pytest.approx((loss(step) - loss(-step)) / (2 * step), rel=1e-5)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_float32_on_each_backend(problem, backend):
    recording = Recording(backend)
    error = problem.worst_error(problem.gradients(problem.program, problem.feed, recording))
    assert error < 1e-4
    assert not recording.fallbacks


@pytest.mark.parametrize(("model", "message"), [("minilm-int8", "MatMulInteger .* and 33 more"), ("silero", 'If "')])
def test_ops_without_a_rule_are_named(model, message):
    program = opstep.load(model_path(model))
    wrt = "input" if model == "silero" else "embeddings.LayerNorm.weight"
    with pytest.raises(opstep.Error, match=message):
        opstep.append_backward(program, program.fetches[0].name, wrt)
