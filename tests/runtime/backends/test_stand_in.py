"""The stand-in is worth something only if it catches what CUDA would."""

import numpy as np
import pytest
import torch

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.tensor import wrap
from tests.backends import STAND_IN
from tests.stand_in import DeviceMisuse, transfers


def run(function):
    x = STAND_IN.place(wrap(np.float32([1, 2, 3])))
    transfers.clear()
    return STAND_IN.run(Op("op", "Test", ("x",), ("y",)), Kernel(function), [x], (0,))[0][0]


MISTAKES = {
    "a factory without a device": lambda x: x + torch.ones(3),
    "a NumPy operand": lambda x: np.ones(3) + np.asarray(x),
    "a result on the host": lambda x: torch.ones(3),
    "item": lambda x: x * x[0].item(),
    "a condition": lambda x: x if x.max() > 0 else -x,
    "tolist": lambda x: x.tolist(),
    "an index out of range": lambda x: x[torch.tensor([3], device=x.device)],
    "a gather out of range": lambda x: x.gather(0, torch.tensor([-1], device=x.device)),
    "a device index into the host": lambda x: torch.ones(9)[x.long()],
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_catches(mistake):
    with pytest.raises(DeviceMisuse):
        run(MISTAKES[mistake])


def test_it_computes_and_counts_transfers():
    y = run(lambda x: x * x.cpu().sum().item() + torch.tensor([1, 0, 0], device=x.device) + torch.tensor(1.0))
    assert (transfers.uploads, transfers.downloads) == ([24], [12])
    assert y.place == "stand-in" and y.numpy().tolist() == [8, 13, 19]
