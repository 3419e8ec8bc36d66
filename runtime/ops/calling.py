"""Calling a kernel: dtypes, attributes, random numbers, and the shape of its result."""

import contextvars
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from opstep.runtime.backends.base import Occurrence
from opstep.runtime.dialects.onnx.signatures import Roundings, check_dtypes
from opstep.runtime.errors import listed
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.primitives.arrays import astype, dtype_of
from opstep.runtime.values.dtypes import NARROW_FLOATS, DType

Caller: TypeAlias = Callable[[Op, Kernel, Sequence[Any], Occurrence], tuple[Any, ...]]

QUIET = contextvars.Context()
"""Kernels run in a copy of this, where NumPy does not warn. `numpy.errstate` takes as long as a small op."""
QUIET.run(np.seterr, all="ignore")


def caller(op: Op, kernel: Kernel, dtypes: tuple[DType | None, ...]) -> Caller:
    """How to call a built-in kernel on any backend, given each tensor's dtype. Refuses the wrong ones."""
    roundings = check_dtypes(op.domain, op.type, op.version, dtypes)
    return call_kernel if roundings is None or kernel.raw else functools.partial(_call_widened, roundings)


def call_kernel(op: Op, kernel: Kernel, arguments: Sequence[Any], occurrence: Occurrence) -> tuple[Any, ...]:
    """The kernel's results, one for each of the op's outputs."""
    if op.attrs or kernel.wants_context:
        result = kernel.function(*arguments, **_keywords(op, kernel, occurrence))
    else:
        result = kernel.function(*arguments)
    results, wanted = result if isinstance(result, tuple) else (result,), len(op.outputs)
    if len(results) == wanted:
        return results
    if any(op.outputs[len(results) :]):
        raise ValueError(f"the op has {wanted} outputs, but its kernel gave {len(results)}")
    return (*results, *[None] * wanted)[:wanted]


def _call_widened(
    roundings: Roundings, op: Op, kernel: Kernel, arguments: Sequence[Any], occurrence: Occurrence
) -> tuple[Any, ...]:
    """Compute in float32 and round once, as a GPU does. Left alone, NumPy sums 4,096 bfloat16 ones to 256."""
    wide = [astype(a, np.float32) if hasattr(a, "dtype") and dtype_of(a) in NARROW_FLOATS else a for a in arguments]
    results = list(call_kernel(op, kernel, wide, occurrence))
    for position, result in enumerate(results):
        target = roundings[min(position, len(roundings) - 1)]
        if target is not None and hasattr(result, "dtype") and dtype_of(result) == np.float32:
            results[position] = astype(result, target)
    return tuple(results)


def generator_for(op: Op, occurrence: Occurrence) -> np.random.Generator:
    """The random numbers of one run of an op, which neither the order of steps nor the backend changes."""
    return np.random.default_rng([zlib.crc32(op.name.encode(errors="replace")), *occurrence])


def _keywords(op: Op, kernel: Kernel, occurrence: Occurrence) -> Mapping[str, Any]:
    accepted = kernel.keywords
    if accepted is None:
        return op.attrs
    if not accepted.issuperset(op.attrs):
        raise NotImplementedError(f"the attribute {listed(sorted(op.attrs.keys() - accepted))} is not implemented")
    keywords = op.attrs.copy() if type(op.attrs) is MappingProxyType else dict(op.attrs)
    if not kernel.wants_context:
        return keywords
    if "n_outputs" in accepted:
        keywords["n_outputs"] = len(op.outputs)
    if "rng" in accepted:
        keywords["rng"] = generator_for(op, occurrence)
    return keywords
