"""Calling a kernel: attributes, random numbers, and the shape of its result."""

import contextvars
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, SupportsFloat, TypeAlias

import numpy as np

from opstep.runtime.errors import listed
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.registry import Kernel
from opstep.runtime.values.tensor import Value

Occurrence: TypeAlias = tuple[int, ...]
"""The session's seed, then the iteration of each enclosing block. With the op's name it seeds random ops."""

Result: TypeAlias = tuple[Sequence[Value], str, SupportsFloat]
"""The outputs; where the op ran and why, if not on this backend, else ""; and the seconds that it took.

A device may put off measuring the time until someone calls `float` on it.
"""

Caller: TypeAlias = Callable[[Op, Kernel, Sequence[Any], Occurrence], tuple[Any, ...]]

QUIET = contextvars.Context()
"""Kernels run in a copy of this, where NumPy does not warn. `numpy.errstate` takes as long as a small op."""
QUIET.run(np.seterr, all="ignore")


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
