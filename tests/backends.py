"""The backends that kernel tests run on.

    @pytest.mark.parametrize("backend", BACKENDS, ids=str)

`OPSTEP_TEST_BACKEND=cuda` puts that one backend in place of them all, as `make gpu-check` does.
"""

import os

import onnxruntime
import pytest

import opstep
from opstep.runtime.backends import get_backend
from opstep.runtime.backends.base import Backend
from tests.stand_in import StandInBackend

STAND_IN = StandInBackend()
STAND_IN_MPS = StandInBackend(float64=False)
_CHOSEN = os.environ.get("OPSTEP_TEST_BACKEND")

DEVICE_BACKENDS = [_CHOSEN] if _CHOSEN else ["torch:cpu", STAND_IN]
BACKENDS = DEVICE_BACKENDS if _CHOSEN else ["numpy", *DEVICE_BACKENDS]

_HAS_CUDA_PROVIDER = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
ORT_DEVICE_BACKENDS = ["onnxruntime:webgpu", *(["onnxruntime:cuda"] if _HAS_CUDA_PROVIDER else [])]
"""The providers whose tensors stay on a device."""


class Recording(Backend):
    """Wraps a backend, and keeps `(op, note)` in `fallbacks` for each op that ran somewhere else."""

    def __init__(self, backend):
        self.inner = get_backend(backend)
        self.name, self.device, self.repeatable = self.inner.name, self.inner.device, self.inner.repeatable
        self.fallbacks = []

    def place(self, value):
        return self.inner.place(value)

    def runs_whole(self, op, kernel, inputs):
        return self.inner.runs_whole(op, kernel, inputs)

    def run(self, op, kernel, inputs, occurrence):
        outputs, note, seconds = self.inner.run(op, kernel, inputs, occurrence)
        if note:
            self.fallbacks.append((op, note))
        return outputs, note, seconds


def webgpu_or_skip():
    """The name of the WebGPU backend. Without a device, the test is skipped and the summary says why."""
    try:
        return get_backend("onnxruntime:webgpu").name
    except opstep.Error as error:
        pytest.skip(f"No WebGPU device; `make software-gpu` installs one. {error}")
