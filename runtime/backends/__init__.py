"""Backends, by name. torch and onnxruntime are imported only when a backend needs them."""

import importlib
import re

from opstep.runtime.backends.base import Backend
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import UsageError, did_you_mean

_NAMES = ("numpy", "cpu", "cuda", "mps", "torch:cpu", "onnxruntime")
_EXTRAS = {"torch": "gpu", "onnxruntime": "ort"}


def get_backend(name: str | Backend) -> Backend:
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str):
        raise UsageError(f'Name the backend with a string such as "numpy" or "cuda", not a {type(name).__name__}.')
    if name in ("numpy", "cpu"):
        return NumpyBackend()
    if re.fullmatch(r"torch:cpu|mps|cuda(:[0-9]+)?(\+tf32)?", name):
        _require("torch", name)
        from opstep.runtime.backends.torch_backend import torch_backend

        return torch_backend(name)
    hint = ' Did you mean "cuda"?' if name.lower() == "gpu" else did_you_mean(name, _NAMES)
    raise UsageError(
        f'There is no backend "{name}".{hint} '
        'The names are "numpy", "cuda", "cuda:N", "mps", "torch:cpu", "onnxruntime" and "onnxruntime:PROVIDER".'
    )


def available_backends() -> list[str]:
    """The names of the backends that this machine has. The first call imports torch, which takes a second or two."""
    names = ["numpy"]
    if not _import_problem("torch"):
        from opstep.runtime.backends.torch_backend import torch_backend_names

        names += torch_backend_names()
    return names


def _require(package: str, backend: str) -> None:
    if problem := _import_problem(package):
        raise UsageError(
            f'The backend "{backend}" needs {package}, which {problem}. '
            f'Install it with: pip install "opstep[{_EXTRAS[package]}]"'
        )


def _import_problem(package: str) -> str:
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == package
        return "is not installed" if missing else f"cannot be imported ({error})"
    return ""
