"""What exporters leave in a node about the Python that made it: the module path and the source line."""

import functools
import re

import onnx

from opstep.runtime.dialects.onnx.tensors import text
from opstep.runtime.ir.program import Source

_QUOTED = re.compile(r"'([^']*)'")
_TRACEBACK_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}).*(?:\n +(?!File ")(\S.*))?')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d{1,9})\): ()", re.MULTILINE)
_FRAMEWORK = re.compile(r"(^|[/\\])torch[/\\]")


def origin(node: onnx.NodeProto, name: str) -> tuple[tuple[str, ...], Source | None]:
    module, trace = _module(name.rpartition("/")[0]) if "/" in name else (), node.doc_string
    if entries := node.metadata_props:
        metadata = {entry.key: entry for entry in entries[:]}
        if (entry := metadata.get("pkg.torch.onnx.name_scopes")) and (scopes := text(entry.value)):
            module = relative_scopes(_QUOTED.findall(scopes)[:-1])
        if entry := metadata.get("pkg.torch.onnx.stack_trace"):
            trace = entry.value or trace
    return module, _source(trace) if trace else None


@functools.lru_cache(maxsize=256)
def _module(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


@functools.lru_cache(maxsize=256)
def _source(trace: str) -> Source | None:
    """Every layer of a kind has the same trace."""
    return source_line(text(trace), _FRAMEWORK)


def relative_scopes(scopes: list[str]) -> tuple[str, ...]:
    """Each scope is a full dotted path; keep what it adds to the one before."""
    pairs = zip(["", *scopes], scopes, strict=False)
    return tuple(scope.removeprefix(outer + ".") for outer, scope in pairs if scope and scope != outer)


def source_line(trace: str, framework: re.Pattern[str]) -> Source | None:
    """The innermost line of the user's own code, rather than the line in the framework that it called."""
    frames = _TRACEBACK_FRAME.findall(trace)[::-1] or _TORCHSCRIPT_FRAME.findall(trace)
    if not frames:
        return None
    file, line, code = next((frame for frame in frames if not framework.search(frame[0])), frames[0])
    return Source(file, int(line), code)
