"""A replay gives the bits of the eager run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opstep
from opstep.runtime.dialects.aten.recording import tensors
from tests.runtime.dialects.aten.eager import assert_same_bits, check_replay, training_step


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 4, 1),
        nn.Dropout2d(),
    )


def dropped():
    return nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.3), nn.GELU(), nn.Linear(9, 2))


def under_autocast(inner, x):
    with torch.autocast("cpu", torch.bfloat16):
        return inner(x)


def partly_without_gradients(inner, x):
    with torch.no_grad():
        target = inner(x * 2)
    return inner(x) - target + inner(x).detach()


def hooked():
    module = dropped()
    module[0].register_forward_hook(lambda module, args, result: result * 3)
    module[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return module


def packed(inner, x):
    return inner(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]))[0].data


def writing_rows(inner, x):
    rows = torch.empty(3, 6)
    for row in range(3):
        rows[row] = inner(x[row] + (rows[row - 1].clone() if row else 0))
    rows[:, 1:3].mul_(2)
    return rows


MODULES = {
    "convolutional": (convolutional, (4, 3, 12, 12)),
    "dropout": (dropped, (5, 6)),
    "a vector": (dropped, (6,)),
    "autocast": (lambda: Calling(dropped(), under_autocast), (5, 6)),
    "no_grad and detach": (lambda: Calling(dropped(), partly_without_gradients), (5, 6)),
    "hooks": (hooked, (5, 6)),
    "custom function": (lambda: Calling(dropped(), lambda inner, x: Doubled.apply(inner(x) * 9)), (5, 6)),
    "checkpoint": (lambda: Calling(dropped(), lambda inner, x: checkpoint(inner, x, use_reentrant=False)), (5, 6)),
    "reentrant checkpoint": (
        lambda: Calling(dropped(), lambda inner, x: checkpoint(inner[1:], inner[0](x), use_reentrant=True)),
        (5, 6),
    ),
    "lstm": (lambda: Calling(nn.LSTM(6, 4, 2, bidirectional=True), lambda inner, x: inner(x)[0]), (5, 3, 6)),
    "packed gru": (lambda: Calling(nn.GRU(6, 4), packed), (5, 3, 6)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 7)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)), (5, 6)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2)), (2, 3, 7)),
    "upsampling": (
        lambda: nn.Sequential(nn.ConvTranspose2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Upsample(9, mode="bilinear")),
        (1, 2, 4, 4),
    ),
    "lazy": (lambda: nn.LazyLinear(3), (5, 6)),
    "scripted": (lambda: torch.jit.trace(nn.Sequential(nn.Linear(6, 2)), torch.ones(5, 6)), (5, 6)),
    "rrelu": (lambda: nn.Sequential(nn.Linear(6, 6), nn.RReLU(), nn.RMSNorm(6), nn.PReLU()), (5, 6)),
    "bags": (lambda: Calling(nn.EmbeddingBag(9, 4, max_norm=1), lambda inner, x: inner(x.argsort())), (5, 6)),
    "masks": (lambda: Calling(nn.Linear(6, 6), lambda inner, x: inner(x)[x > 0]), (5, 6)),
    "rows in place": (lambda: Calling(nn.Linear(6, 6), writing_rows), (3, 6)),
    "complex": (lambda: Calling(nn.Linear(6, 8), lambda inner, x: (torch.fft.rfft(inner(x)).conj() ** 2).imag), (5, 6)),
    "linear algebra": (lambda: Calling(nn.Linear(4, 4), lambda inner, x: torch.linalg.solve(inner(x), x)), (4, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_forward_and_backward_pass(name, tmp_path):
    make, shape = MODULES[name]
    program = check_replay(lambda: training_step(make(), torch.randn(shape)))
    assert not program.notes

    program.save(tmp_path / "step.opstep")
    first = opstep.run(program)
    for again in (program, tmp_path / "step.opstep"):
        for fetch, got in opstep.run(again).items():
            assert_same_bits(got, first[fetch], fetch)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters),
        lambda parameters: torch.optim.AdamW(parameters, foreach=True),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
    ],
)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_optimizer_step(optimizer, earlier_steps):
    def make():
        module = convolutional()
        step, args, _ = training_step(module, torch.randn(4, 3, 8, 8), optimizer=optimizer(module.parameters()))
        for _ in range(earlier_steps):
            step(*args)
        return step, args, module

    program = check_replay(make)
    assert {"0.weight@NEW", "1.running_var@NEW"} <= program.block.variables.keys()


def test_operands_that_start_at_odd_addresses_give_the_same_bits(tmp_path):
    """The weights of a safetensors file do, and BLAS then adds in another order."""
    torch.manual_seed(0)
    weight, x = torch.randn(1 + 300 * 768)[1:].view(300, 768), torch.randn(3 + 768)[3:].view(1, 768)
    opstep.record(lambda x: F.linear(x, weight), x).save(tmp_path / "odd.opstep")
    assert_same_bits(opstep.run(tmp_path / "odd.opstep")["output"], F.linear(x, weight))


FUNCTIONS = {
    "vmap of grad": torch.func.vmap(torch.func.grad(lambda x: x.sin().sum())),
    "forward mode": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "float8": lambda x: x.t().to(torch.float8_e4m3fn).t(),
    "sizes from data": lambda x: (x.round().unique(return_counts=True), x.nonzero()),
    "an empty tensor": lambda x: torch.cat([x[:0], x[:0]]).add_(1).sum(0),
    "a resized output": lambda x: (torch.add(x, 1, out=torch.empty(0)), (x * 2).resize_(3) + 1),
    "the input itself": lambda x: x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_unusual_function(name):
    check_replay(lambda: (FUNCTIONS[name], [torch.randn(5, 4)]))


def test_a_step_with_a_gradient_scaler_and_a_gradient_penalty():
    def make():
        module, scaler = dropped(), torch.amp.GradScaler("cpu", 8.0)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)

        def step(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
            loss = slope.norm() + module(x).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            return loss

        return step, [torch.randn(5, 6)], module

    check_replay(make)


def test_another_feed_may_differ_where_the_recorded_one_was_expanded():
    program = opstep.record(lambda x: x * 2, torch.ones(1, 2).expand(2, 2))
    assert opstep.run(program, [[1, 2], [3, 4]])["output"].tolist() == [[2, 4], [6, 8]]


def test_one_hot_takes_other_labels():
    program = opstep.record(lambda labels: F.one_hot(labels, num_classes=3), torch.tensor([1, 1]))
    assert opstep.run(program, [2, 0])["output"].tolist() == [[0, 0, 1], [1, 0, 0]]


def test_channels_last_keeps_its_strides():
    def make():
        x = torch.randn(4, 3, 12, 12).to(memory_format=torch.channels_last)
        return training_step(convolutional().to(memory_format=torch.channels_last), x)

    check_replay(make)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_fused_path_for_inference_is_taken_as_in_eager_torch(mode):
    def make():
        return mode()(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().__call__), [torch.randn(2, 5, 8)]

    assert [op.type for op in check_replay(make).ops] == ["_transformer_encoder_layer_fwd"]


def test_inference_mode_records_the_same_ops_as_no_grad():
    module, x = convolutional().eval(), torch.randn(1, 3, 8, 8)
    programs = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            programs.append(opstep.record(module, x))
    assert [op.type for op in programs[0].ops] == [op.type for op in programs[1].ops]
    assert_same_bits(opstep.run(programs[1])["output"], module(x))


def test_random_ops_draw_the_same_and_leave_the_users_generators_alone():
    def make():
        own = torch.Generator().manual_seed(3)

        def draw(x):
            noise = [torch.randn(7), torch.rand_like(x), torch.randperm(9), torch.randn(4, generator=own)]
            return (
                *noise,
                torch.multinomial(x, 2),
                torch.distributions.Gamma(x, x).sample(),
                torch.dropout(x, 0.5, True),
            )

        return draw, [torch.rand(20) + 0.1]

    program = check_replay(make)
    before = torch.get_rng_state()
    opstep.run(program)
    assert torch.equal(before, torch.get_rng_state())


def test_the_settings_of_the_recording_hold_in_the_replay():
    torch.set_default_dtype(torch.float64)
    try:
        program = opstep.record(lambda n: (n / 3) @ torch.ones(3), torch.arange(3))
    finally:
        torch.set_default_dtype(torch.float32)
    assert opstep.run(program)["output"].dtype == np.float64

    x = torch.randn(4, 4)
    program = opstep.record(torch.mm, x, x)
    with torch.autocast("cpu", torch.bfloat16):
        got = opstep.run(program)["output"]
    assert_same_bits(got, x @ x)


def test_a_replay_is_cut_off_from_the_users_tensors():
    module, x = convolutional(), torch.randn(4, 3, 8, 8)
    step, args, _ = training_step(module, x, optimizer=torch.optim.SGD(module.parameters(), 0.1))
    program = opstep.record(step, *args)
    first = opstep.run(program)

    x.zero_()
    for tensor in module.state_dict().values():
        tensor.data.fill_(7)
    for name, got in opstep.run(program).items():
        assert_same_bits(got, first[name], name)
    assert all((tensor == 7).all() for tensor in module.state_dict().values())


def test_another_feed_gives_that_feeds_gradients():
    module, labels = dropped().eval(), torch.tensor([0, 1, 1])

    def step(x, labels):
        module.zero_grad()
        F.cross_entropy(module(x), labels).backward()

    program = opstep.record(step, torch.randn(3, 6), labels)
    other = torch.randn(3, 6)
    step(other, labels)
    assert_same_bits(opstep.run(program, {"x": other})["0.weight@GRAD"], module[0].weight.grad)


@pytest.mark.parametrize("backend", ["torch:cpu", "onnxruntime"])
def test_the_sessions_backend_does_not_change_a_replay(backend):
    module, x = convolutional().eval(), torch.randn(1, 3, 8, 8)
    program = opstep.record(module, x)
    for _ in range(2):  # ONNX Runtime is given a whole program the second time, if it can be.
        assert_same_bits(opstep.run(program, backend=backend)["output"], module(x))


def test_large_weights_that_are_copied_side_by_side_stay_apart(monkeypatch):
    monkeypatch.setattr(tensors, "_BLOCK", 1 << 20)
    weights = [torch.randn(size + 1)[1:] for size in (70_000, 70_001, 300_000, 70_002, 200_000)]
    weights.insert(1, torch.randn(70_001, dtype=torch.float64))
    expected, arrays = [-weight for weight in weights], [weight.numpy() for weight in weights]
    program = opstep.record(lambda: [-weight for weight in weights])
    for array in arrays:
        array[:] = 0
    for got, wanted in zip(opstep.run(program).values(), expected, strict=True):
        assert_same_bits(got, wanted)
