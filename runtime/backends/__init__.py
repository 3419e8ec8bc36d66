"""Backends, by name."""

from opstep.runtime.backends.base import Backend
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.errors import UsageError


def get_backend(name: str | Backend) -> Backend:
    if isinstance(name, Backend):
        return name
    if name in ("numpy", "cpu"):
        return NumpyBackend()
    raise UsageError(f'There is no backend "{name}".')


def available_backends() -> list[str]:
    """The names of the backends that this machine has."""
    return ["numpy"]
