"""Ops on sequences that lie end to end in one tensor's rows."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.onnx.kernels import activations
from opstep.runtime.dialects.paddle.kernels.declare import op
from opstep.runtime.errors import UsageError
from opstep.runtime.ops.declarations import IDENTITY, Semantics
from opstep.runtime.ops.failures import SizeMismatch, differing
from opstep.runtime.primitives.arrays import beside, choose, full, namespace
from opstep.runtime.primitives.indexing import take
from opstep.runtime.primitives.reductions import add_up, average
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.lod import Lod, checked_lod
from opstep.runtime.values.tensor import Tensor, Value, lod_of, with_lod

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: activations.sigmoid(x.clip(-40, 13)),  # Paddle's recurrent ops clip like this.
    "tanh": lambda x: namespace(x).tanh(x),
    "relu": activations.relu,
    "identity": lambda x: x,
}

_RECURRENT = Semantics(family="layer", roles={"weights": "Weight", "bias": "Bias"})

Cell = Callable[..., tuple[Array, ...]]
"""Takes one time step's rows and the states. Gives the next states, then whatever else is worth keeping."""


def _recur(
    cell: Cell, x: Array, offsets: HostArray, reverse: bool, initial: Sequence[Array | None], width: int
) -> tuple[list[Array], list[Array]]:
    """The states in the order of the rows, and all that the cell gave in batch order.

    Batch order is Paddle's: the first row of each sequence, the longest first, then the second rows, and so on.
    """
    lengths = np.diff(offsets)
    order = np.argsort(-lengths, stable=True)
    starts = offsets[1:][order] - 1 if reverse else offsets[:-1][order]
    counts = (len(lengths) - np.bincount(lengths, minlength=1).cumsum()[:-1]).tolist() or [0]
    rows = np.concatenate([starts[:count] + (-time if reverse else time) for time, count in enumerate(counts)])
    states = []
    for state in initial:
        if state is not None and tuple(state.shape) != (len(lengths), width):
            message = f"an initial state must have the shape {[len(lengths), width]}, not {list(state.shape)}"
            raise SizeMismatch(message, differing(state.shape, (len(lengths), width)))
        states.append(full(x, (len(lengths), width), 0) if state is None else take(state, beside(x, order), 0))
    batched, steps = take(x, beside(x, rows), 0), []
    for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        steps.append(cell(batched[start:end], *(state[: end - start] for state in states)))
        states = list(steps[-1][: len(initial)])
    columns = [namespace(x).concat(column) for column in zip(*steps, strict=True)]
    back = beside(x, np.argsort(rows))
    return [take(column, back, 0) for column in columns[: len(initial)]], columns


def _width(x: Array, weight: Array, gates: int) -> int:
    if x.ndim != 2 or weight.ndim != 2 or not x.shape[1] == weight.shape[1] == gates * weight.shape[0]:
        raise ValueError(f"Input must be [rows, {gates} * size] and Weight [size, {gates} * size]")
    return int(weight.shape[0])


@op(
    "paddle.gru(Input, Weight, Bias?, H0?, Input.lod) -> Hidden, BatchGate, BatchResetHiddenPrev, BatchHidden",
    means=_RECURRENT,
    host_inputs=("offsets",),
)
def gru(
    x: Array,
    weight: Array,
    bias: Array,
    h0: Array,
    offsets: HostArray,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> tuple[Array, ...]:
    n, xp = _width(x, weight, 3), namespace(x)
    act, gate = choose("activation", activation, _ACTIVATIONS), choose("gate_activation", gate_activation, _ACTIVATIONS)
    # Despite its shape, the weight's memory holds an [n, 2n] matrix and then an [n, n] one.
    flat = weight.reshape(-1)
    for_gates, for_candidate = flat[: 2 * n * n].reshape(n, 2 * n), flat[2 * n * n :].reshape(n, n)

    def cell(rows: Array, h: Array) -> tuple[Array, ...]:
        gates = gate(rows[:, : 2 * n] + h @ for_gates)
        update, reset = gates[:, :n], gates[:, n:] * h
        candidate = act(rows[:, 2 * n :] + reset @ for_candidate)
        old, new = (candidate, h) if origin_mode else (h, candidate)
        return old - update * old + update * new, xp.concat([gates, candidate], axis=1), reset

    biased = x if bias is None else x + bias.reshape(3 * n)
    (hidden,), (batch_hidden, gates, resets) = _recur(cell, biased, offsets, is_reverse, [h0], n)
    return hidden, gates, resets, batch_hidden


@op(
    "paddle.lstm(Input, Weight, Bias, H0?, C0?, Input.lod) -> Hidden, Cell, BatchGate, BatchCellPreAct",
    means=_RECURRENT,
    lod_outputs=2,
    host_inputs=("offsets",),
)
def lstm(
    x: Array,
    weight: Array,
    bias: Array,
    h0: Array,
    c0: Array,
    offsets: HostArray,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
) -> tuple[Array, ...]:
    n, xp = _width(x, weight, 4), namespace(x)
    gate = choose("gate_activation", gate_activation, _ACTIVATIONS)
    squash = choose("cell_activation", cell_activation, _ACTIVATIONS)
    propose = choose("candidate_activation", candidate_activation, _ACTIVATIONS)
    bias = bias.reshape((7 if use_peepholes else 4) * n)
    peep = bias[4 * n :].reshape(3, n) if use_peepholes else full(x, (3, 1), 0)

    def cell(rows: Array, h: Array, c: Array) -> tuple[Array, ...]:
        sums = (rows + h @ weight).reshape(len(rows), 4, n)
        candidate, enter, forget = propose(sums[:, 0]), gate(sums[:, 1] + c * peep[0]), gate(sums[:, 2] + c * peep[1])
        c = candidate * enter + c * forget
        leave, squashed = gate(sums[:, 3] + c * peep[2]), squash(c)
        return leave * squashed, c, xp.concat([candidate, enter, forget, leave], axis=1), squashed

    states, batched = _recur(cell, x + bias[: 4 * n], offsets, is_reverse, [h0, c0], n)
    return *states, *batched[2:]


@op(
    "paddle.crf_decoding(Emission, Transition, Emission.lod) -> ViterbiPath",
    means=Semantics(decides=True),
    host_only=True,
)
def crf_decoding(emission: HostArray, transition: HostArray, offsets: HostArray) -> HostArray:
    if emission.ndim != 2 or transition.shape != (emission.shape[1] + 2, emission.shape[1]):
        raise ValueError("Emission must be [rows, tags] and Transition [tags + 2, tags]")
    first, last, moves = transition[0], transition[1], transition[2:]
    path = np.zeros((len(emission), 1), np.int64)
    came_from = np.zeros(emission.shape, np.int64)
    for start, end in itertools.pairwise(np.unique(offsets).tolist()):
        best = first + emission[start]
        for row in range(start + 1, end):
            scores = best[:, None] + moves
            came_from[row], best = scores.argmax(axis=0), scores.max(axis=0) + emission[row]
        tag = (best + last).argmax()
        for row in range(end - 1, start - 1, -1):
            path[row], tag = tag, came_from[row, tag]
    return path


def _outer_levels(attrs: Mapping[str, Any], x: Value, offsets: Value) -> Lod:
    return lod_of(x)[:-1]


@op("paddle.sequence_pool(X, X.lod)", means=Semantics(family="pool"), lod=_outer_levels, host_inputs=("offsets",))
def sequence_pool(x: Array, offsets: HostArray, *, pooltype: str = "AVERAGE", pad_value: float = 0) -> Array:
    xp = namespace(x)
    poolers = {
        "AVERAGE": lambda rows: average(rows, (0,))[0],
        "SUM": lambda rows: add_up(rows, (0,))[0],
        "SQRT": lambda rows: add_up(rows, (0,))[0] / len(rows) ** 0.5,
        "MAX": lambda rows: xp.max(rows, axis=0),
        "FIRST": lambda rows: rows[0],
        "LAST": lambda rows: rows[-1],
    }
    pool, empty = choose("pooltype", pooltype, poolers), full(x, x.shape[1:], pad_value)
    return xp.stack([pool(x[a:b]) if b > a else empty for a, b in itertools.pairwise(offsets.tolist())])


@op("paddle.lod_reset(X, Y?)", means=IDENTITY.but(elementwise=False), moves=True)
def lod_reset(x: Value, y: Value, *, target_lod: Sequence[int] = (), append: bool = False) -> Tensor:
    if not isinstance(x, Tensor) or not isinstance(y, Tensor | None):
        raise ValueError("X and Y must be tensors")
    levels = lod_of(y) or [target_lod if y is None else y.numpy().ravel().tolist()]
    try:
        return with_lod(x, checked_lod([*lod_of(x), *levels] if append and not lod_of(y) else levels, x.shape))
    except UsageError as error:
        raise ValueError(str(error)[0].lower() + str(error)[1:]) from None
