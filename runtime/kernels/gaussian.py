"""The error function, and GELU, which is built on it."""

import functools
import math

from opstep.runtime.device import Array
from opstep.runtime.kernels.arrays import choose, namespace
from opstep.runtime.registry import kernel


@functools.singledispatch
def error_function(x: Array) -> Array:
    from scipy.special import erf

    return erf(x).astype(x.dtype, copy=False)


@kernel("Erf", since=9)
def erf(x: Array) -> Array:
    return error_function(x)


@kernel("Gelu", since=20)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if choose("approximate", approximate, ("none", "tanh")) == "tanh":
        y = namespace(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        y = error_function(x * math.sqrt(0.5))
    y += 1
    y *= 0.5
    y *= x
    return y
