"""Reading tensors that were recorded elsewhere. Nothing is unpickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opstep.runtime.errors import UsageError
from opstep.runtime.files.tensor_files import is_tensor_file, read_tensor_file
from opstep.runtime.values.tensor import Tensor, Value, host_copy, wrap


def as_values(recorded: Mapping[Any, Any]) -> dict[str, Value]:
    values = {}
    for name, data in recorded.items():
        try:
            values[str(name)] = _value(data)
        except UsageError as error:
            raise UsageError(f'The reference\'s "{name}" cannot be compared: {error}') from error
    return values


def is_recording(path: Path) -> bool:
    """Whether a path holds tensors rather than a model."""
    return is_tensor_file(path)


def read_recording(path: Path) -> tuple[dict[str, Value], list[str]]:
    """The tensors by name, and notes on what was left out. The format is told from the content."""
    if path.is_file() and not is_tensor_file(path):
        raise UsageError(
            f'"{path}" is not an .npz file, a safetensors file or Polygraphy\'s saved outputs. '
            "To compare with another model, open it with opstep.debug and pass the session."
        )
    arrays, notes = read_tensor_file(path)
    return as_values(arrays), notes


def _value(data: Any) -> Value:
    if data is None or isinstance(data, Tensor | Mapping):
        return data
    if isinstance(data, list | tuple) and all(getattr(item, "ndim", 0) or isinstance(item, Mapping) for item in data):
        return tuple(map(_value, data))
    return wrap(host_copy(data))
