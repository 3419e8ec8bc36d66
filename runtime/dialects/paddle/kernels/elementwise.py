"""Arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from opstep.runtime.dialects.onnx.kernels import activations, elementwise
from opstep.runtime.dialects.paddle.kernels.declare import named_dtype, number, onnx_kernel, op
from opstep.runtime.primitives.arrays import astype, choose, dtype_of, namespace, size
from opstep.runtime.primitives.conversion import convert
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import FLOATS, INTS, dtype_name
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import Value, lod_of

for _name, _function in {
    **{name.lower(): onnx_kernel(name) for name in ("Abs", "Ceil", "Floor", "Sqrt", "Reciprocal", "Exp", "Log")},
    **{name.lower(): onnx_kernel(name) for name in ("Sin", "Cos", "Tanh", "Erf", "Relu", "Sigmoid")},
    "rsqrt": lambda x: 1 / namespace(x).sqrt(x),
    "square": lambda x: x * x,
    "silu": lambda x: activations.swish(x),
    "logical_not": onnx_kernel("Not"),
}.items():
    op(f"paddle.{_name}(X)", f"pd_op.{_name}(x)")(_function)


def same_dtype(x: Array, y: Array) -> None:
    if x.dtype != y.dtype:
        names = " and ".join(dtype_name(dtype_of(operand)) for operand in (x, y))
        raise ValueError(f"operands must have the same dtype, got {names}")


def _aligned(small: Array, rank: int, axis: int) -> Array:
    """With `axis`, the operand of lower rank lines up from that axis of the other, and not from the end."""
    sizes = list(small.shape)
    while axis + len(sizes) > rank and sizes[-1:] == [1]:
        sizes.pop()
    if axis < 0 or axis + len(sizes) > rank:
        raise ValueError(f"shape {list(small.shape)} does not fit in rank {rank} from axis {axis} on")
    return small.reshape((*sizes, *[1] * (rank - axis - len(sizes))))


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def binary(x: Array, y: Array, *, axis: int = -1) -> Array:
        same_dtype(x, y)
        if axis != -1 and x.ndim != y.ndim:
            x, y = (x, _aligned(y, x.ndim, axis)) if x.ndim > y.ndim else (_aligned(x, y.ndim, axis), y)
        return function(x, y)

    return binary


def _either_lod(attrs: Mapping[str, Any], x: Value, y: Value) -> Lod:
    return lod_of(x) or lod_of(y)


def _floor_divide(x: Array, y: Array) -> Array:
    return (x - elementwise.modulo(x, y)) // y


for _legacy, _name, _operation in [
    ("elementwise_add", "add", onnx_kernel("Add")),
    ("elementwise_sub", "subtract", onnx_kernel("Sub")),
    ("elementwise_mul", "multiply", onnx_kernel("Mul")),
    ("elementwise_div", "divide", elementwise.divide),
    ("elementwise_max", "maximum", onnx_kernel("Max")),
    ("elementwise_min", "minimum", onnx_kernel("Min")),
    ("elementwise_pow", "elementwise_pow", elementwise.power),
    ("elementwise_mod", "remainder", elementwise.modulo),
    ("elementwise_floordiv", "floor_divide", _floor_divide),
    ("equal", "equal", onnx_kernel("Equal")),
    ("not_equal", "not_equal", lambda x, y: ~onnx_kernel("Equal")(x, y)),
    ("less_than", "less_than", onnx_kernel("Less")),
    ("less_equal", "less_equal", onnx_kernel("LessOrEqual")),
    ("greater_than", "greater_than", onnx_kernel("Greater")),
    ("greater_equal", "greater_equal", onnx_kernel("GreaterOrEqual")),
    ("logical_and", "logical_and", lambda x, y: onnx_kernel("And")(astype(x, bool), astype(y, bool))),
    ("logical_or", "logical_or", lambda x, y: onnx_kernel("Or")(astype(x, bool), astype(y, bool))),
]:
    op(f"paddle.{_legacy}(X, Y)", f"pd_op.{_name}(x, y)", lod=_either_lod)(_binary(_operation))


@op("paddle.sum(X*)", "pd_op.add_n(inputs)")
def add_n(terms: list[Array]) -> Array:
    return functools.reduce(_binary(onnx_kernel("Add")), terms)


@op("paddle.where(Condition, X, Y)", "pd_op.where(condition, x, y)", raw=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    same_dtype(x, y)
    return elementwise.where(condition, x, y)


@op("paddle.scale(X, ScaleTensor?)", "pd_op.scale(x, scale)", host_inputs=("given",))
def scale(x: Array, given: Any = None, *, scale: float = 1, bias: float = 0, bias_after_scale: bool = True) -> Array:
    factor, dtype = number(given, scale), dtype_of(x)
    if factor == 1 and bias == 0:
        return x
    if dtype not in FLOATS:  # Paddle converts both numbers to the tensor's type first.
        factor, bias = int(factor), int(bias)
    if not bias_after_scale:
        return astype((x + bias) * factor, dtype)
    return astype(x * factor + bias if bias else x * factor, dtype)


@op("paddle.increment(X)")
def increment(x: Array, *, step: float = 1) -> Array:
    return scale(x, bias=step)


@op("pd_op.increment(x)")
def increment_by_value(x: Array, *, value: float = 1) -> Array:
    return scale(x, bias=value)


@op("paddle.pow(X, FactorTensor?)", host_inputs=("given",))
def power(x: Array, given: Any = None, *, factor: float = 1) -> Array:
    exponent = number(given, factor)
    return x ** (int(exponent) if dtype_of(x) in INTS else exponent)


@op("pd_op.pow(x)")
def power_of_y(x: Array, *, y: float = 1) -> Array:
    return power(x, factor=y)


@op("paddle.cast(X)", raw=True)
def cast(x: Array, *, out_dtype: int, in_dtype: int = -1) -> Array:
    return convert(x, named_dtype(out_dtype))


@op("pd_op.cast(x)", raw=True)
def cast_to(x: Array, *, dtype: str) -> Array:
    return convert(x, named_dtype(dtype))


@op("paddle.clip(X, Min?, Max?)", "pd_op.clip(x, min, max)", host_inputs=("low", "high"))
def clip(x: Array, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Array:
    bounds = [number(low, min), number(high, max)]
    if dtype_of(x) in INTS:
        limits = namespace(x).iinfo(x.dtype)
        bounds = [int(sorted([limits.min, bound, limits.max])[1]) for bound in bounds]
    return activations.clip_by_attributes(x, min=bounds[0], max=bounds[1])


@op("paddle.relu6(X)", "pd_op.relu6(x)")
def relu6(x: Array, *, threshold: float = 6) -> Array:
    return activations.clip_by_attributes(x, min=0, max=threshold)


@op("paddle.leaky_relu(X)")
def leaky_relu(x: Array, *, alpha: float = 0.02) -> Array:
    return activations.leaky_relu(x, alpha=alpha)


@op("pd_op.leaky_relu(x)")
def leaky_relu_by_slope(x: Array, *, negative_slope: float = 0.02) -> Array:
    return activations.leaky_relu(x, alpha=negative_slope)


@op("paddle.prelu(X, Alpha)", "pd_op.prelu(x, alpha)")
def prelu(x: Array, alpha: Array, *, mode: str = "all", data_format: str = "NCHW") -> Array:
    if choose("mode", mode, ("all", "channel", "element")) != "element":
        channels_first = mode == "channel" and data_format != "NHWC"
        alpha = alpha.reshape((size(alpha), *[1] * (x.ndim - 2 if channels_first else 0)))
    return activations.prelu(x, alpha)


@op("paddle.hard_sigmoid(X)", "pd_op.hardsigmoid(x)")
def hard_sigmoid(x: Array, *, slope: float = 0.2, offset: float = 0.5) -> Array:
    return activations.hard_sigmoid(x, alpha=slope, beta=offset)


@op("paddle.hard_swish(X)", "pd_op.hardswish(x)")
def hard_swish(x: Array, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Array:
    if (threshold, scale, offset) == (6, 6, 3):
        return activations.hard_swish(x)
    return x * relu6(x + offset, threshold=threshold) / scale


@op("paddle.swish(X)", "pd_op.swish(x)")
def swish(x: Array, *, beta: float = 1) -> Array:
    return activations.swish(x, alpha=beta)


@op("paddle.gelu(X)", "pd_op.gelu(x)")
def gelu(x: Array, *, approximate: bool = False) -> Array:
    return activations.gelu(x, approximate="tanh" if approximate else "none")


@op("paddle.dropout(X, Seed?)")
def dropout(
    x: Array,
    seed_tensor: Array = None,
    *,
    dropout_prob: float = 0.5,
    dropout_implementation: str = "downgrade_in_infer",
    is_test: bool = False,
    seed: int = 0,
    fix_seed: bool = False,
) -> Array:
    if not is_test and dropout_prob:
        raise NotImplementedError("dropout in training mode is not implemented. Call eval() before exporting")
    modes = {"upscale_in_train": 1, "downgrade_in_infer": 1 - dropout_prob, "downscale_in_infer": 1 - dropout_prob}
    return scale(x, scale=choose("the mode", dropout_implementation, modes))


@op("pd_op.dropout(x, seed_tensor?, p?)", host_inputs=("share",))
def dropout_by_mode(
    x: Array,
    seed_tensor: Array = None,
    share: Any = None,
    *,
    p: float = 0.5,
    mode: str = "downgrade_in_infer",
    is_test: bool = False,
    seed: int = 0,
    fix_seed: bool = False,
) -> Array:
    return dropout(x, dropout_prob=number(share, p), dropout_implementation=mode, is_test=is_test)
