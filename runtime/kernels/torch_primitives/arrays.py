"""Dtypes, transfers and memory."""

from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from opstep.runtime.device import HostArray
from opstep.runtime.dtypes import DType, dtype_name
from opstep.runtime.kernels import arrays

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_TO_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
"""The dtypes that torch can compute with. It can only store the wide unsigned ones and float8."""


@arrays.device_namespace.register
def _namespace(x: torch.Tensor) -> Any:
    return array_api_compat.torch


@arrays.dtype_of.register
def _dtype_of(x: torch.Tensor) -> DType:
    return np.dtype(str(x.dtype).removeprefix("torch."))


@arrays.native_dtype.register
def _native_dtype(like: torch.Tensor, dtype: Any) -> Any:
    native = _TO_TORCH.get(np.dtype(dtype))
    if native is None or (like.device.type == "mps" and native in (torch.float64, torch.complex128)):
        raise arrays.NeedsHost(f"the device has no {dtype_name(np.dtype(dtype))}")
    return native


@arrays.beside.register
def _beside(like: torch.Tensor, host: Any) -> torch.Tensor:
    array = np.array(host, order="C")
    native = _native_dtype(like, array.dtype)
    return torch.from_numpy(array.view(np.int16) if native is torch.bfloat16 else array).view(native).to(like.device)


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
