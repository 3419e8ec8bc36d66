"""Putting back what a module's call assigns. What it writes in place, the recorder puts back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from opstep.runtime.dialects.aten.randomness import default_generator


@contextlib.contextmanager
def state_kept(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards its attributes, its tensors' `data` and the default generators are as before.

    A lazy module keeps the parameters that it has made.
    """
    with contextlib.ExitStack() as undo:
        devices = {torch.device("cpu")}
        for inner in module.modules():
            tensors = [*inner.parameters(recurse=False), *inner.buffers(recurse=False)]
            if any(map(is_lazy, tensors)):
                continue
            for members in (vars(inner), inner._parameters, inner._buffers, inner._modules):
                if isinstance(members, dict):  # A scripted module keeps its own in C++.
                    undo.callback(_restore, members, dict(members))
            for tensor in tensors:
                undo.callback(setattr, tensor, "data", tensor.data)
                devices.add(tensor.device)
        for generator in [default_generator(device) for device in devices if device.type != "meta"]:
            undo.callback(generator.set_state, generator.get_state())
        yield


def _restore(members: dict[str, Any], before: dict[str, Any]) -> None:
    members.update(before)
    for name in members.keys() - before.keys():
        del members[name]
