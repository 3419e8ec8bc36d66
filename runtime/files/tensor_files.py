"""Reading named tensors that were saved elsewhere, as a feed or as a reference. Nothing is unpickled.

A file's format is told from its content: NumPy's .npz, safetensors, or the inputs or outputs that Polygraphy saves.
"""

import base64
import io
import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.errors import UsageError
from opstep.runtime.files.text import as_text
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DTYPES_BY_NAME

_Reader: TypeAlias = Callable[[Path, list[str]], dict[str, HostArray]]
"""Takes the file, and a list to which it adds its notes."""

_SAFETENSORS_DTYPES = {
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
}

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_POLYGRAPHY = re.compile(r'\[?\{(?:"lst":|"outputs":|"(?:[^"\\]|\\.)*":\{"(?:array|tensor|polygraphy_class)":)')
"""How Polygraphy's JSON starts, without its spaces: a run's results, one iteration's outputs, or a feed."""

DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, OverflowError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
"""What NumPy, zipfile and json raise for bytes that make no sense."""


def is_tensor_file(path: Path) -> bool:
    """Whether `read_tensor_file` knows the format of this file, or of this folder of iterations."""
    try:
        return _reader(_iterations(path)[0] if path.is_dir() else path) is not None
    except OSError:
        return False


def read_tensor_file(path: Path) -> tuple[dict[str, HostArray], list[str]]:
    """The arrays by name, and notes on what was left out. The message of an error starts with the path."""
    notes: list[str] = []
    with naming_damage(path):
        if path.is_dir():
            path = _iterations(path)[0]
            notes.append(f'Of the iterations in the folder, "{path.name}" was used.')
        if (reader := _reader(path)) is None:
            raise UsageError(f'"{path}" is not an .npz file, a safetensors file or a file that Polygraphy saved.')
        return reader(path, notes), notes


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while a file of arrays is read into a sentence that starts with its path."""
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f'"{path}" cannot be read: {error.strerror or error}.') from error
    except MemoryError as error:
        raise UsageError(f'"{path}" is damaged, or holds more than fits in free memory.') from error
    except DAMAGE as error:
        reason = "holds pickled objects, which are never loaded" if "pickle" in str(error) else "is damaged"
        raise UsageError(f'"{path}" {reason}.') from error


def _iterations(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.json"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise FileNotFoundError("the folder holds none of Polygraphy's .json files")
    return files


def _reader(path: Path) -> _Reader | None:
    with path.open("rb") as file:
        head = file.read(4096)
    if head[8:9] == b"{" and not any(head[4:8]):
        return _read_safetensors
    if head.startswith(b"PK"):
        return _read_npz
    if _PICKLE.match(head):
        return _refuse_pickle
    return _read_polygraphy if _POLYGRAPHY.match("".join(as_text(head).split())) else None


def _refuse_pickle(path: Path, notes: list[str]) -> dict[str, HostArray]:
    raise UsageError(
        f'"{path}" is a Python pickle, as torch.save writes, which is never loaded. '
        "Load it yourself and pass the tensors, or save them with safetensors or numpy.savez."
    )


def _read_npz(path: Path, notes: list[str]) -> dict[str, HostArray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        members = archive.zip.namelist()
        if any(name.endswith(".pkl") for name in members):
            return _refuse_pickle(path, notes)
        if not all(name.endswith(".npy") for name in members):
            raise UsageError(f'"{path}" is a zip archive, but not an .npz file.')
        arrays = dict(archive)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("a member lacks the header of an array")  # NumPy then gives its bytes.
    return arrays


def _read_safetensors(path: Path, notes: list[str]) -> dict[str, HostArray]:
    """The safetensors package reads bfloat16 and float8 only through torch."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    arrays = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise UsageError(f'"{path}" has "{name}" in the type {entry["dtype"]}, which opstep cannot read.')
        dtype, count = DTYPES_BY_NAME[_SAFETENSORS_DTYPES[entry["dtype"]]], math.prod(entry["shape"])
        begin, end = entry["data_offsets"]
        if not 0 <= begin <= end or end - begin != count * dtype.itemsize:
            raise ValueError("the offsets do not fit the shape")
        arrays[name] = np.frombuffer(data, dtype, count, start + begin).reshape(entry["shape"])
    return arrays


def _read_polygraphy(path: Path, notes: list[str]) -> dict[str, HostArray]:
    arrays = {}
    for name, entry in _first_iteration(json.loads(path.read_bytes()), notes).items():
        entry = entry.get("values", entry)
        if "tensor" in entry:
            raise UsageError(
                f'"{path}" has "{name}" as a pickled torch tensor, which is never loaded. Save NumPy arrays.'
            )
        arrays[name] = np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
    return arrays


def _first_iteration(saved: Any, notes: list[str]) -> dict[str, Any]:
    """Polygraphy saves a list of runners with their iterations, a list of iterations, or a single one."""
    if isinstance(saved, list):
        if len(saved) > 1:
            notes.append(f"The file holds {len(saved):,} iterations. The first was used.")
        saved = saved[0]
    elif isinstance(saved.get("lst"), list):
        runner, iterations = saved["lst"][0]
        if len(saved["lst"]) > 1 or len(iterations) > 1:
            notes.append(f'The file holds several runs. The first iteration of "{runner}" was used.')
        saved = iterations[0]
    # A result keeps its tensors under "outputs", beside its runner's name. A feed has them at the top.
    entries: dict[str, Any] = saved["outputs"] if "runner_name" in saved else saved
    return entries
