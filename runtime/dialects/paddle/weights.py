"""Paddle's weights: records without names, one to a file or all in one file in the order of their names."""

import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.file import LARGE_FILE
from opstep.runtime.dialects.paddle.element_types import ELEMENT_TYPES
from opstep.runtime.dialects.paddle.messages import message_class
from opstep.runtime.errors import ModelError, UsageError, listed
from opstep.runtime.files.weight_file import WeightFile
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.lod import checked_lod
from opstep.runtime.values.tensor import Tensor, deferred, with_lod, wrap


def read_weights(
    variables: Mapping[str, Variable], program: Path, combined: Path | None
) -> tuple[dict[str, Tensor], list[str]]:
    """The weights and the notes. One that is missing fails the first op that reads it, so the program still draws."""
    if combined is not None:
        return _read_file(combined, [variables[name] for name in sorted(variables, key=_as_bytes)]), []
    weights: dict[str, Tensor] = {}
    # Only what the folder lists is opened, so a variable's name cannot lead out of it.
    files = {path.name: path for path in program.parent.iterdir() if path != program}
    for name, variable in variables.items():
        if name in files and files[name].is_file():
            weights |= _read_file(files[name], [variable])
    if not (missing := [name for name in variables if name not in weights]):
        return weights, []
    alone = bool(weights) or not program.suffix
    reason = "no file of that name" if alone else f'no "{program.stem}.pdiparams"'
    reason = f'there is {reason} beside "{program.name}"'
    note = f"{len(missing):,} of {len(variables):,} weights are missing, since {reason}: {listed(missing, 3)}."
    return weights | {name: _missing(variables[name], reason) for name in missing}, [note]


def _as_bytes(name: str) -> bytes:
    return name.encode(errors="replace")


def _missing(variable: Variable, reason: str) -> Tensor:
    def refuse() -> HostArray:
        raise ModelError(f'the weight "{variable.name}" is missing: {reason}.')

    return deferred(variable.dtype or np.dtype(np.float32), tuple(_known(variable.shape or ())), refuse)


def _known(shape: Iterable[int | str | None]) -> Iterable[int]:
    return (size if isinstance(size, int) else 0 for size in shape)


def _read_file(path: Path, variables: list[Variable]) -> dict[str, Tensor]:
    weights = {}
    size = path.stat().st_size
    large = WeightFile(path) if size >= LARGE_FILE else None
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ModelError(f'"{path}" is a Git LFS pointer, not the weights: run `git lfs pull` to fetch them.')
        file.seek(0)
        for variable in variables:
            try:
                weights[variable.name] = _read_record(file, size, variable, large)
            except EOFError:
                raise ModelError(
                    f'"{path}" is cut short: it ends at the weight "{variable.name}", {variable}, '
                    f"which is number {len(weights) + 1:,} of {len(variables):,}. Copy or download it again."
                ) from None
            except (DecodeError, UsageError) as error:
                raise ModelError(f'"{path}" is damaged at the weight "{variable.name}". {error}') from error
        if extra := size - file.tell():
            raise ModelError(
                f'"{path}" has {extra:,} bytes left over after {listed(list(weights)[-1:]) or "nothing"}, the last '
                "weight that the program has in it. The two may come from different exports."
            )
    return weights


def _read_record(file: BinaryIO, size: int, variable: Variable, large: WeightFile | None) -> Tensor:
    def read(count: int) -> bytes:
        if count > size - file.tell():
            raise EOFError
        return file.read(count)

    version, levels = struct.unpack("<IQ", read(12))
    if version or levels > 64:
        raise DecodeError("It does not start as a tensor does.")
    lod = []
    for _ in range(levels):
        offsets = read(int.from_bytes(read(8), "little"))
        lod.append(np.frombuffer(offsets, "<u8", len(offsets) // 8).tolist())
    version, length = struct.unpack("<II", read(8))
    header = message_class("Tensor").FromString(read(length))
    if version or header.element_type not in ELEMENT_TYPES or len(header.sizes) > 32 or min([0, *header.sizes]) < 0:
        raise DecodeError("Its type cannot be read.")
    dtype, shape = ELEMENT_TYPES[header.element_type], tuple(header.sizes)
    declared = shape if variable.shape is None else variable.shape
    # Paddle stores a scalar as [] or [1], depending on its age. A size of 0 may hide others that no array can have.
    same = len(shape) == len(declared) and all(n in (None, m) for n, m in zip(declared, shape, strict=True))
    fits = (same or {shape, declared} == {(), (1,)}) and math.prod(filter(None, shape)) < 1 << 48
    if not fits or dtype != (variable.dtype or dtype):
        raise ModelError(
            f'The weight "{variable.name}" is {variable} in the program, but {Variable("", dtype, shape)} in '
            f'"{file.name}". The two may come from different exports.'
        )
    count = math.prod(shape) * dtype.itemsize
    if large is None or not 0 < count <= size - file.tell():
        tensor = wrap(np.frombuffer(bytearray(read(count)), dtype).reshape(shape))
    else:
        tensor = deferred(dtype, shape, large.loader(file.tell(), count, lambda raw: raw.view(dtype).reshape(shape)))
        file.seek(count, 1)
    return with_lod(tensor, checked_lod(lod, shape))
