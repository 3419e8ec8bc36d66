"""The error function."""

import functools
import math
from functools import singledispatch

import numpy as np

from opstep.runtime.primitives.buffers import empty
from opstep.runtime.values.device import Array, HostArray

LIMIT = 4
"""From here on, erf rounds to 1 in float32."""
STEPS = 4096
"""Table entries for each unit. Half a step from an entry, its tangent is off by less than 2**-27."""
BLOCK = 16384


@singledispatch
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
