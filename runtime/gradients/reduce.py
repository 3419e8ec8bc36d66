"""Gradients of reductions, softmax and normalization."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from opstep.runtime.building.inference import fixed
from opstep.runtime.building.symbol import Symbol
from opstep.runtime.gradients.rule import Backward, rule

_EXACT_COUNT = 2048
"""A session may run the program in float16, which holds every count up to here and none past 65,504."""

Reduction = Callable[[Backward, Symbol, Symbol, Symbol, Callable[[Symbol], Symbol]], Symbol]
"""Takes dy and y with the reduced axes kept, then x, then a function that sums over those axes."""


def reduction(*op_types: str) -> Callable[[Reduction], Reduction]:
    def register(formula: Reduction) -> Reduction:
        @rule(*op_types)
        def reduce(
            g: Backward, dy: Symbol, x: Symbol, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Symbol:
            y, given = g.y, [] if axes is None else [g.ints(axes)]
            if g.forward.type.startswith("Global"):
                given = [g.ints(range(2, g.rank(x)))]
            if not keepdims and given and given[0].shape != (0,):
                dy, y = g.op("Unsqueeze", dy, *given), g.op("Unsqueeze", y, *given)
            return formula(
                g, dy, y, x, lambda v: g.op("ReduceSum", v, *given, noop_with_empty_axes=noop_with_empty_axes)
            )

        return formula

    return register


@reduction("ReduceSum")
def total(g: Backward, dy: Symbol, y: Symbol, x: Symbol, summed: Any) -> Symbol:
    return g.op("Expand", dy, g.sizes(x))


@reduction("ReduceMean", "GlobalAveragePool")
def mean(g: Backward, dy: Symbol, y: Symbol, x: Symbol, summed: Any) -> Symbol:
    reduced = None
    if x.shape is not None and y.shape is not None and len(x.shape) == len(y.shape):
        pairs = [(n, kept) for n, kept in zip(x.shape, y.shape, strict=True) if n != kept]
        reduced = fixed(tuple(n if kept == 1 else None for n, kept in pairs))
    if reduced is not None:
        n = max(math.prod(reduced), 1)
        return total(g, dy / n if n <= _EXACT_COUNT else dy * (1 / n), y, x, summed)
    count = g.op("Size", x) / g.op("Max", g.op("Size", y), 1)
    if x.dtype is not None and x.dtype.itemsize < 4:  # The count may be too large for the dtype.
        return total(g, dy * g.op("CastLike", 1 / g.op("Cast", count, to=TensorProto.FLOAT), x), y, x, summed)
    return total(g, dy / g.op("CastLike", count, x), y, x, summed)


@reduction("ReduceMax", "ReduceMin", "GlobalMaxPool")
def extreme(g: Backward, dy: Symbol, y: Symbol, x: Symbol, summed: Any) -> Symbol:
    """Elements that tie share the gradient."""
    wins = x == y
    return g.op("Where", wins, dy / summed(g.op("CastLike", wins, x)), 0)


@reduction("ReduceProd")
def product(g: Backward, dy: Symbol, y: Symbol, x: Symbol, summed: Any) -> Symbol:
    """The product of the others. Dividing by a zero would not give it, so zeros are left out and counted."""
    is_zero = x == 0
    factors, zeros = g.op("Where", is_zero, 1, x), g.op("CastLike", is_zero, x)
    others = g.again(factors, *g.inputs[1:], keepdims=1)[0] / factors
    return g.op("Where", summed(zeros) == zeros, dy * others, 0)


reduction("ReduceL1")(lambda g, dy, y, x, summed: dy * g.op("Sign", x))
reduction("ReduceL2")(lambda g, dy, y, x, summed: x * g.op("Where", y == 0, 0, dy / g.op("Where", y == 0, 1, y)))
reduction("ReduceSumSquare")(lambda g, dy, y, x, summed: x * (dy * 2))
reduction("ReduceLogSum")(lambda g, dy, y, x, summed: total(g, dy / summed(x), y, x, summed))
reduction("ReduceLogSumExp")(lambda g, dy, y, x, summed: dy * g.op("Exp", x - y))


@rule("CumSum")
def running_total(g: Backward, dy: Symbol, x: Symbol, axis: Symbol, *, exclusive: int = 0, reverse: int = 0) -> Symbol:
    return g.op("CumSum", dy, axis, exclusive=exclusive, reverse=not reverse)


@rule("Softmax", "LogSoftmax")
def softmax(g: Backward, dy: Symbol, x: Symbol, *, axis: int | None = None) -> Symbol:
    old, y = g.forward.version < 13, g.y
    axis = (1 if old else -1) if axis is None else axis
    # Before opset 13, all axes from `axis` on are taken together.
    if flat := old and axis != -1 and axis != len(x.shape or ()) - 1:
        dy, y, axis = g.op("Flatten", dy, axis=axis), g.op("Flatten", y, axis=axis), 1
    dx = y * (dy - g.sum(dy * y, [axis])) if g.forward.type == "Softmax" else dy - g.op("Exp", y) * g.sum(dy, [axis])
    return g.reshape(dx, x) if flat else dx


def _standardized(
    g: Backward, dz: Symbol, x: Symbol, axes: Sequence[int], epsilon: float, *, centered: bool = True
) -> tuple[Symbol, Symbol]:
    """x over its deviation, and the gradient of x from that of this quotient. Narrow floats use float32 for it."""
    narrow = x.dtype is not None and x.dtype.itemsize < 4
    dz, z = (g.op("Cast", v, to=TensorProto.FLOAT) if narrow else v for v in (dz, x))

    def average(v: Symbol) -> Symbol:
        return g.op("ReduceMean", v, g.ints(axes))

    z = z - average(z) if centered else z
    deviation = g.op("Sqrt", average(z * z) + epsilon)
    z = z / deviation
    dx = ((dz - average(dz) if centered else dz) - z * average(dz * z)) / deviation
    return (g.op("CastLike", z, x), g.op("CastLike", dx, x)) if narrow else (z, dx)


@rule("LayerNormalization", "RMSNormalization")
def layer_norm(
    g: Backward,
    dy: Symbol,
    x: Symbol,
    scale: Symbol,
    bias: Symbol | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Symbol | None]:
    axes = range(axis, 0 if axis < 0 else g.rank(x))
    z, dx = _standardized(g, dy * scale, x, axes, epsilon, centered=g.forward.type == "LayerNormalization")
    return [dx, g.unbroadcast(dy * z, scale), None if bias is None else g.unbroadcast(dy, bias)]


def per_channel(g: Backward, values: Symbol, x: Symbol) -> Symbol:
    return g.op("Unsqueeze", values, range(1, g.rank(x) - 1)) if g.rank(x) > 2 else values


def channel_sums(g: Backward, values: Symbol, x: Symbol) -> Symbol:
    return g.sum(values, [0, *range(2, g.rank(x))], keepdims=0)


@rule("InstanceNormalization")
def instance_norm(
    g: Backward, dy: Symbol, x: Symbol, scale: Symbol, bias: Symbol, *, epsilon: float = 1e-5
) -> list[Symbol]:
    z, dx = _standardized(g, dy * per_channel(g, scale, x), x, range(2, g.rank(x)), epsilon)
    return [dx, channel_sums(g, dy * z, x), channel_sums(g, dy, x)]


@rule("BatchNormalization")
def batch_norm(
    g: Backward,
    dy: Symbol,
    x: Symbol,
    scale: Symbol,
    bias: Symbol,
    center: Symbol,
    variance: Symbol,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Symbol | None]:
    if not spatial or len({v.dtype for v in (x, scale, variance)}) > 1:
        raise NotImplementedError("it must have one value for each channel, of the dtype of its input")
    by_bias = channel_sums(g, dy, x)
    if training_mode or (g.forward.version < 14 and any(g.forward.outputs[1:])):
        z, dx = _standardized(g, dy * per_channel(g, scale, x), x, [0, *range(2, g.rank(x))], epsilon)
        return [dx, channel_sums(g, dy * z, x), by_bias, None, None]
    spread = variance + epsilon
    deviation = g.op("Sqrt", spread)
    gain, by_scale = scale / deviation, channel_sums(g, dy * (x - per_channel(g, center, x)), x) / deviation
    return [dy * per_channel(g, gain, x), by_scale, by_bias, -by_bias * gain, by_scale * scale / (-2 * spread)]
