"""ONNX's three text forms: its own syntax, protobuf's text format and protobuf's JSON."""

import itertools
import re
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format

from opstep.runtime.errors import ModelError
from opstep.runtime.files.text import as_text

HEAD_BYTES = 4096
"""How much of a file `text_form` needs, with room for a comment at its top."""

_FIELD = r"(?:ir_?[vV]ersion|opset_?[iI]mport|producer_?[nN]ame|producer_?[vV]ersion|doc_?[sS]tring|domain|graph)"
_STARTS = {
    "text": re.compile(rf"<\s*{_FIELD}\s*:"),
    "protobuf text": re.compile(rf"{_FIELD}\s*[:{{]"),
    "JSON": re.compile(rf'\{{\s*"{_FIELD}"'),
}
_COMMENT = re.compile(r"^\s*#.*$", re.MULTILINE)
_QUOTED_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*|[(){}]')
_MAX_NESTING = 100
"""The same as protobuf's limit. ONNX's parser has none, and would overflow the stack."""
_LONGEST_REASON = 300


def text_form(head: bytes) -> str | None:
    """The form of a file that starts with these bytes, if it is one of the text forms."""
    start = _COMMENT.sub("", as_text(head)).lstrip()
    return next((form for form, pattern in _STARTS.items() if pattern.match(start)), None)


def read_text_model(path: Path, form: str) -> onnx.ModelProto:
    text = as_text(path.read_bytes())
    try:
        if form == "JSON":
            return json_format.Parse(text, onnx.ModelProto())
        if _nesting(text) > _MAX_NESTING:
            raise ValueError(f"its brackets nest more than {_MAX_NESTING} deep")
        if form == "text":
            return onnx.parser.parse_model(text)
        return text_format.Parse(text, onnx.ModelProto())
    except Exception as error:  # The three parsers' exceptions share no other base.
        raise ModelError(f'"{path}" is ONNX in {form} form, but cannot be parsed: {_reason(error)}.') from error


def _nesting(text: str) -> int:
    changes = {"(": 1, "{": 1, ")": -1, "}": -1}
    return max(itertools.accumulate(changes.get(token, 0) for token in _QUOTED_OR_BRACKET.findall(text)), default=0)


def _reason(error: Exception) -> str:
    """A parser quotes the line that it stopped in, and that line may hold a whole weight."""
    message = error.args[0] if error.args else error
    reason = " ".join((as_text(message) if isinstance(message, bytes) else str(message)).split()).rstrip(".")
    half = _LONGEST_REASON // 2
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} … {reason[-half:]}"
