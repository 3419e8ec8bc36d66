"""Keeping a tensor that grows from call to call, such as an attention cache, once for all the calls."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np

from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, Value, lod_of, wrap

_lengthening = threading.Lock()
"""Forks of a session share what has grown so far, and only one of them may lengthen it."""


@dataclass(eq=False, slots=True)
class _Growing:
    longest: Tensor
    axis: int


@dataclass(frozen=True, eq=False, slots=True)
class Prefix:
    """A tensor that is the start of a longer one, along one axis."""

    whole: _Growing
    size: int

    def tensor(self) -> Tensor:
        longest, axis = self.whole.longest, self.whole.axis
        if longest.shape[axis] == self.size:
            return longest
        return wrap(np.ascontiguousarray(_start(longest, axis, self.size)))


def as_prefix(value: Value, before: Value, kept_before: Prefix | Value) -> Prefix | None:
    """A way to keep `value`, if it is `before` with more elements on one axis. `before` is kept as `kept_before`."""
    if not (isinstance(value, Tensor) and isinstance(before, Tensor)) or (axis := _grown_axis(value, before)) is None:
        return None
    with _lengthening:
        whole = kept_before.whole if isinstance(kept_before, Prefix) else None
        if whole is not None and whole.axis == axis and whole.longest.shape == before.shape:
            whole.longest = value
        else:
            whole = _Growing(value, axis)
    return Prefix(whole, value.shape[axis])


def _grown_axis(value: Tensor, before: Tensor) -> int | None:
    """Tensors on a device are not looked at, since that would copy them to the host."""
    if value.dtype != before.dtype or value.dtype.kind in "Oc" or len(value.shape) != len(before.shape):
        return None
    if any(tensor.place != "cpu" or tensor.layout != PLAIN or lod_of(tensor) for tensor in (value, before)):
        return None
    axes = [axis for axis, size in enumerate(value.shape) if size != before.shape[axis]]
    if len(axes) != 1 or value.shape[axes[0]] < before.shape[axes[0]]:
        return None
    bits = f"u{value.dtype.itemsize}"  # As bits, NaN equals NaN, and 0 differs from -0.
    start = _start(value, axes[0], before.shape[axes[0]])
    return axes[0] if (start.view(bits) == before.numpy().view(bits)).all() else None


def _start(tensor: Tensor, axis: int, size: int) -> np.ndarray[tuple[int, ...], np.dtype[np.generic]]:
    return tensor.numpy()[(*[slice(None)] * axis, slice(size))]
