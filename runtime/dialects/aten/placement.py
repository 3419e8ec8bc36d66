"""Between opstep's tensors and torch's. An op of a recording runs on the device on which it was recorded."""

import functools

import numpy as np
import torch

from opstep.runtime.dialects.aten.overloads import NUMPY_DTYPES, TORCH_DTYPES
from opstep.runtime.primitives.on_torch.device import TorchDevice, torch_device
from opstep.runtime.values.tensor import Tensor, Value, describe, wrap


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
    device, dtype = device_named("cpu" if tensor.is_cpu else str(tensor.device)), NUMPY_DTYPES[tensor.dtype]
    if device.holds(dtype):
        return wrap(tensor, device)
    # The panels and the analyses look at complex numbers, float8 and the wide unsigned types on the host.
    return wrap((tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor).cpu().numpy().view(dtype))


def unwrapped(value: Value, device_name: str) -> torch.Tensor:
    if not isinstance(value, Tensor) or value.dtype not in TORCH_DTYPES:
        raise ValueError(f"torch cannot compute with a {describe(value)}")
    device = device_named(device_name)
    if device.holds(value.dtype):
        return device.fetch(value)
    array = value.numpy().copy("K")
    native = torch.from_numpy(array.view(np.uint8) if array.itemsize == 1 else array)
    return native.view(TORCH_DTYPES[value.dtype]).to(device.where)
