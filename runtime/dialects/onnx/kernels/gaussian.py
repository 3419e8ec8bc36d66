"""The error function, and GELU, which is built on it."""

import functools
import math

import numpy as np

from opstep.runtime.ops.declarations import (
    ACTIVATION,
)
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import choose, namespace
from opstep.runtime.primitives.buffers import empty
from opstep.runtime.values.device import Array, HostArray

LIMIT = 4
"""From here on, erf rounds to 1 in float32."""
STEPS = 4096
"""Table entries for each unit. Half a step from an entry, its tangent is off by less than 2**-27."""
BLOCK = 16384


@functools.singledispatch
def error_function(x: Array) -> Array:
    if x.dtype == np.float32:
        return _erf_by_table(x)
    from scipy.special import erf

    return erf(x).astype(x.dtype, copy=False)


@functools.cache
def _tangents() -> HostArray:
    """At every step from -LIMIT to LIMIT, the value of erf and its slope, paired so that one lookup finds both."""
    places = np.arange(-LIMIT * STEPS, LIMIT * STEPS + 1) / STEPS
    table = np.empty(len(places), np.complex64)
    table.real = [math.erf(place) if place else -0.0 for place in places.tolist()]  # Adding -0.0 keeps a zero's sign.
    table.imag = 2 / math.sqrt(math.pi) * np.exp(-places * places)
    return table


def _erf_by_table(x: HostArray) -> HostArray:
    """Follow the tangent at the nearest step. That is as exact as float32's rounding, and far quicker than SciPy."""
    # Adding `shift` rounds to a step, and leaves the step's number in the low bits of the sum.
    shift = np.float32(1.5 * 2**23 / STEPS)
    first = (shift - np.float32(LIMIT)).view(np.int32)
    flat, y = x.reshape(-1), empty((x.size,), x.dtype)
    for start in range(0, x.size, BLOCK):
        offset = flat[start : start + BLOCK].clip(-LIMIT, LIMIT)
        nearest = offset + shift
        tangents = _tangents().take(nearest.view(np.int32) - first, mode="clip")
        nearest -= shift
        offset -= nearest
        offset *= tangents.imag
        np.add(offset, tangents.real, out=y[start : start + BLOCK])
    return y.reshape(x.shape)


@kernel("Erf", ACTIVATION, since=9)
def erf(x: Array) -> Array:
    return error_function(x)


@kernel("Gelu", ACTIVATION, since=20)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if choose("approximate", approximate, ("none", "tanh")) == "tanh":
        y = namespace(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        y = error_function(x * math.sqrt(0.5))
    y += 1
    y *= 0.5
    y *= x
    return y
