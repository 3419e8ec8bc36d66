"""torch.export and torch.fx run code that they wrote. Its nodes remember the user's line and module."""

import linecache
import re
from types import FrameType

import torch

from opstep.runtime.dialects.onnx.origin import relative_scopes, source_line
from opstep.runtime.ir.program import Source

_TORCH = re.compile(r"(^|[/\\])torch[/\\]")


def is_generated(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<eval_with_key>")


class FxOrigins:
    def __init__(self) -> None:
        self._nodes: dict[str, dict[str, torch.fx.Node]] = {}
        """By generated file, and then by name."""

    def of(self, frame: FrameType) -> tuple[Source | None, tuple[str, ...]]:
        """For the node that a generated frame is running. Each line reads `name = call(...)`."""
        file = frame.f_code.co_filename
        if file not in self._nodes:
            self._nodes[file] = {node.name: node for node in frame.f_locals["self"].graph.nodes}
        node = self._nodes[file].get(linecache.getline(file, frame.f_lineno, frame.f_globals).partition("=")[0].strip())
        if node is None:
            return None, ()
        scopes = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        return source_line(node.meta.get("stack_trace") or "", _TORCH), relative_scopes(scopes)
