"""Looking up what the ONNX standard says about an op."""

import functools
from typing import Any

from onnx import defs

_VERSIONS = range(1, 1 << 31)
"""A file may name any opset, but onnx takes only a 32-bit one."""


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, version: int = _VERSIONS[-1]) -> Any:
    """The op's `OpSchema` at this opset, by default the newest, or None if the standard has no such op there."""
    if version not in _VERSIONS:
        return None
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None
