"""The backend that steps with ONNX Runtime's own kernels."""

from collections.abc import Sequence

from opstep.runtime.backends.base import Backend, WholeRun
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.backends.ort_device import ort_device
from opstep.runtime.backends.ort_whole import whole_run
from opstep.runtime.backends.shapes import measure
from opstep.runtime.dialects.onnx.ort_providers import CPU, available_providers, new_session, plug_ins
from opstep.runtime.dialects.onnx.ort_session import Unsupported, identity_model, run_op, session_for
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.calling import Occurrence, Result
from opstep.runtime.ops.dialect import dialect_of
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.tensor import Tensor, Value, is_about_shapes

_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
}


class OrtBackend(Backend):
    """Tensors stay on the device of CUDA's and WebGPU's providers. With any other they are on the host."""

    def __init__(self, provider: str = CPU) -> None:
        self.name, self.provider = _backend_name(provider), provider
        self.repeatable = self.has_whole_runs = provider == CPU
        self._providers = tuple(dict.fromkeys([provider, CPU]))
        self.shape_results = {}
        self._host = NumpyBackend()
        self._device = ort_device(provider)

    def place(self, value: Value) -> Value:
        if self._device is None or not isinstance(value, Tensor) or is_about_shapes(value):
            return value
        return self._device.place(value)

    def runs_whole(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value]) -> bool:
        """In a whole model too, the CPU's kernel takes an op that the provider lacks before its definition does."""
        return kernel is not None or any(_has_kernel(op, inputs, provider) for provider in self._providers)

    def whole_run(self, program: Program) -> WholeRun | None:
        return whole_run(program)

    def run(self, op: Op, kernel: Kernel | None, inputs: Sequence[Value], occurrence: Occurrence) -> Result:
        reason = "" if kernel is None else _needs_own_kernel(op, kernel, inputs)
        providers = () if reason else self._providers
        if len(providers) > 1 and kernel is not None:
            if measured := measure(op, kernel, inputs, occurrence):
                return measured
            if all(value is None or is_about_shapes(value) for value in inputs):
                providers = (CPU,)
        for provider in providers:
            try:
                if provider != CPU and self._device is not None:
                    outputs, seconds = self._device.run_op(op, inputs)
                else:
                    outputs, seconds = run_op(op, inputs, provider)
            except Unsupported as error:
                reason = f"{_backend_name(provider)} cannot run it: {error}"
            except ValueError as error:
                # Our kernel's message speaks of axes and indices, where ONNX Runtime's quotes its C++.
                if kernel is not None:
                    self._host.run(op, kernel, inputs, occurrence)
                raise ValueError(f"ONNX Runtime says: {error}") from error
            else:
                return outputs, reason and f"ran on ONNX Runtime's CPU provider: {reason}", seconds
        if kernel is None:
            return dialect_of(op).run_without_kernel(op, inputs)
        values, _, time = self._host.run(op, kernel, inputs, occurrence)
        return values, f"ran on NumPy: {reason}", time


def _has_kernel(op: Op, inputs: Sequence[Value], provider: str) -> bool:
    try:
        session_for(op, inputs, provider)
    except Unsupported:
        return False
    return True


def _needs_own_kernel(op: Op, kernel: Kernel, inputs: Sequence[Value]) -> str:
    if kernel.user:
        return "a user's kernel replaces ONNX Runtime's"
    if op.domain and not dialect_of(op).is_onnx:
        return "ONNX Runtime runs only ONNX ops"
    if kernel.is_random:
        return "a random op draws the same numbers on every backend"
    if not all(inputs) and any(name and not value for name, value in zip(op.inputs, inputs, strict=False)):
        return "ONNX Runtime needs the element type of an empty sequence or optional"
    if kernel.semantics.divides and len(inputs) == 2 and _may_trap(*inputs):
        return "this integer division could crash ONNX Runtime"
    return ""


def _may_trap(dividend: Value, divisor: Value) -> bool:
    """The processor ends the process on x / 0, and on the least integer / -1."""
    if not (isinstance(dividend, Tensor) and isinstance(divisor, Tensor) and divisor.dtype.kind in "iu"):
        return False
    if (divisor.numpy() > 0).all():
        return False
    least = -(1 << 8 * dividend.dtype.itemsize - 1)
    return not divisor.numpy().all() or bool((divisor.numpy() == -1).any() and (dividend.numpy() == least).any())


def ort_backend(name: str) -> OrtBackend:
    """The backend for "onnxruntime" or "onnxruntime:PROVIDER"."""
    wanted = _short(name.partition(":")[2] or CPU)
    if wanted == _short(CPU):
        return OrtBackend()
    provider = {_short(provider): provider for provider in available_providers()}.get(wanted)
    if provider is None:
        only = listed(ort_backend_names())
        raise UsageError(f'This onnxruntime has no backend "{name}", only {only}.{_advice(wanted)}')
    try:
        started = provider in new_session(identity_model(13), provider).get_providers()
    except Exception as error:
        raise UsageError(f"ONNX Runtime could not start {provider}: {error}") from error
    if not started:
        raise UsageError(f"ONNX Runtime could not start {provider}. Check its driver and libraries.")
    return OrtBackend(provider)


def _advice(wanted: str) -> str:
    """How to get a provider that is missing."""
    if problem := plug_ins().get(wanted):
        return f" Its plug-in cannot be loaded: {problem}"
    if wanted in plug_ins():
        return " Its plug-in is installed, but finds no device. Check the GPU's driver, and on Linux libvulkan."
    if wanted == "webgpu":
        return ' Install its plug-in with: pip install "opstep[webgpu]"'
    return f" Install {_PACKAGES[wanted]} in place of onnxruntime." if wanted in _PACKAGES else ""


def ort_backend_names() -> list[str]:
    # Azure's provider is in every build, and has no kernel for a standard op.
    return sorted(_backend_name(p) for p in available_providers() if _short(p) != "azure")


def _backend_name(provider: str) -> str:
    return "onnxruntime" if provider == CPU else f"onnxruntime:{_short(provider)}"


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
