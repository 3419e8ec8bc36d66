"""Gradients of arithmetic and of activations. At a kink they take the value that torch takes."""

import math
from collections.abc import Callable
from typing import Any

from opstep.runtime.building.symbol import Symbol
from opstep.runtime.gradients.rule import Backward, rule, value_of

_UNARY: dict[str, Callable[[Backward, Symbol, Symbol], Symbol]] = {
    "Identity": lambda g, dy, x: dy,
    "Neg": lambda g, dy, x: -dy,
    "Abs": lambda g, dy, x: dy * g.op("Sign", x),
    "Sqrt": lambda g, dy, x: dy / (2 * g.y),
    "Reciprocal": lambda g, dy, x: -dy * g.y * g.y,
    "Exp": lambda g, dy, x: dy * g.y,
    "Log": lambda g, dy, x: dy / x,
    "Sin": lambda g, dy, x: dy * g.op("Cos", x),
    "Cos": lambda g, dy, x: -dy * g.op("Sin", x),
    "Tan": lambda g, dy, x: dy * (1 + g.y * g.y),
    "Asin": lambda g, dy, x: dy / g.op("Sqrt", 1 - x * x),
    "Acos": lambda g, dy, x: -dy / g.op("Sqrt", 1 - x * x),
    "Atan": lambda g, dy, x: dy / (1 + x * x),
    "Sinh": lambda g, dy, x: dy * g.op("Cosh", x),
    "Cosh": lambda g, dy, x: dy * g.op("Sinh", x),
    "Tanh": lambda g, dy, x: dy * (1 - g.y * g.y),
    "Asinh": lambda g, dy, x: dy / g.op("Sqrt", x * x + 1),
    "Acosh": lambda g, dy, x: dy / g.op("Sqrt", x * x - 1),
    "Atanh": lambda g, dy, x: dy / (1 - x * x),
    "Erf": lambda g, dy, x: dy * (g.op("Exp", -x * x) * (2 / math.sqrt(math.pi))),
    "Sigmoid": lambda g, dy, x: dy * (g.y * (1 - g.y)),
    "Relu": lambda g, dy, x: g.op("Where", g.y <= 0, 0, dy),
    "Softplus": lambda g, dy, x: dy * g.op("Sigmoid", x),
    "Softsign": lambda g, dy, x: dy / (1 + abs(x)) ** 2,
    "HardSwish": lambda g, dy, x: g.op("Where", x <= -3, 0, g.op("Where", x < 3, dy * (x / 3 + 0.5), dy)),
}
for _op_type, _function in _UNARY.items():
    rule(_op_type)(_function)


@rule("Add", "Sum")
def add(g: Backward, dy: Symbol, *terms: Symbol) -> list[Symbol]:
    return [g.unbroadcast(dy, term) for term in terms]


@rule("Mean")
def mean(g: Backward, dy: Symbol, *terms: Symbol) -> list[Symbol]:
    return add(g, dy / len(terms), *terms)


@rule("Sub")
def subtract(g: Backward, dy: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
    return [g.unbroadcast(dy, a), -g.unbroadcast(dy, b)]


@rule("Mul")
def multiply(g: Backward, dy: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
    return [g.unbroadcast(dy * b, a), g.unbroadcast(dy * a, b)]


@rule("Div")
def divide(g: Backward, dy: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
    share = dy / b
    return [g.unbroadcast(share, a), -g.unbroadcast(share * g.y, b)]


@rule("Pow")
def power(g: Backward, dy: Symbol, x: Symbol, exponent: Symbol) -> list[Symbol]:
    p = exponent if exponent.dtype == x.dtype else g.op("CastLike", exponent, x)
    known = value_of(exponent)
    # x ** 0 and 0 ** p are flat, where the formulas would multiply 0 by an infinity.
    lowered = p - 1 if known is not None and known.all() else g.op("Where", p == 0, 0, p - 1)
    logarithm = g.op("Log", g.op("Where", (x == 0) & (p >= 0), 1, x))
    by_exponent = g.unbroadcast(dy * g.y * logarithm, exponent)
    return [g.unbroadcast(dy * (p * x**lowered), x), by_exponent if p is exponent else cast(g, by_exponent, exponent)]


@rule("Max", "Min")
def extreme(g: Backward, dy: Symbol, *terms: Symbol) -> list[Symbol]:
    """Terms that tie share the gradient."""
    wins = [term == g.y for term in terms]
    share = dy / g.op("Sum", *(g.op("CastLike", win, dy) for win in wins))
    return [g.unbroadcast(g.op("Where", win, share, 0), term) for win, term in zip(wins, terms, strict=True)]


@rule("Where")
def where(g: Backward, dy: Symbol, condition: Symbol, a: Symbol, b: Symbol) -> list[Symbol | None]:
    return [None, g.unbroadcast(g.op("Where", condition, dy, 0), a), g.unbroadcast(g.op("Where", condition, 0, dy), b)]


@rule("Cast")
def cast(g: Backward, dy: Symbol, x: Symbol, **attrs: Any) -> Symbol:
    return g.op("CastLike", dy, x)


@rule("CastLike")
def cast_like(g: Backward, dy: Symbol, x: Symbol, like: Symbol, **attrs: Any) -> list[Symbol | None]:
    return [cast(g, dy, x), None]


@rule("Clip")
def clip(
    g: Backward, dy: Symbol, x: Symbol, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> list[Symbol | None]:
    low, high = (min, max) if g.forward.version < 11 else (low, high)
    by_low = by_high = None
    if high is not None:
        above = (x if low is None else g.op("Max", x, low)) > high
        by_high, dy = g.op("Where", above, dy, 0), g.op("Where", above, 0, dy)
    if low is not None:
        below = x < low
        by_low, dy = g.op("Where", below, dy, 0), g.op("Where", below, 0, dy)
    limits = [(by_low, low), (by_high, high)]
    return [
        dy,
        *(g.unbroadcast(d, limit) if d is not None and isinstance(limit, Symbol) else None for d, limit in limits),
    ]


@rule("LeakyRelu")
def leaky_relu(g: Backward, dy: Symbol, x: Symbol, *, alpha: Any = 0.01) -> Symbol:
    return g.op("Where", x > 0, dy, dy * alpha)


@rule("PRelu")
def prelu(g: Backward, dy: Symbol, x: Symbol, slope: Symbol) -> list[Symbol]:
    return [leaky_relu(g, dy, x, alpha=slope), g.unbroadcast(g.op("Where", x > 0, 0, dy * x), slope)]


@rule("ThresholdedRelu")
def thresholded_relu(g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return g.op("Where", x > alpha, dy, 0)


@rule("Elu")
def elu(g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return dy * g.op("Where", x > 0, 1, alpha * g.op("Exp", g.op("Min", x, 0)))


@rule("Selu")
def selu(
    g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Symbol:
    return elu(g, dy, x, alpha=alpha) * gamma


@rule("Celu")
def celu(g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return dy * g.op("Exp", g.op("Min", x, 0) / alpha)


@rule("HardSigmoid")
def hard_sigmoid(g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 0.2, beta: float = 0.5) -> Symbol:
    return g.op("Where", (g.y > 0) & (g.y < 1), dy * alpha, 0)


@rule("Swish")
def swish(g: Backward, dy: Symbol, x: Symbol, *, alpha: float = 1.0) -> Symbol:
    gate = g.op("Sigmoid", x * alpha)
    return dy * (gate + alpha * g.y * (1 - gate))


@rule("Mish")
def mish(g: Backward, dy: Symbol, x: Symbol) -> Symbol:
    gate = g.op("Tanh", g.op("Softplus", x))
    return dy * (gate + x * g.op("Sigmoid", x) * (1 - gate * gate))


@rule("Gelu")
def gelu(g: Backward, dy: Symbol, x: Symbol, *, approximate: str = "none") -> Symbol:
    square, scale = x * x, math.sqrt(2 / math.pi)
    if approximate == "tanh":
        gate = g.op("Tanh", scale * x * (1 + 0.044715 * square))
        slope = (1 - gate * gate) * (scale + scale * 3 * 0.044715 * square)
    else:
        gate, slope = g.op("Erf", x * math.sqrt(0.5)), scale * g.op("Exp", -0.5 * square)
    return dy * (0.5 * (1 + gate + x * slope))


@rule("Dropout")
def dropout(g: Backward, dy: Symbol, x: Symbol, share: Any = None, training: Any = None, **attrs: Any) -> Symbol:
    if training is None or ((known := value_of(training)) is not None and not known):
        return dy
    if len(g.outputs) < 2 or g.outputs[1] is None:
        raise NotImplementedError("in training mode it must give its mask, as a second output")
    kept = 1 - g.op("CastLike", 0.5 if share is None else share, x)
    return g.op("Where", g.outputs[1], dy / g.op("Where", training, kept, 1), 0)
