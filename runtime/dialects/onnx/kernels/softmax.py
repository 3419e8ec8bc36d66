"""Softmax and its relatives."""

import math
from collections.abc import Callable

from opstep.runtime.ops.declarations import SOFTMAX, Semantics, from_axis_on
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.activations import log_softmax, softmax
from opstep.runtime.primitives.arrays import arange, namespace, normal_axis, on_axis
from opstep.runtime.values.device import Array


def hardmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    places = on_axis(arange(x, x.shape[axis]), axis, x.ndim)
    return xp.astype(places == xp.argmax(x, axis=axis, keepdims=True), x.dtype)


def _register(op_type: str, semantics: Semantics, function: Callable[[Array, int], Array]) -> None:
    @kernel(op_type, semantics, since=13)
    def along_axis(x: Array, *, axis: int = -1) -> Array:
        axis = normal_axis(axis, x.ndim)
        return x if 0 in x.shape else function(x, axis)

    @kernel(op_type, semantics.but(axes=from_axis_on))
    def flattened(x: Array, *, axis: int = 1) -> Array:
        # Before opset 13, all dimensions from `axis` on are taken together.
        axis = normal_axis(axis, x.ndim)
        return along_axis(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))).reshape(x.shape)


_register("Softmax", SOFTMAX, softmax)
_register("LogSoftmax", SOFTMAX, log_softmax)
_register("Hardmax", SOFTMAX.but(softmax=False, decides=True), hardmax)
