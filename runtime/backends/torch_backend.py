"""The backend for CUDA, ROCm and Apple GPUs, and for torch's CPU device."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opstep.runtime.backends.base import Backend
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.backends.shapes import measure
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.calling import QUIET, Occurrence, Result
from opstep.runtime.ops.dialect import dialect_of
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.on_torch.device import TorchDevice, torch_device
from opstep.runtime.primitives.on_torch.settings import own_settings
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType, dtype_name
from opstep.runtime.values.tensor import (
    Tensor,
    Value,
    array_of,
    device_of,
    is_about_shapes,
    lod_of,
    tensors_in,
    to_python,
    with_lod,
    wrap,
)

# torch has no one exception for a dtype, rank or op that a device lacks.
_LACKS = re.compile(
    r"not (currently |yet )?(implemented|supported)|(does not|doesn't|only) supports?|unsupported"
    r"|does not have a deterministic implementation|unable to find an engine|CU(DNN|BLAS)_STATUS_NOT_SUPPORTED",
    re.IGNORECASE,
)


class TorchBackend(Backend):
    device: TorchDevice

    def __init__(self, device: TorchDevice, *, tf32: bool = False) -> None:
        self.name = device.name + ("+tf32" if tf32 else "")
        self.device = device
        self.repeatable = device.where.type == "cpu"  # A GPU adds with atomics, in any order.
        self.shape_results = {}
        self._device_type = device.where.type
        self._tf32 = tf32
        self._host = NumpyBackend()

    def place(self, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(self.place(item) for item in value)
        if isinstance(value, Tensor) and device_of(value) is not self.device and self.device.holds(value.dtype):
            return with_lod(wrap(self.device.upload(_host_array(value)), self.device), lod_of(value))
        return value

    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        if kernel is None:
            return self._on_host(op, kernel, inputs, occurrence, "")
        if kernel.host_only:
            reason = "a user's kernel takes NumPy arrays" if kernel.user else "its kernel is written for the host alone"
            return self._on_host(op, kernel, inputs, occurrence, reason)
        if measured := measure(op, kernel, inputs, occurrence):
            return measured
        steering = _steering_positions(kernel)
        dtypes: tuple[DType | None, ...] = ()
        only_shapes, lacking = True, None
        for value in inputs:
            if len(dtypes) not in steering and value is not None:
                for operand in (value,) if type(value) is Tensor else tensors_in(value):
                    if not is_about_shapes(operand):
                        only_shapes = False
                        lacking = lacking if self.device.holds(operand.dtype) else operand.dtype
            dtypes += (value.dtype if type(value) is Tensor else None,)
        if only_shapes:
            reason = "random numbers are drawn there" if kernel.is_random else ""
            return self._on_host(op, kernel, inputs, occurrence, reason)
        if lacking is not None:
            return self._on_host(op, kernel, inputs, occurrence, f"{self.device.name} has no {dtype_name(lacking)}")
        call = dialect_of(op).caller(op, kernel, dtypes)
        try:
            with self.device.lock:
                return self._on_device(call, op, kernel, inputs, occurrence)
        except (RuntimeError, TypeError) as error:
            self.device.raise_if_out_of_memory(error)
            if not isinstance(error, NotImplementedError) and not _LACKS.search(str(error)):
                raise
            reason = re.split(r"\n|\. ", str(error), maxsplit=1)[0].rstrip(".") or f"{self.device.name} lacks this op"
        return self._on_host(op, kernel, inputs, occurrence, reason)

    def _on_device(
        self,
        call: Callable[..., Sequence[Any]],
        op: Op,
        kernel: Kernel,
        inputs: Sequence[Value],
        occurrence: Occurrence,
    ) -> Result:
        steering, device = _steering_positions(kernel), self.device
        arguments: list[Any] = []
        for value in inputs:
            convert = _host_array if len(arguments) in steering else device.fetch
            arguments.append(convert(value) if type(value) is Tensor else to_python(value, convert))
        settings = own_settings(self._device_type, tf32=self._tf32)
        try:
            stop_clock = device.start_clock()
            results = QUIET.copy().run(call, op, kernel, arguments, occurrence)
            seconds = stop_clock()
        finally:
            if settings is not None:
                settings.close()
        return list(map(self._value, results)), "", seconds

    def _on_host(
        self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence, reason: str
    ) -> Result:
        outputs, note, seconds = self._host.run(op, kernel, inputs, occurrence)
        if not all(map(is_about_shapes, outputs)):
            outputs = [value if is_about_shapes(value) else self.place(value) for value in outputs]
        return outputs, note or (reason and f"ran on the host: {reason}"), seconds

    def _value(self, result: Any) -> Value:
        if isinstance(result, torch.Tensor):
            return wrap(result, self.device)
        if isinstance(result, list):
            return tuple(self._value(item) for item in result)
        if result is None or isinstance(result, dict):
            return result
        tensor = wrap(np.asarray(result))
        return tensor if is_about_shapes(tensor) else self.place(tensor)


def _host_array(tensor: Tensor) -> HostArray:
    return device_of(tensor).download(array_of(tensor))


@functools.cache
def _steering_positions(kernel: Kernel) -> frozenset[int]:
    names = inspect.signature(kernel.function).parameters
    return frozenset(position for position, name in enumerate(names) if name in kernel.host_inputs)


def torch_backend(name: str) -> TorchBackend:
    """The backend for "torch:cpu", "mps", "cuda" or "cuda:N". The last two may end in "+tf32"."""
    if name == "torch:cpu":
        return TorchBackend(torch_device("cpu"))
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UsageError('The backend "mps" needs a Mac with Apple silicon, and a build of torch for it.')
        return TorchBackend(torch_device("mps"))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise UsageError(
            f'The backend "{name}" needs a build of torch for CUDA or ROCm, and torch {torch.__version__} is not one. '
            'Install one as pytorch.org describes, or use "torch:cpu".'
        )
    if not count:
        raise UsageError(
            f'The backend "{name}" needs a GPU. torch finds none: check the driver and CUDA_VISIBLE_DEVICES.'
        )
    number = name.removesuffix("+tf32").partition(":")[2]
    index = int(number) if number else torch.cuda.current_device()
    if index >= count:
        raise UsageError(f'There is no "cuda:{index}": the last GPU of this machine is "cuda:{count - 1}".')
    return TorchBackend(torch_device(f"cuda:{index}"), tf32=name.endswith("+tf32"))


def torch_backend_names() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "torch:cpu"]
