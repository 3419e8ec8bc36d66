"""Calling a kernel: attributes, random numbers, and the shape of its result."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.backends.base import Occurrence
from opstep.runtime.dtypes import FLOATS, NARROW_FLOATS
from opstep.runtime.errors import listed
from opstep.runtime.kernels.arrays import astype, dtype_of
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


def call_widened(op: Op, kernel: Kernel, arguments: Sequence[Any], occurrence: Occurrence) -> tuple[Any, ...]:
    """Compute in float32 and round once, as a GPU does. Left alone, NumPy sums 4,096 bfloat16 ones to 256."""
    dtypes = [dtype_of(a) if hasattr(a, "dtype") else None for a in arguments]
    target = next(dtype for dtype in dtypes if dtype in FLOATS)
    wide = [astype(a, np.float32) if dtype in NARROW_FLOATS else a for a, dtype in zip(arguments, dtypes, strict=True)]
    results = call_kernel(op, kernel, wide, occurrence)
    return tuple(astype(r, target) if hasattr(r, "dtype") and dtype_of(r) == np.float32 else r for r in results)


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
