"""Calling a kernel: attributes, random numbers, and the shape of its result."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.backends.base import Occurrence
from opstep.runtime.errors import listed
from opstep.runtime.program import Op
from opstep.runtime.registry import Kernel


def call_kernel(op: Op, kernel: Kernel, arguments: Sequence[Any], occurrence: Occurrence) -> tuple[Any, ...]:
    """The kernel's results, one for each of the op's outputs."""
    result = kernel.function(*arguments, **_keywords(op, kernel, occurrence))
    results = result if isinstance(result, tuple) else (result,)
    wanted = len(op.outputs)
    if len(results) == wanted:
        return results
    if any(op.outputs[len(results) :]):
        raise ValueError(f"the op has {wanted} outputs, but its kernel gave {len(results)}")
    return (*results, *[None] * wanted)[:wanted]


def _keywords(op: Op, kernel: Kernel, occurrence: Occurrence) -> Mapping[str, Any]:
    accepted = kernel.keywords
    if accepted is None:
        return op.attrs
    keywords = dict(op.attrs) if op.attrs else {}
    if not accepted.issuperset(keywords):
        raise NotImplementedError(f"the attribute {listed(sorted(keywords.keys() - accepted))} is not implemented")
    if "n_outputs" in accepted:
        keywords["n_outputs"] = len(op.outputs)
    if "rng" in accepted:
        keywords["rng"] = np.random.default_rng([zlib.crc32(op.name.encode(errors="replace")), *occurrence])
    return keywords
