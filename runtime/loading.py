"""From whatever names a model to a Program."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from opstep.runtime.archive.container import Archive, is_archive
from opstep.runtime.archive.programs import read_program
from opstep.runtime.collector import collector_paused
from opstep.runtime.errors import ModelError, UsageError, did_you_mean, listed
from opstep.runtime.ir.program import Program
from opstep.runtime.ops.dialect import dialects

Model: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Program"


@collector_paused()
def load(source: Model) -> Program:
    """Read a model: an ONNX file, an `onnx.ModelProto`, a Paddle inference model, a folder that holds one, or a file
    that opstep saved.

    A Paddle model is named by its program, by its weights or by the prefix that they share.
    """
    if isinstance(source, Program):
        return source
    if not isinstance(source, str | os.PathLike):
        return _read(source)
    try:
        path = model_file(Path(source).expanduser())
        return read_program(Archive(path)) if is_archive(path) else _read(path)
    except OSError as error:
        raise ModelError(f'"{error.filename or source}" cannot be read: {error.strerror}.') from error


def load_with_feed(source: Any, feed: Any) -> tuple[Program, Any]:
    """As `load`, but a torch module will do too, with its example inputs as the feed."""
    for dialect in dialects():
        if found := dialect.read_with_feed(source, feed):
            return found
    program = load(source)
    if isinstance(source, str | os.PathLike) and _holds_session(path := model_file(Path(source).expanduser())):
        advice = (
            f'"{path.name}" is a saved session, and only its program was opened. '
            f"To get its feed, edits, breakpoints and position too, call opstep.restore({os.fspath(source)!r})."
        )
        warnings.warn(advice, stacklevel=3)
        program = replace(program, notes=(advice, *program.notes))
    return program, feed


def _holds_session(path: Path) -> bool:
    return is_archive(path) and bool(Archive(path).manifest.HasField("session"))


def _read(source: object) -> Program:
    for dialect in dialects():
        if program := dialect.read(source):
            return program
    raise UsageError(f"A model is a path, an onnx.ModelProto or a Program, not a {type(source).__name__}.")


def model_file(path: Path) -> Path:
    """The file that a user means by a file, a folder or a prefix."""
    if path.is_file():
        return path
    formats = dialects()[::-1]  # Messages name the default format first.
    models = [model for dialect in formats for model in dialect.models_in(path)] if path.is_dir() else []
    if len(models) > 1:
        names = listed(str(model.relative_to(path)) for model in models)
        raise ModelError(f'The folder "{path}" holds several models, so name one: {names}.')
    if models:
        return models[0]
    for dialect in formats:
        if found := dialect.file_for(path):
            return found
    if path.is_dir():
        kinds = ", and no ".join(dialect.model_files for dialect in formats if dialect.model_files)
        raise ModelError(f'The folder "{path}" holds no {kinds}.')
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    raise ModelError(f'There is no file "{path}".{did_you_mean(path.name, siblings)}')
