"""Feeds that are given as files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.value_files import read_value
from opstep.runtime.errors import FeedError, ModelError, UsageError, listed
from opstep.runtime.files.tensor_files import is_tensor_file, naming_damage, read_tensor_file
from opstep.runtime.ir.program import Variable

_SUFFIXES = (".npz", ".npy", ".pb", ".safetensors", ".json", ".pt")


def is_file_name(data: object, variable: Variable | None) -> bool:
    """Text names a file, unless it is meant for an input of strings."""
    if isinstance(data, str):
        takes_text = variable is not None and variable.dtype is not None and variable.dtype.kind == "O"
        return not takes_text or (data.endswith(_SUFFIXES) and os.path.isfile(data))
    return isinstance(data, os.PathLike)


def read_feed(path: Path, variables: Sequence[Variable]) -> tuple[dict[str, Any] | list[Any], list[str]]:
    """The values by name, or in a list if they have none, and notes on what was left out."""
    path = path.expanduser()
    try:
        if not is_tensor_file(path) or (path.is_dir() and _numbered_inputs(path)):
            return _read_values(path, variables), []
        arrays, notes = read_tensor_file(path)
    except UsageError as error:
        raise FeedError(f"The feed file {error}") from error
    if arrays and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]:  # NumPy made these names up.
        return _unnamed(list(arrays.values()), variables), notes
    return arrays, notes


def read_input(path: Path, variable: Variable) -> Any:
    """The one value in a file, or that of the variable's name among several."""
    named, _ = read_feed(path, [variable])
    if isinstance(named, list):
        return named
    if variable.name not in named:
        raise FeedError(f'"{path}" holds no "{variable.name}", only {listed(named)}.')
    return named[variable.name]


def _unnamed(values: list[Any], variables: Sequence[Variable]) -> dict[str, Any] | list[Any]:
    """A lone value is for the first input."""
    return {variables[0].name: values[0]} if variables and len(values) == 1 else values


def _read_values(path: Path, variables: Sequence[Variable]) -> dict[str, Any] | list[Any]:
    """Read a file that holds one value, or a folder of them. Their names count only if the model has them all."""
    files = _numbered_inputs(path) if path.is_dir() else [path]
    if not files:
        raise FeedError(f'The folder "{path}" holds no input_N.pb files, and no inputs that Polygraphy saved.')
    by_name, remaining = {variable.name: variable for variable in variables}, iter(variables)
    values = [_read_value(file, by_name, next(remaining, None)) for file in files]
    if all(name in by_name for name, _ in values):
        return dict(values)
    return _unnamed([value for _, value in values], variables)


def _numbered_inputs(folder: Path) -> list[Path]:
    return sorted(folder.glob("input_*.pb"), key=lambda file: int(re.sub(r"\D", "", file.stem) or 0))


def _read_value(path: Path, variables: dict[str, Variable], default: Variable | None) -> tuple[str, Any]:
    with naming_damage(path), path.open("rb") as file:
        if file.peek(6).startswith(b"\x93NUMPY"):
            return "", np.load(file, allow_pickle=False)
        try:
            return read_value(path, variables, default)
        except (DecodeError, ModelError) as error:
            raise UsageError(
                f'"{path}" is not an .npz, .npy, safetensors or ONNX .pb file, nor inputs that Polygraphy saved.'
            ) from error
