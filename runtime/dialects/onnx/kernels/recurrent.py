"""RNN, GRU and LSTM: three cells under one loop over time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.failures import SizeMismatch, differing
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import beside, choose, full, namespace
from opstep.runtime.values.device import Array, HostArray

Activation = Callable[[Array], Array]
Cell = Callable[[int, Array, Sequence[Array], Sequence[Activation]], Sequence[Array]]
"""(direction, this step's input times W plus its bias, states, activations) gives the next states, hidden first."""

DEPTH = 128
"""How many of an input's features one product takes."""


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda xp, x: xp.clip(x, 0, None), ()),
    "tanh": (lambda xp, x: xp.tanh(x), ()),
    "sigmoid": (_sigmoid, ()),
    "affine": (lambda xp, x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda xp, x, alpha: xp.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda xp, x, alpha: xp.where(x < alpha, xp.zeros_like(x), x), (1.0,)),
    "scaledtanh": (lambda xp, x, alpha, beta: alpha * xp.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda xp, x, alpha, beta: xp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda xp, x, alpha: xp.where(x < 0, alpha * xp.expm1(x), x), (1.0,)),
    "softsign": (lambda xp, x: x / (1 + xp.abs(x)), ()),
    "softplus": (lambda xp, x: xp.logaddexp(x, xp.zeros_like(x)), ()),
}
"""Each function, with the defaults of the alpha and beta that it takes."""


def _activations(xp: Any, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only a function that takes an alpha or a beta uses one up."""
    supplies = (iter(alphas), iter(betas))

    def bind(name: str) -> Activation:
        function, defaults = choose("activations", name.lower(), ACTIVATIONS)
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        return lambda x: function(xp, x, *parameters)

    return [bind(name) for name in names]


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else namespace(x).clip(x, -clip, clip)


def _expect(name: str, value: Array | None, *shape: int) -> None:
    if value is not None and tuple(value.shape) != shape:
        message = f"{name} must have the shape {list(shape)}, not {list(value.shape)}"
        raise SizeMismatch(message, differing(value.shape, shape))


def _recur(
    cell: Cell,
    gates: int,
    defaults: Sequence[str],
    operands: tuple[Array, Array, Array, Array | None],
    lengths: HostArray | None,
    initial: Sequence[Array | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    """Every step's hidden state, then each final state."""
    x, w, r, bias = operands
    xp = namespace(x)
    ways = choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError("X and R must have rank 3")
    if layout:
        x, *initial = (None if v is None else xp.moveaxis(v, 0, 1) for v in (x, *initial))
    (steps, batch, width), hidden = x.shape, hidden_size or r.shape[2]
    each = len(defaults)
    _expect("W", w, ways, gates * hidden, width)
    _expect("R", r, ways, gates * hidden, hidden)
    _expect("B", bias, ways, 2 * gates * hidden)
    _expect("sequence_lens", lengths, batch)
    for state in initial:
        _expect("an initial state", state, ways, batch, hidden)
    functions = _activations(xp, activations or [*defaults] * ways, activation_alpha, activation_beta)
    if len(functions) < each * ways:
        raise ValueError(f"{each * ways} activations are needed, not {len(functions)}")
    alive = _alive(x, lengths)
    zero, y = full(x, (batch, hidden), 0), full(x, (steps, ways, batch, hidden), 0)
    finals = []
    for way in range(ways):
        projected = _project(x.reshape(steps * batch, width), w[way]).reshape(steps, batch, gates * hidden)
        if bias is not None:
            projected += bias[way, : gates * hidden]
        states = [zero if state is None else state[way] for state in initial]
        for t in reversed(range(steps)) if way or direction == "reverse" else range(steps):
            new = cell(way, projected[t], states, functions[way * each : (way + 1) * each])
            if alive is None:
                states, y[t, way] = list(new), new[0]
            else:
                states = [xp.where(alive[t], after, before) for after, before in zip(new, states, strict=True)]
                y[t, way] = xp.where(alive[t], new[0], zero)
        finals.append(states)
    last = [xp.stack(states, axis=1 if layout else 0) for states in zip(*finals, strict=True)]
    return (xp.moveaxis(y, 2, 0) if layout else y), *last


def _project(x: Array, w: Array) -> Array:
    """`x @ w.T` in short sums. BLAS rounds more in a long one, and the recurrence carries that from step to step."""
    y = x[:, :DEPTH] @ w[:, :DEPTH].mT
    for start in range(DEPTH, x.shape[1], DEPTH):
        y += x[:, start : start + DEPTH] @ w[:, start : start + DEPTH].mT
    return y


def _alive(x: Array, lengths: HostArray | None) -> Array | None:
    """[steps, batch, 1]: whether each sequence has that step. None when all have all."""
    steps = x.shape[0]
    if lengths is None or (lengths == steps).all():
        return None
    if lengths.min() < 0 or lengths.max() > steps:
        raise ValueError(f"sequence_lens must be from 0 to {steps}, not {lengths.tolist()}")
    return beside(x, (np.arange(steps)[:, None] < lengths)[..., None])


def _recurrence(h: Array, r: Array, bias: Array | None, way: int, rows: slice = slice(None)) -> Array:
    """The hidden state's share of the gates in `rows`."""
    y = h @ r[way, rows].mT
    if bias is not None:
        y += bias[way, r.shape[1] :][rows]
    return y


@kernel("RNN", Semantics(family="layer", roles={"weights": 1, "bias": 3}), since=7, host_inputs=("lengths",))
@forwards_to(_recur)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: HostArray | None = None,
    initial_h: Array | None = None,
    *,
    clip: float | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(way: int, given: Array, states: Sequence[Array], functions: Sequence[Activation]) -> Sequence[Array]:
        return [functions[0](_clipped(given + _recurrence(states[0], r, bias, way), clip))]

    return _recur(cell, 1, ["Tanh"], (x, w, r, bias), lengths, [initial_h], **attributes)


@kernel("GRU", Semantics(family="layer", roles={"weights": 1, "bias": 3}), since=7, host_inputs=("lengths",))
@forwards_to(_recur)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: HostArray | None = None,
    initial_h: Array | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(way: int, given: Array, states: Sequence[Array], functions: Sequence[Activation]) -> Sequence[Array]:
        (h,), (f, g), n = states, functions, r.shape[2]
        gates = f(_clipped(given[:, : 2 * n] + _recurrence(h, r, bias, way, slice(2 * n)), clip))
        update, reset, rest = gates[:, :n], gates[:, n:], slice(2 * n, None)
        if linear_before_reset:
            past = reset * _recurrence(h, r, bias, way, rest)
        else:
            past = _recurrence(reset * h, r, bias, way, rest)
        return [(1 - update) * g(_clipped(given[:, rest] + past, clip)) + update * h]

    return _recur(cell, 3, ["Sigmoid", "Tanh"], (x, w, r, bias), lengths, [initial_h], **attributes)


@kernel("LSTM", Semantics(family="layer", roles={"weights": 1, "bias": 3}), since=7, host_inputs=("lengths",))
@forwards_to(_recur)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: HostArray | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(way: int, given: Array, states: Sequence[Array], functions: Sequence[Activation]) -> Sequence[Array]:
        (h, c), (f, g, squash), n = states, functions, r.shape[2]
        gates = given + _recurrence(h, r, bias, way)

        def gate(i: int, seen: Array) -> Array:
            """The standard's order is input, output, forget, and then the candidate."""
            part = slice(i * n, (i + 1) * n)
            total = gates[:, part] if peepholes is None else gates[:, part] + peepholes[way, part] * seen
            return f(_clipped(total, clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(_clipped(gates[:, 3 * n :], clip))
        return [gate(1, c) * squash(c), c]

    _expect("P", peepholes, r.shape[0], 3 * r.shape[-1])
    return _recur(cell, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, bias), lengths, [initial_h, initial_c], **attributes)
