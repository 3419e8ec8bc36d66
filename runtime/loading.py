"""From whatever names a model to a Program."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from opstep.runtime.archive.container import Archive, is_archive
from opstep.runtime.archive.programs import read_program
from opstep.runtime.collector import collector_paused
from opstep.runtime.dialects.onnx.reader import read_onnx
from opstep.runtime.dialects.onnx.torch_export import export, is_module
from opstep.runtime.dialects.paddle.files import checkpoint_in, content_of, paddle_files, programs_in, with_prefix
from opstep.runtime.errors import ModelError, UsageError, did_you_mean, listed
from opstep.runtime.ir.program import Program

Model: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Program"


@collector_paused()
def load(source: Model) -> Program:
    """Read a model: an ONNX file, an `onnx.ModelProto`, a Paddle inference model, a folder that holds one, or a file
    that opstep saved.

    A Paddle model is named by its program, by its weights or by the prefix that they share.
    """
    if isinstance(source, Program):
        return source
    if isinstance(source, onnx.ModelProto):
        return read_onnx(source)
    if is_module(source):
        raise UsageError("A torch module needs example inputs, so open it with opstep.debug(module, inputs).")
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A model is a path, an onnx.ModelProto or a Program, not a {type(source).__name__}.")
    try:
        path = model_file(Path(source).expanduser())
        if is_archive(path):
            return read_program(Archive(path))
        files = paddle_files(path)
        return read_onnx(path) if files is None else _read_paddle(*files)
    except OSError as error:
        raise ModelError(f'"{error.filename or source}" cannot be read: {error.strerror}.') from error


def load_with_feed(source: Any, feed: Any) -> tuple[Program, Any]:
    """As `load`, but a torch module will do too, with its example inputs as the feed."""
    return export(source, feed) if is_module(source) else (load(source), feed)


def _read_paddle(program: Path, weights: Path | None) -> Program:
    from opstep.runtime.dialects.paddle.legacy_reader import read_legacy
    from opstep.runtime.dialects.paddle.pir_reader import read_pir

    content = content_of(program) or ("json" if program.suffix == ".json" else "desc")
    return (read_pir if content == "json" else read_legacy)(program, weights)


def model_file(path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_dir():
        models = [*(sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))), *programs_in(path)]
        if len(models) > 1:
            names = listed(str(model.relative_to(path)) for model in models)
            raise ModelError(f'The folder "{path}" holds several models, so name one: {names}.')
        if found := models[0] if models else with_prefix(path.absolute()) or checkpoint_in(path):
            return found
        raise ModelError(f'The folder "{path}" holds no .onnx file, and no Paddle __model__, .pdmodel or .json file.')
    if found := with_prefix(path):
        return found
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    raise ModelError(f'There is no file "{path}".{did_you_mean(path.name, siblings)}')
