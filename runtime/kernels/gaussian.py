"""The error function, and GELU, which is built on it."""

import functools

from opstep.runtime.device import Array
from opstep.runtime.registry import kernel


@functools.singledispatch
def error_function(x: Array) -> Array:
    from scipy.special import erf

    return erf(x).astype(x.dtype, copy=False)


@kernel("Erf", since=9)
def erf(x: Array) -> Array:
    return error_function(x)
