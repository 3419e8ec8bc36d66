"""Dtypes, transfers and memory."""

from collections.abc import Sequence
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from opstep.runtime.primitives import arrays, buffers
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import DTYPES_BY_NAME, dtype_name

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_TO_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
"""The dtypes that torch can compute with. It can only store the wide unsigned ones and float8."""

arrays.NUMPY_DTYPES.update({getattr(torch, name): d for name, d in DTYPES_BY_NAME.items() if hasattr(torch, name)})


def in_host_memory(x: torch.Tensor) -> bool:
    """A subclass may keep its data anywhere, whatever device it names."""
    return type(x) is torch.Tensor and x.is_cpu


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x`, but never a strided view on a GPU. MPS sorts and convolves those wrongly (pytorch issues 175187, 180984)."""
    return x if in_host_memory(x) else x.contiguous()


@arrays.device_namespace.register
def _namespace(x: torch.Tensor) -> Any:
    return array_api_compat.torch


@arrays.device_library.register
def _library(x: torch.Tensor) -> Any:
    return torch


@arrays.host_view.register
def _host_view(x: torch.Tensor) -> Array:
    return x.numpy() if in_host_memory(x) and x.dtype is not torch.bfloat16 else x


@buffers.lend.register
def _lend(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
    if in_host_memory(like) and dtype is not torch.bfloat16:
        return torch.from_numpy(buffers.empty(shape, arrays.NUMPY_DTYPES[dtype]))
    return None


@arrays.native_dtype.register
def _native_dtype(like: torch.Tensor, dtype: Any) -> Any:
    native = _TO_TORCH.get(np.dtype(dtype))
    if native is None or (native in (torch.float64, torch.complex128) and like.device.type == "mps"):
        raise arrays.NeedsHost(f"the device has no {dtype_name(np.dtype(dtype))}")
    return native


@arrays.beside.register
def _beside(like: torch.Tensor, host: Any) -> torch.Tensor:
    if isinstance(host, torch.Tensor):
        return host
    array = np.array(host, order="C")
    native = _native_dtype(like, array.dtype)
    tensor = (
        torch.from_numpy(array.view(np.int16)).view(native) if native is torch.bfloat16 else torch.from_numpy(array)
    )
    return tensor if in_host_memory(like) else tensor.to(like.device)


@arrays.to_host.register
def _to_host(x: torch.Tensor) -> HostArray:
    host = x.cpu()
    return host.view(torch.int16).numpy().view("bfloat16") if x.dtype is torch.bfloat16 else host.numpy()


@arrays.free_bytes.register
def _free_bytes(like: torch.Tensor) -> int:
    if like.device.type != "cuda":
        return arrays.free_bytes(None)
    cached = torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
    return torch.cuda.mem_get_info(like.device)[0] + cached
