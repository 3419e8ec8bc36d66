"""Keeping tensors on the device of an ONNX Runtime provider between steps, through I/O binding."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime

from opstep.runtime.dialects.onnx.ort_providers import WEBGPU, drop, lock_of, traits_of
from opstep.runtime.dialects.onnx.ort_session import Session, Unsupported, failure, run_op, session_for
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.device import HostArray, Resident
from opstep.runtime.values.dtypes import onnx_dtype
from opstep.runtime.values.tensor import Tensor, Value, loader_of, lod_of, resident, with_lod, wrap

_COPIES_KEPT = 2
"""Statistics pass over a tensor several times, and a difference takes two tensors."""


class Buffer(Resident):
    """One `OrtValue` on a device."""

    def __init__(self, device: OrtDevice, value: Any) -> None:
        self.device, self.value = device, value
        self.place, self.nbytes = device.name, value.tensor_size_in_bytes()
        self.copy: HostArray | None = None

    def __call__(self) -> HostArray:
        copy = self.copy
        return self.device.download(self) if copy is None else copy

    def __del__(self, drop: Callable[[object, str], None] = drop) -> None:  # At exit, the module's names are gone.
        drop(self, self.device.provider)


class OrtDevice:
    def __init__(self, provider: str) -> None:
        self.provider, self._traits = provider, traits_of(provider)
        self.name = self._traits.place
        self._lock = lock_of(provider)
        self._uploaded: weakref.WeakKeyDictionary[Tensor, Buffer] = weakref.WeakKeyDictionary()
        self._looked_at: deque[weakref.ref[Buffer]] = deque()

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on this device, unless the device has no arithmetic for its dtype."""
        if tensor.dtype.name not in self._traits.dtypes or self._own_buffer(tensor):
            return tensor
        return with_lod(resident(tensor.dtype, tensor.shape, self.upload(tensor.numpy())), lod_of(tensor))

    def upload(self, array: HostArray) -> Buffer:
        array = np.asarray(array, order="C")
        with self._lock:
            try:
                return Buffer(self, onnxruntime.OrtValue.ortvalue_from_numpy(array, self._traits.device, 0))
            except Exception as error:  # ONNX Runtime's exceptions share no other base.
                raise failure(error) from error

    def download(self, buffer: Buffer) -> HostArray:
        """Copy a buffer to the host. The last few copies stay with their buffers."""
        with self._lock:
            copy: HostArray = buffer.value.numpy()
            buffer.copy = copy
            self._looked_at.append(weakref.ref(buffer))
            if len(self._looked_at) > _COPIES_KEPT and (oldest := self._looked_at.popleft()()):
                oldest.copy = None
        return copy

    def run_op(self, op: Op, inputs: Sequence[Value]) -> tuple[list[Value], float]:
        """The op's outputs, each where its kernel leaves it, and the seconds that it took."""
        if self.provider == WEBGPU and _computes_on_nothing(op, inputs):
            raise Unsupported("an empty tensor could crash it")
        session = session_for(op, inputs, self.provider)
        if session.raw or not session.only_numbers:
            return run_op(op, inputs, self.provider)
        with self._lock:
            operands = self._operands(session, inputs)
            try:
                results, seconds = self._run(session, operands)
            except Exception as error:
                raise failure(error) from error
        values = iter(results)
        return [next(values) if name else None for name in op.outputs], seconds

    def _operands(self, session: Session, inputs: Sequence[Value]) -> dict[str, Buffer | HostArray]:
        """A kernel wants some of its inputs on the host, such as the sizes of a reshape."""
        operands: dict[str, Buffer | HostArray] = {}
        for (index, name), memory in zip(session.inputs, session.inference.get_input_memory_infos(), strict=True):
            tensor = inputs[index]
            assert isinstance(tensor, Tensor)
            operands[name] = self._fetch(tensor) if _is_on_device(memory) else np.asarray(tensor.numpy(), order="C")
        return operands

    def _run(self, session: Session, operands: dict[str, Buffer | HostArray]) -> tuple[list[Tensor], float]:
        binding = session.inference.io_binding()
        for name, operand in operands.items():
            if isinstance(operand, Buffer):
                binding.bind_ortvalue_input(name, operand.value)
            else:
                binding.bind_cpu_input(name, operand)
        for name, memory in zip(session.outputs, session.inference.get_output_memory_infos(), strict=True):
            binding.bind_output(name, self._traits.device if _is_on_device(memory) else "cpu")
        start = perf_counter()
        session.inference.run_with_iobinding(binding)
        self._wait()
        seconds = perf_counter() - start
        return [self._tensor(value) for value in binding.get_outputs()], seconds

    def _wait(self) -> None:
        """WebGPU's run returns once the work is queued, and only a read waits for the queue."""
        if self.provider == WEBGPU:
            self._marker.numpy()

    @functools.cached_property
    def _marker(self) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32), self._traits.device, 0)

    def _tensor(self, value: Any) -> Tensor:
        if value.device_name() == "cpu":
            return wrap(np.array(value.numpy()))
        return resident(onnx_dtype(value.element_type()), tuple(value.shape()), Buffer(self, value))

    def _fetch(self, tensor: Tensor) -> Buffer:
        """The tensor's data on this device. One that lives elsewhere moves once, and the copy dies with it."""
        buffer = self._own_buffer(tensor) or self._uploaded.get(tensor)
        if buffer is None:
            buffer = self._uploaded[tensor] = self.upload(tensor.numpy())
        return buffer

    def _own_buffer(self, tensor: Tensor) -> Buffer | None:
        data = loader_of(tensor)
        return data if isinstance(data, Buffer) and data.device is self else None


def _computes_on_nothing(op: Op, inputs: Sequence[Value]) -> bool:
    """WebGPU's products and its softmax end the process if they sum over an axis of size 0. Moving data is safe."""
    if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].size:
        return False
    semantics = semantics_of(op)
    return not (semantics.elementwise or semantics.family in ("data", "shape"))


def _is_on_device(memory: Any) -> bool:
    return bool(memory.name != "Cpu" and memory.mem_type == onnxruntime.OrtMemType.DEFAULT)


@functools.cache
def ort_device(provider: str) -> OrtDevice | None:
    """There is one of each, so that all sessions share the weights on it. None if tensors cannot stay there."""
    tells_places = hasattr(onnxruntime.InferenceSession, "get_input_memory_infos")  # ONNX Runtime 1.23 does not.
    return OrtDevice(provider) if traits_of(provider).device and tells_places else None
