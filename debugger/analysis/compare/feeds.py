"""How one feed was made from another: the mistakes of preprocessing, told from the two arrays alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from opstep.analysis.compare.layouts import layouts, squeezed
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import format_shape

_LEFT_OVER = 0.01
"""A relation may leave this share of the numbers' spread unexplained, which covers rounding an image to bytes."""
_PER_PARAMETER = 3
"""A fit says nothing unless there are so many different numbers for each of its parameters."""
_CHANNELS = 4
"""An axis up to this long may be of colours, which can come in any order."""
_LISTED = 8
"""An axis up to this long may have a scale and a shift for each channel."""
_MOST_AXES = 5


@dataclass(frozen=True)
class Relation:
    message: str
    """It completes "It is the reference's"."""
    advice: str


@np.errstate(all="ignore")
def relation(ours: HostArray, theirs: HostArray) -> Relation | None:
    """The simplest way in which `ours` follows from `theirs`, if there is one."""
    if ours.size != theirs.size or ours.size < 2 or {ours.dtype.kind, theirs.dtype.kind} & set("OUc"):
        return None
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all() and ours.std() > 0):
        return None
    moves = list(_moves(theirs, ours.shape))
    for fit in (_as_it_is, _for_all, _for_each_channel):
        for moved, move in moves:
            if (scaling := fit(ours, moved)) is not None and (found := [r for r in (move, scaling) if r.message]):
                return Relation(", and ".join(r.message for r in found), " ".join(r.advice for r in found))
    return None


def _moves(theirs: HostArray, shape: tuple[int, ...]) -> Iterator[tuple[HostArray, Relation]]:
    """The reference's numbers in each order that a mistake could give them."""
    nothing = Relation("", "")
    if theirs.shape == shape:
        yield theirs, nothing
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            colours = " Images may be BGR on one side and RGB on the other." if shape[axis] == 3 else ""
            yield np.flip(theirs, axis), Relation(f"with axis {axis} reversed", f"Reverse that axis.{colours}")
            for order in list(permutations(range(shape[axis])))[1:-1] if shape[axis] <= _CHANNELS else ():
                message = f"with the channels of axis {axis} in the order {list(order)}"
                yield theirs.take(order, axis), Relation(message, "Put the channels in the reference's order.")
    elif squeezed(theirs.shape) == squeezed(shape) or any(not each.order for each in layouts(theirs.shape, shape)):
        yield theirs.reshape(shape), Relation(f"reshaped to {format_shape(shape)}", "Give it the reference's shape.")
    if theirs.ndim > _MOST_AXES:
        return
    orders = [order for order in permutations(range(theirs.ndim)) if _reorders(order, theirs.shape)]
    for order in orders:
        if (turned := theirs.transpose(order)).shape == shape:
            advice = f"Transpose it by {np.argsort(order).tolist()}."
            yield turned, Relation(f"in another layout, transposed by {list(order)}", advice)
    advice = "Transpose it where it is now reshaped."
    for order in sorted(orders, key=lambda order: order[0] != 0) if theirs.shape == shape else ():
        turned = theirs.transpose(order)
        message = f"reshaped where a transpose was meant: its numbers are in the order of {format_shape(turned.shape)}"
        yield turned.reshape(shape), Relation(message, advice)


def _reorders(order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    long = [axis for axis in order if shape[axis] > 1]
    return long != sorted(long)


def _as_it_is(ours: HostArray, theirs: HostArray) -> Relation | None:
    return Relation("", "") if np.allclose(ours, theirs, rtol=1e-3, atol=0) else None


def _for_all(ours: HostArray, theirs: HostArray) -> Relation | None:
    if (line := _line(ours.ravel(), theirs.ravel())) is None:
        return None
    scale, shift = line
    words = []
    if scale != 1:
        words.append(f"divided by {1 / scale:.4g}" if 0 < scale < 1 else f"times {scale:.4g}")
    if shift:
        words.append(f"{'plus' if shift > 0 else 'minus'} {abs(shift):.4g}")
    return Relation(" ".join(words), "Scale and shift it as the reference does." if words else "")


def _for_each_channel(ours: HostArray, theirs: HostArray) -> Relation | None:
    for axis in (axis for axis, size in enumerate(ours.shape) if 1 < size <= _LISTED):
        channels = zip(np.moveaxis(ours, axis, 0), np.moveaxis(theirs, axis, 0), strict=True)
        lines = []
        for a, b in channels:
            if (line := _line(a.ravel(), b.ravel())) is None:
                break
            lines.append(line)
        else:
            scales, shifts = (", ".join(f"{number:.4g}" for number in column) for column in zip(*lines, strict=True))
            message = f"with a scale and a shift for each channel of axis {axis}: times [{scales}] plus [{shifts}]"
            return Relation(message, "Normalise it with the reference's mean and standard deviation.")
    return None


def _line(ours: HostArray, theirs: HostArray) -> tuple[float, float] | None:
    """The scale and the shift that turn `theirs` into `ours`. One that is not needed is 1, or 0."""
    if not theirs.std() > 0 or len(np.unique(theirs[:: max(1, theirs.size // 1024)])) < _PER_PARAMETER:
        return None
    scale = float((ours - ours.mean()) @ (theirs - theirs.mean()) / (theirs.size * theirs.var()))
    lines = [
        (float(ours @ theirs / (theirs @ theirs)), 0.0),
        (1.0, float((ours - theirs).mean())),
        (scale, float(ours.mean() - scale * theirs.mean())),
    ]
    left = [float(np.sqrt(np.mean((ours - a * theirs - b) ** 2))) for a, b in lines]
    limit = min(_LEFT_OVER * ours.std(), 2 * min(left) + 1e-6 * np.abs(ours).max())
    return next((line for line, rest in zip(lines, left, strict=True) if rest <= limit), None)
