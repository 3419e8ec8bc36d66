"""Opening an ONNX file without reading its large weights."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from opstep.runtime.dialects.onnx.text_forms import HEAD_BYTES, read_text_model, text_form
from opstep.runtime.errors import ModelError

LARGE_FILE = 16 << 20
"""A smaller file is read whole, so a session outlives the next export to the same path."""

LARGE_TENSOR = 4096

Spans = dict[int, tuple[int, int]]
"""For an initializer of the main graph, by its index: the offset and length of its data in the file."""

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_FIXED_SIZES = {1: 8, 5: 4}

_OTHER_FORMATS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the model itself: run `git lfs pull` to fetch it",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint or an .npz file, not an ONNX model",
    rb"\x1f\x8b": "is compressed with gzip: unpack it first, for example with `gunzip`",
    rb"....ORTM": "is in ONNX Runtime's own .ort format, not ONNX: open the .onnx file that it was made from",
    rb"....TFL3": "is a TensorFlow Lite model, not an ONNX model: convert it first, for example with tf2onnx",
    rb"\x80": "is a Python pickle, not an ONNX model: export the model with torch.onnx.export or the like",
    rb"<": "is an HTML or XML page, not an ONNX model: the download may have saved an error page",
}
"""What a file is that starts in each way."""


def read_model(path: Path) -> tuple[onnx.ModelProto, Spans]:
    """The model, less the data of its large inline weights, and where to find that data."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise ModelError(f'"{path}" is empty.')
    form = text_form(head)
    model, spans = _read_binary(path, head) if form is None else (read_text_model(path, form), {})
    if not model.HasField("graph"):
        raise ModelError(f'"{path}" is not an ONNX model: it holds no graph.')
    return model, spans


def _read_binary(path: Path, head: bytes) -> tuple[onnx.ModelProto, Spans]:
    for magic, complaint in _OTHER_FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            raise ModelError(f'"{path}" {complaint}.')
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            content, spans = _without_weights(data)
            return onnx.ModelProto.FromString(content), spans
        except (EOFError, DecodeError) as error:
            raise ModelError(f'"{path}" {_diagnosis(head, error)}.') from error


def _diagnosis(head: bytes, error: Exception) -> str:
    if not head.startswith(b"\x08"):  # Every exporter writes the IR version first.
        return "is not an ONNX model"
    if isinstance(error, EOFError):
        return "is truncated: it ends in the middle of the model, so copy or download it again"
    if "depth" in str(error).lower():
        return "nests its blocks deeper than protobuf's limit of 100 messages (about 32 blocks) allows"
    return "is damaged, or is not an ONNX model"


def _without_weights(data: mmap.mmap) -> tuple[bytes, Spans]:
    """protobuf would copy every weight twice, so the large ones are cut out of the message before it is parsed."""
    spans: Spans = {}
    model = list(_fields(data, 0, len(data)))
    if len(data) < LARGE_FILE:
        return data[:], spans
    initializers = 0
    pieces = []
    for number, start, body, end in model:
        if number != _GRAPH:
            pieces.append(data[start:end])
            continue
        graph = []
        for field, field_start, field_body, field_end in _fields(data, body, end):
            if field != _INITIALIZER:
                graph.append(data[field_start:field_end])
                continue
            tensor = []
            for part, part_start, part_body, part_end in _fields(data, field_body, field_end):
                if part == _RAW_DATA and part_end - part_body >= LARGE_TENSOR:
                    spans[initializers] = part_body, part_end - part_body
                else:
                    tensor.append(data[part_start:part_end])
            graph.append(_message(_INITIALIZER, tensor))
            initializers += 1
        pieces.append(_message(_GRAPH, graph))
    return b"".join(pieces), spans


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of a message: its number, and the offsets of its tag, its content and its end."""
    while at < end:
        start = at
        tag, body = data[at], at + 1
        if tag > 127:
            tag, body = _varint(data, at)
        if tag & 7 == 0:
            _, at = _varint(data, body)
        elif tag & 7 == 2:
            length, body = _varint(data, body)
            at = body + length
        elif tag & 7 in _FIXED_SIZES:
            at = body + _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError("unknown wire type")
        if tag < 8:
            raise DecodeError("field number 0")
        if at > end:
            raise EOFError
        yield tag >> 3, start, body, at


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    head = data[at : at + 2]
    if len(head) == 2 and head[1] < 128:  # Nearly all are this short.
        return (head[0], at + 1) if head[0] < 128 else (head[0] & 127 | head[1] << 7, at + 2)
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise EOFError


def _message(number: int, pieces: list[bytes]) -> bytes:
    head, length = [number << 3 | 2], sum(map(len, pieces))
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return b"".join([bytes([*head, length]), *pieces])
