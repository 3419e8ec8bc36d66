"""What exporters leave in a node about the Python that made it: the module path and the source line."""

import re

import onnx

from opstep.runtime.formats.onnx_tensors import text
from opstep.runtime.program import Source

_QUOTED = re.compile(r"'([^']*)'")
_TRACEBACK_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}).*(?:\n +(?!File ")(\S.*))?')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d{1,9})\): ()", re.MULTILINE)
_FRAMEWORK = re.compile(r"(^|[/\\])torch[/\\]")


def origin(node: onnx.NodeProto, name: str) -> tuple[tuple[str, ...], Source | None]:
    metadata = {entry.key: text(entry.value) for entry in node.metadata_props} if node.metadata_props else {}
    if scopes := metadata.get("pkg.torch.onnx.name_scopes"):
        module = _relative(_QUOTED.findall(scopes)[:-1])
    else:
        module = tuple(filter(None, name.split("/")[:-1]))
    trace = metadata.get("pkg.torch.onnx.stack_trace") or text(node.doc_string)
    return module, source_line(trace, _FRAMEWORK) if trace else None


def _relative(scopes: list[str]) -> tuple[str, ...]:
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
