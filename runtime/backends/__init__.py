"""Backends, by name. torch and onnxruntime are imported only when a backend needs them."""

import re

from opstep.runtime.backends.base import Backend
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import UsageError, did_you_mean
from opstep.runtime.extras import import_problem, require

_NAMES = ("numpy", "cpu", "cuda", "mps", "torch:cpu", "onnxruntime")


def get_backend(name: str | Backend) -> Backend:
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str):
        raise UsageError(f'Name the backend with a string such as "numpy" or "cuda", not a {type(name).__name__}.')
    if name in ("numpy", "cpu"):
        return NumpyBackend()
    if re.fullmatch(r"torch:cpu|mps|cuda(:[0-9]+)?(\+tf32)?", name):
        require("torch", f'The backend "{name}"')
        from opstep.runtime.backends.torch_backend import torch_backend

        return torch_backend(name)
    if re.fullmatch(r"onnxruntime(:\w+)?", name):
        require("onnxruntime", f'The backend "{name}"')
        from opstep.runtime.backends.ort_backend import ort_backend

        return ort_backend(name)
    meant = {"gpu": "cuda", "webgpu": "onnxruntime:webgpu"}.get(name.lower())
    hint = f' Did you mean "{meant}"?' if meant else did_you_mean(name, _NAMES)
    raise UsageError(
        f'There is no backend "{name}".{hint} '
        'The names are "numpy", "cuda", "cuda:N", "mps", "torch:cpu", "onnxruntime" and "onnxruntime:PROVIDER".'
    )


def available_backends() -> list[str]:
    """The names of the backends that this machine has. The first call imports torch, which takes a second or two."""
    names = ["numpy"]
    if not import_problem("torch"):
        from opstep.runtime.backends.torch_backend import torch_backend_names

        names += torch_backend_names()
    if not import_problem("onnxruntime"):
        from opstep.runtime.backends.ort_backend import ort_backend_names

        names += ort_backend_names()
    return names
