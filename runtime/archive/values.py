"""Tensors, attributes and types, to and from the messages of saved.proto."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opstep.runtime.archive.container import Archive, Writer
from opstep.runtime.errors import ModelError, UsageError
from opstep.runtime.files.weight_file import Extent
from opstep.runtime.ir.program import Variable
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DTYPES_BY_NAME, DType, dtype_name
from opstep.runtime.values.layouts import LAYOUTS
from opstep.runtime.values.lod import checked_lod
from opstep.runtime.values.tensor import Tensor, array_of, deferred, loader_of, lod_of, with_lod, wrap

_INLINE_BYTES = 1024
_KINDS = ("tensor", "sequence", "map", "tuple", "channel")


def write_value(writer: Writer, message: Any, value: Any, is_weight: bool = False) -> None:
    message.SetInParent()
    match value.item() if isinstance(value, np.generic) else value:
        case None:
            pass
        case bool(flag):
            message.flag = flag
        case int(number):
            setattr(message, "integer" if number < 1 << 63 else "unsigned", number)
        case float(real):
            message.real = real
        case complex(real=real, imag=imag):
            _write_values(writer, message.complex, (real, imag))
        case str(text):
            message.text = text.encode(errors="surrogateescape")
        case Tensor():
            _write_tensor(writer, message.tensor, value, is_weight)
        case np.ndarray():
            _write_tensor(writer, message.array, wrap(value), is_weight)
        case Variable():
            write_variable(writer, message.variable, value)
        case np.dtype():
            message.dtype = dtype_name(value)
        case Mapping():
            _write_values(writer, message.pairs, [item for pair in value.items() for item in pair])
        case tuple() | list():
            _write_values(writer, message.items, value)
        case _:
            raise UsageError(f"A {type(value).__name__} cannot be saved.")


def read_value(archive: Archive, message: Any, name: str) -> Any:
    for field, content in message.ListFields():
        match field.name:
            case "text":
                return content.decode(errors="surrogateescape")
            case "items":
                return _read_values(archive, content, name)
            case "pairs":
                items = _read_values(archive, content, name)
                return dict(zip(items[::2], items[1::2], strict=True))
            case "complex":
                return complex(*_read_values(archive, content, name))
            case "tensor":
                return _read_tensor(archive, content, name)
            case "array":
                return _read_tensor(archive, content, name).numpy()
            case "variable":
                return read_variable(archive, content)
            case "dtype":
                return DTYPES_BY_NAME[content]
        return content
    return None


def write_entries(writer: Writer, entries: Any, values: Mapping[str, Any], are_weights: bool = False) -> None:
    for name, value in values.items():
        write_value(writer, entries.add(name=name).value, value, are_weights)


def read_entries(archive: Archive, entries: Iterable[Any]) -> dict[str, Any]:
    return {text(entry.name): read_value(archive, entry.value, entry.name) for entry in entries}


def write_variable(writer: Writer, message: Any, variable: Variable) -> None:
    message.name, message.kind, message.layout = variable.name, variable.kind, variable.layout
    message.optional, message.lod_level, message.capacity = variable.optional, variable.lod_level, variable.capacity
    if variable.dtype is not None:
        message.dtype = dtype_name(variable.dtype)
    if variable.shape is not None:
        _write_values(writer, message.shape, variable.shape)
    for item in variable.items:
        write_variable(writer, message.items.add(), item)


def read_variable(archive: Archive, message: Any) -> Variable:
    shape = _read_values(archive, message.shape, message.name) if message.HasField("shape") else None
    if (
        message.kind not in _KINDS
        or message.layout not in LAYOUTS
        or not all(isinstance(size, int | str | None) for size in shape or ())
    ):
        raise ValueError(f'"{message.name}" has no valid type')
    return Variable(
        text(message.name),
        DTYPES_BY_NAME[message.dtype] if message.HasField("dtype") else None,
        shape,
        message.kind,
        message.optional,
        message.lod_level,
        message.layout,
        tuple(read_variable(archive, item) for item in message.items),
        message.capacity,
    )


def text(string: str | bytes) -> str:
    """protobuf gives bytes for a string that is not valid UTF-8, which raise here."""
    return string if isinstance(string, str) else string.decode()


def _write_values(writer: Writer, message: Any, values: Iterable[Any]) -> None:
    message.SetInParent()
    for value in values:
        write_value(writer, message.items.add(), value)


def _read_values(archive: Archive, message: Any, name: str) -> tuple[Any, ...]:
    return tuple(read_value(archive, item, name) for item in message.items)


def _write_tensor(writer: Writer, message: Any, tensor: Tensor, is_weight: bool) -> None:
    message.dtype = dtype_name(tensor.dtype)
    message.shape.extend(tensor.shape)
    if lod := lod_of(tensor):
        _write_values(writer, message.lod, lod)
    source = loader_of(tensor)
    if isinstance(source, Extent):
        if is_weight and source.length == tensor.nbytes and writer.refer(message.extent, source):
            return
    elif source is not None:
        try:
            array_of(tensor)
        except ModelError as error:
            message.missing = str(error)
            return
    array = tensor.numpy()
    if array.dtype.kind == "O":
        message.strings.extend(item.encode(errors="surrogateescape") for item in array.flat)
    elif array.nbytes <= _INLINE_BYTES:
        message.data = array.tobytes()
    else:
        writer.store(message.extent, array, is_weight)


def _read_tensor(archive: Archive, message: Any, name: str) -> Tensor:
    dtype: DType = DTYPES_BY_NAME[message.dtype]
    shape = tuple(message.shape)
    if min(shape, default=0) < 0:
        raise ValueError(f'"{name}" has a negative size')

    def refuse() -> HostArray:
        raise ModelError(missing)

    if missing := message.missing:
        tensor = deferred(dtype, shape, refuse)
    elif dtype.kind == "O":
        tensor = wrap(
            np.array([item.decode(errors="surrogateescape") for item in message.strings], object).reshape(shape)
        )
    elif message.HasField("extent"):
        tensor = archive.tensor(message.extent, dtype, shape, name)
    else:
        tensor = wrap(np.frombuffer(message.data, np.uint8).copy().view(dtype).reshape(shape))
    return (
        with_lod(tensor, checked_lod(_read_values(archive, message.lod, name), shape)) if message.lod.items else tensor
    )
