"""ONNX's tensors and types, as ours."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opstep.runtime.dialects.onnx.encoding import from_raw, read_array, stored_size
from opstep.runtime.errors import ModelError
from opstep.runtime.files.weight_file import WeightFile, inside_folder
from opstep.runtime.ir.program import Variable
from opstep.runtime.primitives.arrays import check_fits
from opstep.runtime.values.dtypes import ONNX_DTYPES, dtype_name
from opstep.runtime.values.tensor import Tensor, array_of, deferred, format_shape, wrap

_EXTERNAL = onnx.TensorProto.EXTERNAL


def read_variable(name: str, declared: onnx.TypeProto) -> Variable:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        tensor = declared.tensor_type
        shape = tuple(map(_size, tensor.shape.dim[:])) if tensor.HasField("shape") else None
        return Variable(name, ONNX_DTYPES.get(tensor.elem_type), shape)
    if kind == "sequence_type":
        element = read_variable(name, declared.sequence_type.elem_type)
        return Variable(name, element.dtype, element.shape, "sequence")
    if kind == "optional_type":
        inner = read_variable(name, declared.optional_type.elem_type)
        return Variable(name, inner.dtype, inner.shape, inner.kind, optional=True)
    return Variable(name, kind="map" if kind == "map_type" else "tensor")


def _size(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if (size := dimension.dim_value) or dimension.HasField("dim_value"):
        return size if size >= 0 else None
    symbol = text(dimension.dim_param)
    return None if symbol in ("", "?") or symbol.startswith("-") else symbol


def text(string: str | bytes) -> str:
    """protobuf gives bytes for a string field that is not valid UTF-8."""
    return string if isinstance(string, str) else string.decode(errors="backslashreplace")


class TensorReader:
    """Reads the tensors of one model. `path` is its file, if it came from one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: dict[Path, WeightFile] = {}
        self._places: dict[str, Path] = {}

    def read(self, proto: onnx.TensorProto, name: str, span: tuple[int, int] | None = None) -> Tensor:
        """`span` is where the data lies in the model's own file, if it was left there."""
        code = proto.data_type
        if code not in ONNX_DTYPES:
            raise ModelError(f'The tensor "{name}" has the unknown element type {code}.')
        dtype, shape = ONNX_DTYPES[code], tuple(proto.dims[:])
        if span is None and proto.data_location != _EXTERNAL:
            try:
                array = read_array(proto)
                if array.shape != shape:
                    raise ValueError("a size is negative")
            except (ValueError, TypeError, IndexError) as error:
                raise ModelError(_misfit(name, dtype, shape)) from error
            return wrap(array)

        length = stored_size(dtype, shape)
        if span is None:
            file, offset, stored = self._external(proto, name)
        else:
            assert self._path is not None
            file, (offset, stored) = self._open(self._path), span
        if dtype.kind == "O" or min(offset, *shape, 0) < 0 or stored not in (None, length):
            raise ModelError(_misfit(name, dtype, shape))
        if offset + length > file.size:
            raise ModelError(
                f'The weights file "{file.path}" is truncated: it has {file.size:,} bytes, '
                f'but "{name}" ends at byte {offset + length:,}.'
            )

        decode = functools.partial(from_raw, dtype=dtype, shape=shape)
        return deferred(dtype, shape, file.loader(offset, length, decode))

    def read_sparse(self, proto: onnx.SparseTensorProto, name: str) -> Tensor:
        values, indices = array_of(self.read(proto.values, name)), array_of(self.read(proto.indices, name))
        shape = tuple(proto.dims)
        try:
            check_fits(None, shape, values.dtype)
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        except (MemoryError, ValueError, IndexError, TypeError) as error:
            raise ModelError(f'The sparse tensor "{name}" cannot be made dense: {error}.') from error
        return wrap(dense)

    def _external(self, proto: onnx.TensorProto, name: str) -> tuple[WeightFile, int, int | None]:
        entries = {entry.key: text(entry.value) for entry in proto.external_data}
        location = entries.get("location", "")
        if self._path is None:
            raise ModelError(f'The data of "{name}" is in the file "{location}": pass the model\'s path instead.')
        try:
            offset, length = int(entries.get("offset", 0)), int(entries["length"]) if "length" in entries else None
            if location not in self._places:
                self._places[location] = inside_folder(self._path, location)
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(f'The model gives no valid place for the data of "{name}".') from error
        return self._open(self._places[location]), offset, length

    def _open(self, path: Path) -> WeightFile:
        if path not in self._files:
            with path.open("rb") as file:
                if file.read(23) == b"version https://git-lfs":
                    raise ModelError(f'The weights file "{path}" is a Git LFS pointer: run `git lfs pull` to fetch it.')
            self._files[path] = WeightFile(path)
        return self._files[path]


def _misfit(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f'The data of the tensor "{name}" does not fit its type, {dtype_name(dtype)}{format_shape(shape)}.'
