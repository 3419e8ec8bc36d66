"""Arithmetic, comparisons and activations."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import activations, elementwise
from opstep.runtime.dialects.paddle.element_types import element_code
from opstep.runtime.dialects.paddle.kernels.declare import named_dtype, number, onnx_kernel, op
from opstep.runtime.ops.declarations import ACTIVATION, CAST, COMPARISON, ELEMENTWISE, NEUTRAL, Semantics, same_axis
from opstep.runtime.ops.failures import SizeMismatch, WrongDtype
from opstep.runtime.primitives.arrays import astype, beside, choose, dtype_of, namespace, size
from opstep.runtime.primitives.conversion import convert
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import FLOATS, INTS, DType, dtype_name
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import Value, lod_of

_POLE = ELEMENTWISE.but(pole=True)
_SUM = ELEMENTWISE.but(adds=True)
_DIVISION = ELEMENTWISE.but(divides=True, roles={"divisor": ("Y", "y")})

_UNARY: list[tuple[str, Semantics, Callable[[Array], Array]]] = [
    *[(name.lower(), ELEMENTWISE, onnx_kernel(name)) for name in ("Abs", "Ceil", "Floor", "Sqrt", "Exp", "Sin", "Cos")],
    *[(name.lower(), ACTIVATION, onnx_kernel(name)) for name in ("Tanh", "Erf", "Relu", "Sigmoid")],
    *[(name.lower(), _POLE, onnx_kernel(name)) for name in ("Reciprocal", "Log")],
    ("rsqrt", _POLE, lambda x: 1 / namespace(x).sqrt(x)),
    ("square", ELEMENTWISE, lambda x: x * x),
    ("silu", ACTIVATION, lambda x: activations.swish(x)),
    ("bitwise_not", ELEMENTWISE, onnx_kernel("BitwiseNot")),
    ("logical_not", ELEMENTWISE, onnx_kernel("Not")),
]
for _name, _meaning, _function in _UNARY:
    op(f"paddle.{_name}(X)", f"pd_op.{_name}(x)", means=_meaning)(_function)


def same_dtype(x: Array, y: Array) -> None:
    if x.dtype != y.dtype:
        dtypes = [dtype_of(x), dtype_of(y)]
        raise WrongDtype(f"operands must have the same dtype, got {' and '.join(map(dtype_name, dtypes))}", dtypes)


def _aligned(small: Array, rank: int, axis: int) -> Array:
    """With `axis`, the operand of lower rank lines up from that axis of the other, and not from the end."""
    sizes = list(small.shape)
    while axis + len(sizes) > rank and sizes[-1:] == [1]:
        sizes.pop()
    if axis < 0 or axis + len(sizes) > rank:
        raise SizeMismatch(f"shape {list(small.shape)} does not fit in rank {rank} from axis {axis} on", [])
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


for _legacy, _name, _meaning, _operation in [
    ("elementwise_add", "add", _SUM, onnx_kernel("Add")),
    ("elementwise_sub", "subtract", _SUM, onnx_kernel("Sub")),
    ("elementwise_mul", "multiply", ELEMENTWISE, onnx_kernel("Mul")),
    ("elementwise_div", "divide", _DIVISION.but(pole=True), elementwise.divide),
    ("elementwise_max", "maximum", ELEMENTWISE, onnx_kernel("Max")),
    ("elementwise_min", "minimum", ELEMENTWISE, onnx_kernel("Min")),
    ("elementwise_pow", "elementwise_pow", _POLE, elementwise.power),
    ("elementwise_mod", "remainder", _DIVISION, elementwise.modulo),
    ("elementwise_floordiv", "floor_divide", _DIVISION, _floor_divide),
    ("equal", "equal", COMPARISON, onnx_kernel("Equal")),
    ("not_equal", "not_equal", COMPARISON, lambda x, y: ~onnx_kernel("Equal")(x, y)),
    ("less_than", "less_than", COMPARISON, onnx_kernel("Less")),
    ("less_equal", "less_equal", COMPARISON, onnx_kernel("LessOrEqual")),
    ("greater_than", "greater_than", COMPARISON, onnx_kernel("Greater")),
    ("greater_equal", "greater_equal", COMPARISON, onnx_kernel("GreaterOrEqual")),
    ("logical_and", "logical_and", ELEMENTWISE, lambda x, y: onnx_kernel("And")(astype(x, bool), astype(y, bool))),
    ("bitwise_and", "bitwise_and", ELEMENTWISE, onnx_kernel("BitwiseAnd")),
    ("bitwise_or", "bitwise_or", ELEMENTWISE, onnx_kernel("BitwiseOr")),
    ("logical_or", "logical_or", ELEMENTWISE, lambda x, y: onnx_kernel("Or")(astype(x, bool), astype(y, bool))),
]:
    _meaning = _meaning.but(roles={"broadcast_axis": "axis"})
    op(f"paddle.{_legacy}(X, Y)", f"pd_op.{_name}(x, y)", means=_meaning, lod=_either_lod)(_binary(_operation))


@op("paddle.sum(X*)", means=_SUM)
@op("pd_op.add_n(inputs)", means=NEUTRAL)  # Its one operand is a list, which has no elements to pair.
def add_n(terms: list[Array]) -> Array:
    return functools.reduce(_binary(onnx_kernel("Add")), terms)


@op(
    "paddle.where(Condition, X, Y)",
    "pd_op.where(condition, x, y)",
    means=ELEMENTWISE.but(
        selects=True, roles={"condition": ("Condition", "condition"), "if_true": ("X", "x"), "if_false": ("Y", "y")}
    ),
    raw=True,
)
def where(condition: Array, x: Array, y: Array) -> Array:
    same_dtype(x, y)
    return elementwise.where(condition, x, y)


@op("paddle.scale(X, ScaleTensor?)", "pd_op.scale(x, scale)", means=ELEMENTWISE, host_inputs=("given",))
def scale(x: Array, given: Any = None, *, scale: float = 1, bias: float = 0, bias_after_scale: bool = True) -> Array:
    factor, dtype = number(given, scale), dtype_of(x)
    if factor == 1 and bias == 0:
        return x
    if dtype not in FLOATS:  # Paddle converts both numbers to the tensor's type first.
        factor, bias = int(factor), int(bias)
    if not bias_after_scale:
        return astype((x + bias) * factor, dtype)
    return astype(x * factor + bias if bias else x * factor, dtype)


@op("paddle.increment(X)", means=ELEMENTWISE)
def increment(x: Array, *, step: float = 1) -> Array:
    return scale(x, bias=step)


@op("pd_op.increment(x)", means=ELEMENTWISE)
def increment_by_value(x: Array, *, value: float = 1) -> Array:
    return scale(x, bias=value)


@op("paddle.pow(X, FactorTensor?)", means=_POLE, host_inputs=("given",))
def power(x: Array, given: Any = None, *, factor: float = 1) -> Array:
    exponent = number(given, factor)
    if dtype_of(x) in INTS:
        return x ** int(exponent)
    return elementwise.power(x, beside(x, np.array(exponent, dtype_of(x))))


@op("pd_op.pow(x)", means=_POLE)
def power_of_y(x: Array, *, y: float = 1) -> Array:
    return power(x, factor=y)


def _cast_by(attribute: str, spell: Callable[[DType], int | str]) -> Semantics:
    """The meaning of a cast whose target is in this attribute."""
    return CAST.but(
        roles={"dtype": attribute},
        result_dtype=lambda cast: named_dtype(cast.attrs[attribute]),
        with_result_dtype=lambda cast, dtype: replace(
            cast, attrs=MappingProxyType({**cast.attrs, attribute: spell(dtype)})
        ),
    )


@op("paddle.cast(X)", means=_cast_by("out_dtype", element_code), raw=True)
def cast(x: Array, *, out_dtype: int, in_dtype: int = -1) -> Array:
    return convert(x, named_dtype(out_dtype))


@op("pd_op.cast(x)", means=_cast_by("dtype", lambda dtype: dtype.name), raw=True)
def cast_to(x: Array, *, dtype: str) -> Array:
    return convert(x, named_dtype(dtype))


@op("paddle.clip(X, Min?, Max?)", "pd_op.clip(x, min, max)", means=ACTIVATION, host_inputs=("low", "high"))
def clip(x: Array, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Array:
    bounds = [number(low, min), number(high, max)]
    if dtype_of(x) in INTS:
        limits = namespace(x).iinfo(x.dtype)
        bounds = [int(sorted([limits.min, bound, limits.max])[1]) for bound in bounds]
    return activations.clip_by_attributes(x, min=bounds[0], max=bounds[1])


@op("paddle.relu6(X)", "pd_op.relu6(x)", means=ACTIVATION)
def relu6(x: Array, *, threshold: float = 6) -> Array:
    return activations.clip_by_attributes(x, min=0, max=threshold)


@op("paddle.leaky_relu(X)", means=ACTIVATION)
def leaky_relu(x: Array, *, alpha: float = 0.02) -> Array:
    return activations.leaky_relu(x, alpha=alpha)


@op("pd_op.leaky_relu(x)", means=ACTIVATION)
def leaky_relu_by_slope(x: Array, *, negative_slope: float = 0.02) -> Array:
    return activations.leaky_relu(x, alpha=negative_slope)


@op("paddle.prelu(X, Alpha)", "pd_op.prelu(x, alpha)", means=Semantics(family="activation", source_axis=same_axis))
def prelu(x: Array, alpha: Array, *, mode: str = "all", data_format: str = "NCHW") -> Array:
    if choose("mode", mode, ("all", "channel", "element")) != "element":
        channels_first = mode == "channel" and data_format != "NHWC"
        alpha = alpha.reshape((size(alpha), *[1] * (x.ndim - 2 if channels_first else 0)))
    return activations.prelu(x, alpha)


@op("paddle.hard_sigmoid(X)", "pd_op.hardsigmoid(x)", means=ACTIVATION)
def hard_sigmoid(x: Array, *, slope: float = 0.2, offset: float = 0.5) -> Array:
    return activations.hard_sigmoid(x, alpha=slope, beta=offset)


@op("paddle.hard_swish(X)", "pd_op.hardswish(x)", means=ACTIVATION)
def hard_swish(x: Array, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Array:
    if (threshold, scale, offset) == (6, 6, 3):
        return activations.hard_swish(x)
    return x * relu6(x + offset, threshold=threshold) / scale


@op("paddle.swish(X)", "pd_op.swish(x)", means=ACTIVATION)
def swish(x: Array, *, beta: float = 1) -> Array:
    return activations.swish(x, alpha=beta)


@op("paddle.softplus(X)", "pd_op.softplus(x)", means=ACTIVATION)
def softplus(x: Array, *, beta: float = 1, threshold: float = 20) -> Array:
    return namespace(x).where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


@op("paddle.mish(X)", means=ACTIVATION)
def mish(x: Array, *, threshold: float = 20) -> Array:
    return x * namespace(x).tanh(softplus(x, threshold=threshold))


@op("pd_op.mish(x)", means=ACTIVATION)
def mish_by_lambda(x: Array, **attributes: float) -> Array:
    # PIR calls the threshold "lambda", which cannot be the name of a parameter.
    for name in attributes:
        choose("the attribute", name, ("lambda",))
    return mish(x, threshold=attributes.get("lambda", 20))


@op("paddle.gelu(X)", "pd_op.gelu(x)", means=ACTIVATION)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    return activations.gelu(x, approximate="tanh" if approximate else "none")


@op("paddle.dropout(X, Seed?)", means=Semantics(source_axis=same_axis))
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


@op("pd_op.dropout(x, seed_tensor?, p?)", means=Semantics(source_axis=same_axis), host_inputs=("share",))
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
