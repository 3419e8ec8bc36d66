"""From whatever names a model to a Program."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx

from opstep.runtime.errors import ModelError, UsageError, did_you_mean, listed
from opstep.runtime.formats.onnx_reader import read_onnx
from opstep.runtime.program import Program

Model: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Program"


def load(source: Model) -> Program:
    """Read a model: an ONNX file, a folder that holds one, or an `onnx.ModelProto`."""
    if isinstance(source, Program):
        return source
    if isinstance(source, onnx.ModelProto):
        return read_onnx(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A model is a path, an onnx.ModelProto or a Program, not a {type(source).__name__}.")
    try:
        return read_onnx(_model_file(Path(source).expanduser()))
    except OSError as error:
        raise ModelError(f'"{error.filename or source}" cannot be read: {error.strerror}.') from error


def _model_file(path: Path) -> Path:
    if path.is_dir():
        models = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        if len(models) == 1:
            return models[0]
        names = listed(str(model.relative_to(path)) for model in models)
        raise ModelError(
            f'The folder "{path}" holds ' + (f"several models, so name one: {names}." if models else "no .onnx file.")
        )
    if not path.is_file():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise ModelError(f'There is no file "{path}".{did_you_mean(path.name, siblings)}')
    return path
