"""Modules, exported programs and torch's files as the source of a session."""

import copy

import numpy as np
import pytest
import torch

import opstep
from tests.runtime.dialects.aten.eager import assert_same_bits


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.Tanh())

    def forward(self, x, gate, twice=False):
        return self.body(x) * torch.sigmoid(gate) * (2 if twice else 1)


torch.manual_seed(0)
MODULE, X, GATE = Gated().eval(), torch.randn(2, 40), torch.randn(2, 30)


@pytest.mark.parametrize(
    "inputs", [(X, GATE.numpy(), True), {"gate": GATE, "twice": True, "x": X}], ids=["tuple", "dict"]
)
def test_a_module_opens_with_its_tree_and_source_lines(inputs):
    session = opstep.debug(MODULE, inputs)
    by_type = {op.type: op for op in session.program.ops}
    assert by_type["Tanh"].module == ("body", "1")
    assert by_type["Sigmoid"].source.file == __file__ and "torch.sigmoid(gate)" in by_type["Sigmoid"].source.code
    session.cont()
    np.testing.assert_allclose(session.outputs["output"], MODULE(X, GATE, True).detach(), rtol=1e-5, atol=1e-6)


class Nested(torch.nn.Module):
    def forward(self, x):
        return {"logits": x + 1, "absent": None, "states": (x * 2, x * 3), "x": -x}


def test_outputs_are_named_after_their_place_in_the_result():
    outputs = opstep.run(Nested().eval(), X)
    assert list(outputs)[:3] == ["logits", "states.0", "states.1"]
    assert "x" not in outputs, "that is the input's name"
    for got, expected in zip(outputs.values(), [X + 1, X * 2, X * 3, -X], strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_decoder_from_transformers_opens_with_its_defaults():
    from transformers import GPT2Config, GPT2LMHeadModel

    decoder = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)).eval()
    ids = torch.tensor([[3, 1, 4, 1, 5]])
    session = opstep.debug(decoder, ids)
    session.cont()
    assert "use_cache=False" in session.notes[0]
    np.testing.assert_allclose(session.outputs["logits"], decoder(ids).logits.detach(), rtol=1e-5, atol=1e-6)
    assert opstep.compare(session, decoder).ok


def test_a_module_needs_inputs_that_it_takes():
    with pytest.raises(opstep.Error, match="example inputs"):
        opstep.debug(MODULE)
    with pytest.raises(opstep.Error, match="The Gated raises TypeError on these inputs"):
        opstep.debug(MODULE, X)


def test_a_module_that_fails_in_an_op_opens_up_to_that_op():
    session = opstep.debug(MODULE, (GATE, X))
    assert "does not export" in session.notes[0]
    stop = session.cont()
    assert stop.reason == "error" and stop.op.module == ("body", "0")


def test_a_module_that_does_not_export_is_recorded_quietly(capfd):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x.log() if x.max() > 0 else x

    result = opstep.diagnose(Branching().eval(), X)
    assert "x.log()" in result.culprit.source.code
    (note,) = result.session.notes
    assert "does not export to ONNX, so it was recorded" in note and "\n" not in note
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("only_inside", [False, True])
def test_a_module_in_training_mode_is_recorded_and_left_as_it_was(only_inside):
    module = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(40))
    module.training = not only_inside
    twin, x = copy.deepcopy(module), X.clone()
    session = opstep.debug(module, x)
    assert "training mode" in session.notes[0]
    assert torch.equal(x, X)
    for name, tensor in twin.state_dict().items():
        assert torch.equal(module.state_dict()[name], tensor), name
    session.cont()
    assert_same_bits(session.outputs["output"], twin(x))


def test_what_a_module_assigns_and_draws_is_put_back():
    class Initialising(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.scale = torch.nn.Buffer(torch.zeros(2)), torch.nn.Parameter(torch.ones(2))
            self.is_ready, self.head = False, torch.nn.LazyLinear(1)

        def forward(self, x):
            self.mean, self.scale.data, self.is_ready, self.last = x + 1, x * 2, True, x
            return self.head(torch.dropout(x - self.mean, 0.5, True) * self.scale)

    module, state = Initialising(), torch.get_rng_state()
    opstep.debug(module, torch.ones(2))
    assert (module.mean.tolist(), module.scale.tolist(), module.is_ready) == ([0, 0], [1, 1], False)
    assert not hasattr(module, "last") and torch.equal(torch.get_rng_state(), state)
    assert module(torch.ones(2)).shape == (1,)


def test_gradients_of_an_export_and_of_a_recording_point_to_record():
    exported = opstep.debug(MODULE, (X, GATE)).program
    assert "detach" in opstep.append_backward(exported, "output", "x").notes[-1]
    with pytest.raises(opstep.Error, match="record the backward pass too"):
        opstep.append_backward(opstep.record(MODULE, X, GATE), "output", "x")


def test_an_exported_program_opens_with_its_names_and_lines():
    rows = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(MODULE, (X, GATE), dynamic_shapes=(rows, rows))
    program = opstep.load(exported)
    assert_same_bits(opstep.run(program)["output"], MODULE(X, GATE))
    assert list(program.block.weights) == ["body.0.weight", "body.0.bias"]
    assert program.op("tanh").module == ("body", "1")
    assert "torch.sigmoid(gate)" in program.op("sigmoid").source.code

    feed = {"gate": torch.randn(5, 30), "x": torch.randn(5, 40)}
    assert_same_bits(opstep.run(exported, feed)["output"], MODULE(**feed))


def test_a_branch_of_an_exported_program_is_recorded_behind_a_guard():
    class Conditional(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    program = opstep.load(torch.export.export(Conditional(), (torch.ones(2),)))
    assert_same_bits(opstep.run(program, [2, 3])["output"], torch.tensor([2.0, 3]).sin())
    with pytest.raises(opstep.Error, match="another path"):
        opstep.run(program, [-2, -3])


@pytest.mark.parametrize("name", ["model.pt", "model.pth", "legacy.pt", "model.pt2"])
def test_a_pickle_is_refused_with_a_way_to_load_it(name, tmp_path):
    if name.endswith("pt2"):
        torch.export.save(torch.export.export(MODULE, (X, GATE)), tmp_path / name)
    else:
        torch.save(MODULE.state_dict(), tmp_path / name, _use_new_zipfile_serialization="legacy" not in name)
    with pytest.raises(opstep.Error, match=r"holds a pickle.*load it yourself.*torch\.(export\.)?load\(path\)"):
        opstep.debug(tmp_path / name)
