"""The container of a saved file: a header, the data of large tensors, and a protobuf manifest.

protobuf cannot hold 2 GB, and copies what it holds, so large tensors lie outside the manifest, to be mapped.
"""

import contextlib
import hashlib
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from opstep.runtime.archive.partial_files import partial_files
from opstep.runtime.errors import ModelError, UsageError
from opstep.runtime.files.schemas import message_classes
from opstep.runtime.files.weight_file import Extent, WeightFile, inside_folder
from opstep.runtime.values.device import HostArray, flat_pieces
from opstep.runtime.values.dtypes import DType
from opstep.runtime.values.tensor import Tensor, deferred, wrap

VERSION = 2
MAGIC = b"\x89opstep\n"
HEADER = struct.Struct("<8sQQQ32s")
"""The magic, the version, and the manifest's offset, length and SHA-256."""

LARGEST_READ_WHOLE = 1 << 30
"""A saved file up to this size is read and closed. A larger one is mapped, except on Windows, where a file that is
open cannot be saved again."""

_ALIGNMENT = 64


def _manifest_class() -> Any:
    return message_classes("opstep.runtime.archive", "saved")["Manifest"]


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class Archive:
    """A saved file, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = {"": WeightFile(path)}
        size = self._files[""].size
        with path.open("rb") as file:
            header = file.read(HEADER.size)
            if len(header) < HEADER.size:
                raise ModelError(f'"{path}" is truncated.')
            _, version, offset, length, digest = HEADER.unpack(header)
            if version > VERSION:
                raise ModelError(
                    f'"{path}" has format version {version}, and this opstep reads up to {VERSION}: upgrade it.'
                )
            if offset + length > size:
                raise ModelError(f'"{path}" is truncated: it has {size:,} of its {offset + length:,} bytes.')
            file.seek(offset)
            content = file.read(length)
        if version < 1 or hashlib.sha256(content).digest() != digest:
            raise ModelError(f'"{path}" is damaged: its manifest does not match its checksum.')
        with self.decoding():
            self.manifest = _manifest_class().FromString(content)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """A manifest may match its checksum and still make no sense."""
        try:
            yield
        except ModelError:
            raise
        except (DecodeError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ModelError(f'"{self.path}" is damaged: {error}') from error

    def tensor(self, extent: Any, dtype: DType, shape: tuple[int, ...], name: str) -> Tensor:
        """The tensor that an extent holds, once its bytes are known to be those that were saved."""
        if extent.file not in self._files:
            self._files[extent.file] = WeightFile(inside_folder(self.path, extent.file))
        file, length = self._files[extent.file], math.prod(shape) * dtype.itemsize
        if not 0 <= extent.offset <= file.size - length or file.digest(extent.offset, length) != extent.sha256:
            if extent.file:
                raise ModelError(f'The weight "{name}" in "{file.path}" has changed since "{self.path}" was saved.')
            raise ModelError(f'"{self.path}" is damaged: the data of "{name}" does not match its checksum.')

        def decode(raw: HostArray) -> HostArray:
            return raw.view(dtype).reshape(shape)

        if extent.file or (file.size > LARGEST_READ_WHOLE and os.name != "nt"):
            return deferred(dtype, shape, file.loader(extent.offset, length, decode))
        try:
            return wrap(decode(file.read(extent.offset, length, False)))
        except MemoryError as error:
            raise ModelError(f'The data of "{name}" in "{self.path}" does not fit in free memory.') from error


class Writer:
    """Fill in `manifest`, and store large arrays through `store`."""

    def __init__(self, path: Path, file: BinaryIO, weights: BinaryIO | None) -> None:
        self.manifest = _manifest_class()()
        self._path, self._file, self._weights = path, file, weights
        self.beside: list[Any] = []
        """The extents that lie in the weights file, which is named once its content is known."""

    def store(self, extent: Any, array: HostArray, is_weight: bool) -> None:
        file = self._weights if is_weight and self._weights else self._file
        file.write(bytes(-file.tell() % _ALIGNMENT))
        extent.offset, digest = file.tell(), hashlib.sha256()
        for piece in flat_pieces(array, 1 << 20):
            data = np.ascontiguousarray(piece).view(np.uint8).data
            file.write(data)
            digest.update(data)
        extent.sha256 = digest.digest()
        if file is self._weights:
            self.beside.append(extent)

    def refer(self, extent: Any, source: Extent) -> bool:
        """Point at a weight where it already lies, if weights are not embedded and a reader may go there."""
        path, folder = source.file.path.parent.resolve() / source.file.path.name, self._path.parent.resolve()
        if not self._weights or not path.is_relative_to(folder) or path == folder / self._path.name:
            return False
        if not source.file.is_in_place():
            return False
        extent.file, extent.offset = path.relative_to(folder).as_posix(), source.offset
        extent.sha256 = source.file.digest(source.offset, source.length)
        return True


@contextlib.contextmanager
def writing(target: str | os.PathLike[str], embed_weights: bool) -> Iterator[Writer]:
    """The file appears whole or not at all, and an earlier one of that name lasts until then."""
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"A file is named by a path, not a {type(target).__name__}.")
    path = Path(target).expanduser()
    with partial_files(path, 2) as scratch:
        if path.is_file() and path.stat().st_size and not is_archive(path):
            raise UsageError(f'"{path}" exists and was not saved by opstep, so it is not overwritten.')
        with scratch[0].open("xb") as file, scratch[1].open("xb") as weights:
            file.write(bytes(HEADER.size))
            writer = Writer(path, file, None if embed_weights else weights)
            yield writer
            # Named by its content, a weights file is shared by the files that need it and spoils no earlier one.
            name = f"weights-{hashlib.sha256(b''.join(e.sha256 for e in writer.beside)).hexdigest()[:16]}.bin"
            for extent in writer.beside:
                extent.file = name
            content, offset = writer.manifest.SerializeToString(), file.tell()
            file.write(content)
            file.seek(0)
            file.write(HEADER.pack(MAGIC, VERSION, offset, len(content), hashlib.sha256(content).digest()))
            for written in (file, weights):
                written.flush()
                os.fsync(written.fileno())
        if writer.beside:
            scratch[1].replace(path.parent / name)
        scratch[0].replace(path)
