import numpy as np
import pytest
import torch

import opstep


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


def test_what_cannot_be_exported_is_named():
    with pytest.raises(opstep.Error, match="example inputs"):
        opstep.debug(MODULE)
    with pytest.raises(opstep.Error, match="could not export the Gated"):
        opstep.debug(MODULE, (GATE, X))
