"""Telling Paddle's files by their content, and finding the program and the weights that belong together."""

import codecs
import json
import re
from pathlib import Path
from typing import Literal, TypeAlias

from opstep.runtime.errors import ModelError, listed

Content: TypeAlias = Literal["desc", "json", "weights", "pickle"]

_MAGIC: list[tuple[bytes, Content]] = [
    (rb'\s*\{\s*"(?!ir_?[vV]ersion"|graph")', "json"),  # Not the keys that ONNX's JSON starts with.
    (rb"\n[\x80-\xff]{0,4}[\x01-\x7f]\x08\x00", "desc"),  # The first block, which starts with its index.
    (rb"\0\0\0\0.\0{7}", "weights"),
    (rb"\x80[\x02-\x05]", "pickle"),
]
_CHECKPOINTS = (".pdparams", ".pdopt", ".pdema", ".pdstates")

EXPORT = (
    "Export an inference model with Paddle: build the network, call set_state_dict and eval, and then "
    'paddle.jit.save(net, "inference/model", input_spec=[paddle.static.InputSpec(shape, dtype)]).'
)


def _head(path: Path, count: int) -> bytes:
    """The first bytes of a file. Text that starts with a byte-order mark is given as plain UTF-8."""
    with path.open("rb") as file:
        head = file.read(count)
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return head.decode(json.detect_encoding(head), "ignore").encode()
    return head


def content_of(path: Path) -> Content | None:
    head = _head(path, 64)
    return next((content for magic, content in _MAGIC if re.match(magic, head, re.DOTALL)), None)


def programs_in(folder: Path) -> list[Path]:
    """Of two programs that share their weights, only the JSON one is listed, which is the one that Paddle 3 takes."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    found = {path.stem: path for path in files if path.suffix == ".pdmodel" or path.name in ("__model__", "model")}
    return list((found | {path.stem: path for path in files if path.suffix == ".json" and _is_pir(path)}).values())


def _is_pir(path: Path) -> bool:
    marked = re.search(rb'"magic"\s*:\s*"pir"', _head(path, 4096))
    return marked is not None or path.with_suffix(".pdiparams").is_file()


def with_prefix(prefix: Path) -> Path | None:
    """The file that a prefix such as "inference/model" stands for."""
    paths = (Path(f"{prefix}{suffix}") for suffix in (".json", ".pdmodel", ".pdiparams", *_CHECKPOINTS))
    return next((path for path in paths if path.is_file() and (path.suffix != ".json" or _is_pir(path))), None)


def checkpoint_in(folder: Path) -> Path | None:
    return next((path for path in sorted(folder.iterdir()) if path.suffix in _CHECKPOINTS), None)


def paddle_files(path: Path) -> tuple[Path, Path | None] | None:
    """For any file of a Paddle model, its program and its file of combined weights, if it has one."""
    content = content_of(path)
    if path.name.endswith(".pdiparams.info"):
        content, path = "weights", path.with_suffix("")
    elif path.suffix in _CHECKPOINTS and content in ("pickle", None):
        raise ModelError(f'"{path}" is a training checkpoint: a pickle of weights, with no program in it. {EXPORT}')
    if (content == "weights" and path.suffix != ".onnx") or (content is None and path.suffix == ".pdiparams"):
        programs = programs_in(path.parent)
        programs = [program for program in programs if program.stem == path.stem] or programs
        if len(programs) != 1:
            others = f"Name one of {listed(p.name for p in programs)}." if programs else "None lies beside it."
            raise ModelError(f'"{path}" holds only weights, and needs its .json or .pdmodel program. {others}')
        return programs[0], path if path.suffix == ".pdiparams" else _weights_of(programs[0])
    named_so = path.suffix == ".pdmodel" or path.name == "__model__" or (path.suffix == ".json" and _is_pir(path))
    if content in ("desc", "json") or named_so:
        return path, _weights_of(path)
    return None


def _weights_of(program: Path) -> Path | None:
    paths = (program.with_name(name) for name in (program.stem + ".pdiparams", "__params__", "params"))
    return next((path for path in paths if path.is_file()), None)
