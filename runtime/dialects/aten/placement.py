"""Between opstep's tensors and torch's. An op of a recording runs on the device on which it was recorded."""

import functools

import numpy as np
import torch

from opstep.runtime.dialects.aten.overloads import TORCH_DTYPES
from opstep.runtime.primitives.on_torch.device import TorchDevice, torch_device
from opstep.runtime.values.tensor import Tensor, Value, array_of, describe, device_of, wrap


@functools.cache
def device_named(name: str) -> TorchDevice:
    where = torch.device(name)
    if where.type != "cpu" and not (
        torch.get_device_module(where).is_available()
        and (where.index or 0) < torch.get_device_module(where).device_count()
    ):
        raise NotImplementedError(f'the op was recorded on "{name}", and this machine has no such device')
    return torch_device("mps" if where.type == "mps" else name)


def wrapped(tensor: torch.Tensor) -> Tensor:
    """The tensor as a value, with its strides. Nobody may write to it from now on."""
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.clone()  # Their memory does not hold what they show.
    return wrap(tensor, device_named("cpu" if tensor.is_cpu else str(tensor.device)))


def unwrapped(value: Value, device: TorchDevice) -> torch.Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.dtype not in TORCH_DTYPES:
        raise ValueError(f"torch cannot compute with a {describe(value)}")
    if device_of(value) is device:
        native: torch.Tensor = array_of(value)
        return native
    if device.holds(value.dtype):
        return device.fetch(value)
    data = torch.tensor(np.ascontiguousarray(value.numpy()).reshape(-1).view(np.uint8), device=device.where)
    return data.view(TORCH_DTYPES[value.dtype]).reshape(value.shape)
