"""Arithmetic, comparisons, logic and bits, element by element."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from opstep.runtime.ops.declarations import ACTIVATION, COMPARISON, ELEMENTWISE
from opstep.runtime.ops.failures import DivisionByZero
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import (
    any_true,
    astype,
    broadcast_shape,
    check_broadcast,
    check_fits,
    choose,
    dtype_of,
    first_true,
    is_host,
    library,
    namespace,
    readable,
)
from opstep.runtime.primitives.buffers import room
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import INTS


def _unary(name: str) -> Callable[[Array], Array]:
    def unary(x: Array) -> Array:
        return getattr(namespace(x), name)(x)

    return unary


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def binary(a: Array, b: Array) -> Array:
        check_broadcast(a, b)
        return function(a, b)

    return binary


def _arithmetic(function: Callable[[Array, Array], Array], name: str) -> Callable[[Array, Array], Array]:
    def arithmetic(a: Array, b: Array) -> Array:
        out = room(a, check_broadcast(a, b))
        return function(a, b) if out is None or a.dtype != b.dtype else getattr(library(a), name)(a, b, out=out)

    return arithmetic


def _fold(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    checked = _binary(function)

    def fold(first: Array, *rest: Array) -> Array:
        return functools.reduce(checked, rest, first)

    return fold


for _op_type in (
    *("Abs", "Ceil", "Floor", "Round", "Sqrt", "Exp", "Expm1"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh"),
):
    kernel(_op_type, ELEMENTWISE)(_unary(_op_type.lower()))

for _op_type in ("Reciprocal", "Log", "Log1p", "Atanh"):
    kernel(_op_type, ELEMENTWISE.but(pole=True))(_unary(_op_type.lower()))

kernel("Tanh", ACTIVATION)(_unary("tanh"))
kernel("IsNaN", ELEMENTWISE.but(tests_finite=True))(_unary("isnan"))
kernel("Neg", ELEMENTWISE)(_unary("negative"))
kernel("Not", ELEMENTWISE)(_unary("logical_not"))
kernel("BitwiseNot", ELEMENTWISE)(_unary("bitwise_invert"))

kernel("Add", ELEMENTWISE.but(adds=True), since=7)(_arithmetic(operator.add, "add"))
kernel("Sub", ELEMENTWISE.but(adds=True), since=7)(_arithmetic(operator.sub, "subtract"))
multiply = kernel("Mul", ELEMENTWISE, since=7)(_arithmetic(operator.mul, "multiply"))
_divide = _arithmetic(operator.truediv, "divide")

for _op_type, _function in {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}.items():
    kernel(_op_type, COMPARISON, since=7)(_binary(_function))

for _op_type, _function in {
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}.items():
    kernel(_op_type, ELEMENTWISE, since=7)(_binary(_function))

kernel("Max", ELEMENTWISE)(_fold(lambda a, b: namespace(a).maximum(a, b)))
kernel("Min", ELEMENTWISE)(_fold(lambda a, b: namespace(a).minimum(a, b)))
add_all = kernel("Sum", ELEMENTWISE.but(adds=True))(_fold(operator.add))


@kernel("Mean", ELEMENTWISE)
def mean(*terms: Array) -> Array:
    return add_all(*terms) / len(terms)


@kernel("Sign", ELEMENTWISE.but(decides=True))
def sign(x: Array) -> Array:
    if is_host(x):
        return np.sign(x)
    return namespace(x).where(x.isnan(), x, x.sign())  # torch's sign of NaN is 0.


@kernel("IsInf", ELEMENTWISE.but(tests_finite=True))
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    found = namespace(x).isinf(x)
    if not detect_negative:
        found = found & (x > 0)
    return found if detect_positive else found & (x < 0)


@kernel("Div", ELEMENTWISE.but(divides=True, pole=True, roles={"divisor": 1}), since=7)
def divide(a: Array, b: Array) -> Array:
    if dtype_of(a) not in INTS:
        return _divide(a, b)
    check_broadcast(a, b)
    return (a - _remainder(a, b, "fmod")) // b  # Integers round toward zero.


@kernel("Mod", ELEMENTWISE.but(divides=True, roles={"divisor": 1}))
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    check_broadcast(a, b)
    return _remainder(a, b, choose("fmod", fmod, {0: "remainder", 1: "fmod"}))


def _remainder(a: Array, b: Array, name: str) -> Array:
    xp = namespace(a)
    if dtype_of(a) in INTS:
        if 0 not in a.shape and any_true(b == 0):
            zero = first_true(b == 0)
            message = f"integers cannot be divided by zero, and the divisor is 0 at {zero}"
            raise DivisionByZero(message, tuple(zero), tuple(b.shape))
        return getattr(xp, name)(a, b)
    result = getattr(xp, name)(a, b)
    return result if name == "fmod" else xp.copysign(result, b)  # Libraries differ on the sign of a zero.


@kernel("Pow", ELEMENTWISE.but(pole=True), since=7)
def power(x: Array, y: Array) -> Array:
    check_broadcast(x, y)
    base, exponent = dtype_of(x), dtype_of(y)
    if base in INTS and exponent in INTS:
        return _integer_power(x, astype(y, "int64"))
    if is_host(known := readable(y)) and known.size == 1 and y.ndim <= x.ndim and known.item() in (2, 3):
        # Layer norms and GELUs. Multiplying is many times faster than the general power.
        square = multiply(x, x)
        return square if known.item() == 2 else multiply(square, x)
    if base == exponent:
        return _real_power(x, y)
    return astype(_real_power(astype(x, "float64"), astype(y, "float64")), base)


def _real_power(x: Array, y: Array) -> Array:
    result = namespace(x).pow(x, y)
    if is_host(x) and (halves := y == 0.5).any():
        # NumPy may take a square root, which gives NaN for -inf and keeps the sign of -0. The power gives inf and 0.
        return np.where(halves & ((x == -np.inf) | (x == 0)), np.abs(x), result)
    return result


def _integer_power(x: Array, y: Array) -> Array:
    xp = namespace(x)
    wide = astype(x, "int64")
    # A negative power truncates to 0, unless the base is 1 or -1, where only its parity matters.
    result = xp.pow(wide, xp.where(y < 0, y & 1, y))
    return astype(result * ((y >= 0) | (xp.abs(wide) == 1)), dtype_of(x))


@kernel("BitShift", ELEMENTWISE)
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    check_broadcast(x, y)
    xp, dtype = namespace(x), dtype_of(x)
    shift = choose("direction", direction, {"LEFT": operator.lshift, "RIGHT": operator.rshift})
    last = 8 * dtype.itemsize - 1
    valid = (y >= 0) & (y <= last)
    emptied = x >> last if direction == "RIGHT" and dtype.kind == "i" else xp.zeros_like(x)
    return xp.where(valid, shift(x, y * valid), emptied)


@kernel("Where", ELEMENTWISE.but(selects=True, roles={"condition": 0, "if_true": 1, "if_false": 2}), raw=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    check_fits(x, broadcast_shape(condition.shape, broadcast_shape(x.shape, y.shape)))
    return library(x).where(condition, x, y)
