"""A device for machines without a GPU. It computes real values on the CPU, but is as strict as CUDA.

It raises when host and device tensors mix, when a value is read without a transfer, and when an index is out of
range, which would end a CUDA context. It lacks what CUDA or MPS lacks, and it counts transfers.
"""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opstep.runtime.backends.torch_backend import TorchBackend
from opstep.runtime.primitives import arrays
from opstep.runtime.primitives.on_torch.device import TorchDevice

aten = torch.ops.aten

# torch keeps the index on a wrapper, so its own code passes this device on, as it would a GPU.
WHERE = torch.device("cpu", 1)

FLOATS_ONLY = {
    *("mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm", "convolution"),
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
}
"""Ops that torch's CPU device has for integers, and CUDA has not."""

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
"""Ops that take their indices from the host too."""

CHECKED_ON_DEVICE = INDEXING | {
    *("index_select", "gather", "take", "embedding", "index_add", "index_add_", "index_copy", "index_copy_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
    *("index_reduce", "index_reduce_", "nll_loss_forward", "nll_loss2d_forward", "max_unpool2d", "max_unpool3d"),
}


class DeviceMisuse(BaseException):
    """Code did what a GPU would not survive. No `except Exception` can turn this into a fallback or an op error."""


@dataclass
class Transfers:
    """The size in bytes of each copy."""

    uploads: list = field(default_factory=list)
    downloads: list = field(default_factory=list)

    def clear(self):
        self.uploads.clear()
        self.downloads.clear()


@dataclass
class Limits:
    float64: bool = True
    largest_allocation: float = math.inf


transfers = Transfers()
limits = Limits()


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, data):
        if data.dtype is torch.float64 and not limits.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, **layout, dtype=data.dtype, device=WHERE)
        tensor.held = data
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def numpy(self, *args, **kwargs):
        raise DeviceMisuse("a device tensor was read without a transfer")

    __array__ = __dlpack__ = tolist = numpy

    def __repr__(self):
        return f"DeviceTensor({self.held})"


@arrays.native_dtype.register
def native_dtype(like: DeviceTensor, dtype):
    """Kernels learn what MPS lacks from the type of a tensor's device, which here is "cpu"."""
    seen = like if limits.float64 else SimpleNamespace(device=torch.device("mps"))
    return arrays.native_dtype.dispatch(torch.Tensor)(seen, dtype)


def dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    target = kwargs.get("device")
    if not on_device and target != WHERE:
        return func(*args, **kwargs)
    name = func.overloadpacket.__name__
    if name == "_local_scalar_dense":
        raise DeviceMisuse("a device tensor was read without a transfer")
    if name in FLOATS_ONLY and not tensors[0].is_floating_point():
        raise NotImplementedError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    if name == "_to_copy":
        if on_host or target not in (None, WHERE):
            (transfers.uploads if on_host else transfers.downloads).append(args[0].nbytes)
    elif name == "copy_" and on_host:
        (transfers.uploads if on_host[0] is args[1] else transfers.downloads).append(args[1].nbytes)
    elif name in INDEXING and isinstance(args[0], DeviceTensor):
        if len(args) > 2 and not isinstance(args[2], DeviceTensor) and args[2].ndim:
            raise DeviceMisuse(f"{func} got its values from the host")
        transfers.uploads.extend(tensor.nbytes for tensor in on_host if tensor.ndim)
    elif on_device and any(tensor.ndim or name in ("cat", "stack", *INDEXING) for tensor in on_host):
        raise DeviceMisuse(f"{func} expected all tensors to be on the same device")

    plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.held, (args, kwargs))
    if target is not None:
        plain_kwargs["device"] = torch.device("cpu")
    try:
        result = func(*plain_args, **plain_kwargs)
    except (IndexError, RuntimeError) as error:
        if name in CHECKED_ON_DEVICE and "out of" in str(error):
            raise DeviceMisuse(f"device-side assert triggered in {func}: {error}") from error
        raise
    if target not in (None, WHERE):
        return result
    if torch.Tag.inplace_view in func.tags:  # As in a vector times a matrix: the wrapper's shape has to follow.
        with torch._C._DisableTorchDispatch():
            func(*args, **kwargs)

    def wrapped(data):
        for tensor in tensors:
            if data is getattr(tensor, "held", tensor):  # The op worked in place.
                return tensor
        if not func.is_view and data.nbytes > limits.largest_allocation:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {data.nbytes / 2**20:.2f} MiB. GPU 0")
        return DeviceTensor(data)

    return tree_map_only(torch.Tensor, wrapped, result)


class Factories(TorchDispatchMode):
    """Sees the ops that name the device but take no tensor from it."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Saves importing the compiler.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Literals(TorchFunctionMode):
    """torch builds a tensor from Python data below the dispatcher, where the device would be lost."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        wanted = kwargs.get("device") == WHERE or (func is torch.Tensor.new_tensor and args[0].device == WHERE)
        return result.to(WHERE) if wanted and type(result) is torch.Tensor else result


class StandInDevice(TorchDevice):
    def upload(self, array):
        with Factories():
            return super().upload(array)

    def allocation(self, array):
        return super().allocation(array.held)


class StandInBackend(TorchBackend):
    """With `float64=False` it is like MPS."""

    def __init__(self, *, float64=True):
        name = "stand-in" if float64 else "stand-in-mps"
        super().__init__(StandInDevice(name, WHERE, lacks=() if float64 else ("float64",)))
        self.repeatable = False
        self._float64 = float64

    def _on_device(self, *args):
        limits.float64 = self._float64
        try:
            with Literals(), Factories():
                return super()._on_device(*args)
        finally:
            limits.float64 = True

    def _value(self, result):
        if type(result) is torch.Tensor:
            raise DeviceMisuse("a kernel returned a torch tensor that is on the host")
        return super()._value(result)
