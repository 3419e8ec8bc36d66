"""Padding and cropping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    along,
    arange,
    check_fits,
    choose,
    full,
    ints,
    namespace,
    normal_axes,
    scalar,
    zero_of,
)
from opstep.runtime.primitives.indexing import take
from opstep.runtime.values.device import Array

_PAD = Semantics(family="data", roles={"amounts": (1, "pads"), "axes": 3})


@kernel("Pad", _PAD, raw=True)
def pad_by_attributes(x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.asarray(value), mode=mode)


@kernel("Pad", _PAD, since=11, raw=True, host_inputs=("pads", "constant_value", "axes"))
def pad(x: Array, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: str = "constant") -> Array:
    choose("mode", mode, ("constant", "edge", "reflect", "wrap"))
    amounts = ints(pads)
    chosen = range(x.ndim) if axes is None else normal_axes(ints(axes), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"needs two pads for each of {len(chosen)} axes, got {amounts}")
    shape, margins = list(x.shape), [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        shape[axis] += before + after
        if shape[axis] < 0:
            raise ValueError(f"pads {before} and {after} remove more than the {x.shape[axis]} elements of axis {axis}")
        if before < 0 or after < 0:
            x = x[along(axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))]
        margins[axis] = max(before, 0), max(after, 0)
    if list(x.shape) == shape:
        return x
    if mode == "constant" or 0 in shape:
        unset = constant_value is None or constant_value.size == 0
        y = full(x, shape, zero_of(x) if unset else scalar(constant_value, "constant_value").item())
        if 0 not in x.shape:
            y[tuple([slice(before, before + n) for (before, _), n in zip(margins, x.shape, strict=True)])] = x
        return y
    check_fits(x, shape)
    for axis, (before, after) in enumerate(margins):
        if before or after:
            x = take(x, _sources(x, axis, before, after, mode), axis)
    return x


def _sources(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    """For each position along the padded axis, the position that it copies."""
    length = x.shape[axis]
    if length == 0:
        raise ValueError(f'mode "{mode}" copies elements, and axis {axis} has none')
    positions = arange(x, before + length + after) - before
    if mode == "wrap":
        return positions % length
    if mode == "edge" or length == 1:
        return positions.clip(0, length - 1)
    return length - 1 - namespace(x).abs(positions % (2 * length - 2) - (length - 1))
