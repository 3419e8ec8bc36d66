"""From whatever people pass as a feed to a plain mapping of names to data."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.tensors import TensorReader
from opstep.runtime.errors import FeedError, ModelError, listed
from opstep.runtime.ir.program import Variable

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def named_feed(feed: Any, variables: Sequence[Variable]) -> tuple[dict[str, Any], list[str]]:
    """The feed by name, and notes on what was assumed. Data without names goes to `variables` in order."""
    if isinstance(feed, str | os.PathLike) and is_file_name(feed, variables[0] if len(variables) == 1 else None):
        feed = _read(Path(feed), [variable.name for variable in variables])
    batch = feed if isinstance(feed, list) and feed else [feed]
    if all(hasattr(item, "ids") and hasattr(item, "type_ids") for item in batch):  # The tokenizers package.
        return {name: [getattr(item, field) for item in batch] for name, field in _ENCODING_FIELDS.items()}, []
    if isinstance(feed, Mapping):
        try:
            named = {str(name): data for name, data in feed.items()}
        except ValueError as error:
            raise FeedError(f"The feed cannot be read: {error}.") from error
        return _batched(named, variables) if hasattr(feed, "encodings") else (named, [])
    items = list(feed) if isinstance(feed, list | tuple) else [feed]
    if len(variables) == 1 and not _is_one_whole(items, variables[0]):
        items = [feed]
    names = [variable.name for variable in variables]
    if len(items) > len(names):
        names += [f"#{index}" for index in range(len(names), len(items))]
    return dict(zip(names, items, strict=False)), []


def is_file_name(data: object, variable: Variable | None) -> bool:
    """Text names a file, unless it is meant for an input of strings."""
    if isinstance(data, str):
        takes_text = variable is not None and variable.dtype is not None and variable.dtype.kind == "O"
        return not takes_text or (data.endswith((".npz", ".npy", ".pb")) and os.path.isfile(data))
    return isinstance(data, os.PathLike)


def read_array(path: Path, name: str) -> Any:
    """The one array in a file, or that of this name among several."""
    data = _read(path, [name])
    if not isinstance(data, dict):
        return data
    if name not in data:
        raise FeedError(f'"{path}" holds no "{name}", only {listed(data)}.')
    return data[name]


def _is_one_whole(items: list[Any], variable: Variable) -> bool:
    """Whether a list for a one-input model holds whole inputs, rather than being the input."""
    if variable.kind != "tensor" or not items:
        return False
    rank = None if variable.shape is None else len(variable.shape)
    return all(isinstance(item, os.PathLike) or getattr(item, "ndim", -1) == rank for item in items)


def _batched(named: dict[str, Any], variables: Sequence[Variable]) -> tuple[dict[str, Any], list[str]]:
    """A Hugging Face tokenizer gives flat lists for a single text."""
    flat = [
        variable.name
        for variable in variables
        if len(variable.shape or ()) == 2
        and isinstance(data := named.get(variable.name), list)
        and all(isinstance(item, int) for item in data)
    ]
    notes = [f"The tokenizer's {listed(flat)} had no batch axis, so one was added."] if flat else []
    return {name: [data] if name in flat else data for name, data in named.items()}, notes


def _read(path: Path, names: Sequence[str]) -> Any:
    """A dict where the file has names, else an array or a list of them."""
    path = path.expanduser()
    try:
        if path.is_dir():
            files = sorted(path.glob("input_*.pb"), key=lambda file: int(re.sub(r"\D", "", file.stem) or 0))
            if not files:
                raise FeedError(f'The folder "{path}" holds no input_N.pb files.')
            tensors = [_read_proto(file) for file in files]
            return dict(tensors) if all(name in names for name, _ in tensors) else [array for _, array in tensors]
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                name, array = _read_proto(path)
                return {name: array} if name in names else array
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if loaded.files and loaded.files == [f"arr_{i}" for i in range(len(loaded.files))]:
                return loaded["arr_0"] if len(loaded.files) == 1 else list(loaded.values())
            return dict(loaded)
    except FeedError:
        raise
    except OSError as error:
        raise FeedError(f'The feed file "{path}" cannot be read: {error.strerror or error}.') from error
    except (DecodeError, ModelError) as error:
        raise FeedError(f'The feed file "{path}" is not an .npz, .npy or ONNX .pb file.') from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = "holds pickled objects, which are never loaded" if "pickle" in str(error) else "is damaged"
        raise FeedError(f'The feed file "{path}" {reason}.') from error


def _read_proto(path: Path) -> tuple[str, Any]:
    proto = onnx.TensorProto.FromString(path.read_bytes())
    return proto.name, TensorReader(path).read(proto, proto.name).numpy()
