"""Reading tensors that were recorded elsewhere. Nothing is unpickled."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value, host_copy, wrap

_SAFETENSORS_DTYPES = {
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "BOOL": "bool",
}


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
    try:
        return _reader(_first_iteration(path) if path.is_dir() else path) is not None
    except OSError:
        return False


def read_recording(path: Path) -> tuple[dict[str, Value], list[str]]:
    """The tensors by name, and notes on what was left out. The format is told from the content."""
    notes: list[str] = []
    try:
        if path.is_dir():
            path = _first_iteration(path)
            notes.append(f'Of the iterations in the folder, "{path.name}" was compared.')
        if (reader := _reader(path)) is None:
            raise UsageError(
                f'"{path}" is not an .npz file, a safetensors file or Polygraphy\'s saved outputs. '
                "To compare with another model, open it with opstep.debug and pass the session."
            )
        return as_values(reader(path, notes)), notes
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f'"{path}" cannot be read: {error.strerror or error}.') from error
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        reason = "holds pickled objects, which are never loaded" if "pickle" in str(error) else "is damaged"
        raise UsageError(f'"{path}" {reason}.') from error


def _value(data: Any) -> Value:
    if data is None or isinstance(data, Tensor | Mapping):
        return data
    if isinstance(data, list | tuple) and all(getattr(item, "ndim", 0) or isinstance(item, Mapping) for item in data):
        return tuple(map(_value, data))
    return wrap(host_copy(data))


def _first_iteration(folder: Path) -> Path:
    files = sorted(folder.glob("*.json"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise FileNotFoundError("the folder holds none of Polygraphy's .json files")
    return files[0]


def _reader(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(256)
    if head.startswith(b"PK"):
        return _read_npz
    if head[8:9] == b"{" and not any(head[5:8]):
        return _read_safetensors
    return _read_polygraphy if b"".join(head.split()).startswith((b'{"lst"', b'{"outputs"')) else None


def _read_npz(path: Path, notes: list[str]) -> dict[str, HostArray]:
    with np.load(path, allow_pickle=False) as archive:
        if not all(name.endswith(".npy") for name in archive.zip.namelist()):
            raise UsageError(f'"{path}" is a zip archive but no .npz file. A PyTorch pickle is never loaded.')
        return dict(archive)


def _read_safetensors(path: Path, notes: list[str]) -> dict[str, HostArray]:
    """The safetensors package reads bfloat16 only through torch."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                raise UsageError(f'"{name}" in "{path}" has the type {entry["dtype"]}, which opstep cannot read.')
            dtype, (begin, end) = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]]), entry["data_offsets"]
            if begin < 0 or end - begin != (count := math.prod(entry["shape"])) * dtype.itemsize:
                raise ValueError("the offsets do not fit the shape")
            arrays[name] = np.frombuffer(data, dtype, count, start + begin).reshape(entry["shape"])
    return arrays


def _read_polygraphy(path: Path, notes: list[str]) -> dict[str, HostArray]:
    saved = json.loads(path.read_bytes())
    if "lst" in saved:
        runner, iterations = saved["lst"][0]
        if len(saved["lst"]) > 1 or len(iterations) > 1:
            notes.append(f'The file holds several runs. The first iteration of "{runner}" was compared.')
        saved = iterations[0]
    arrays = {}
    for name, entry in saved["outputs"].items():
        entry = entry.get("values", entry)
        if "tensor" in entry:
            raise UsageError(
                f'"{name}" in "{path}" is a pickled torch tensor, which is never loaded. Save NumPy arrays.'
            )
        arrays[name] = np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
    return arrays
