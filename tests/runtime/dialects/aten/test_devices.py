"""A recording on each of torch's devices. `make gpu-check` runs these on a real GPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import opstep
from opstep.runtime.backends import get_backend
from tests.backends import DEVICE_BACKENDS
from tests.runtime.dialects.aten.eager import as_array

TORCH_DEVICES = [name for name in DEVICE_BACKENDS if isinstance(name, str) and not name.startswith("onnxruntime")]
pytestmark = pytest.mark.parametrize("backend", TORCH_DEVICES)


class Tagger(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.convolution = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU(inplace=True))
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)

    def forward(self, ids):
        return self.attention(self.convolution(self.embedding(ids).mT).mT)


def recorded_step(module, ids, device):
    optimizer = torch.optim.AdamW(module.parameters())

    def step(ids):
        loss = nn.functional.cross_entropy(module(ids.to(device)).mT, ids.to(device) % 16)
        loss.backward()
        optimizer.step()
        return loss.item()

    return opstep.record(step, ids)


def test_a_training_step_replays_on_the_device_that_it_ran_on(backend, tmp_path):
    torch.manual_seed(0)
    device = get_backend(backend).device
    module = Tagger(dropout=0.2).to(device.where)
    program = recorded_step(module, torch.randint(20, (4, 9)), device.where)
    assert not program.notes
    program.save(tmp_path / "step.opstep")
    for source in (program, tmp_path / "step.opstep"):
        session = opstep.debug(source)
        assert session.cont().reason == "done"
        assert session.scope["embedding"].place == device.name
        # A GPU adds gradients with atomics, in any order. Other random numbers would move them by far more.
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(
                session.outputs[f"{name}@GRAD"], as_array(parameter.grad), 1e-3, 1e-6, err_msg=name
            )
    assert opstep.diagnose(program).ok


def test_a_recording_on_the_device_agrees_with_one_on_the_cpu(backend):
    torch.manual_seed(0)
    module, ids, where = Tagger(dropout=0), torch.randint(20, (4, 9)), get_backend(backend).device.where
    there = opstep.record(copy.deepcopy(module).to(where), ids.to(where))
    result = opstep.compare(opstep.debug(there), opstep.debug(opstep.record(module, ids)), 1e-2)
    assert result.ok, result


def test_an_index_out_of_range_is_explained_and_the_device_lives_on(backend):
    where = get_backend(backend).device.where
    module = Tagger(dropout=0).to(where)
    with pytest.warns(UserWarning, match="ends with the op that raised"):
        program = opstep.record(module, torch.tensor([[3, 20]], device=where))
    assert 'comes from the feed "ids"[0, 1] = 20' in str(opstep.diagnose(program))
    assert torch.ones(2, device=where).sum() == 2
