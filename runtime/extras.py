"""The packages that some backends need, and that a user may not have."""

import importlib

from opstep.runtime.errors import UsageError

_EXTRAS = {"torch": "gpu", "onnxruntime": "ort"}


def import_problem(package: str) -> str:
    """Why the package cannot be used, in words that follow its name, or "" when it can."""
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == package
        return "is not installed" if missing else f"cannot be imported ({error})"
    return ""


def install_command(package: str) -> str:
    return f'pip install "opstep[{_EXTRAS[package]}]"'


def require(package: str, purpose: str) -> None:
    if problem := import_problem(package):
        raise UsageError(f"{purpose} needs {package}, which {problem}. Install it with: {install_command(package)}")
