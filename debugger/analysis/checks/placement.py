"""Finding one row's part in a tensor of the batch, given what the row alone has there.

An axis that has the same size in both is taken whole. On each other axis the row has some of the positions.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opstep.analysis.checks.rows import Pick
from opstep.analysis.compare.agreement import Difference, judge
from opstep.runtime.values.device import HostArray

_COMBINATIONS = 16
"""So many ways to place a row are tried. The likeliest come first."""
_EVIDENT = 0.3
"""Numbers from another place are off by about 1. A guessed part that is nearer than this is the right one."""
_FEATURES = 8
"""Slices are matched by so many random sums of their elements, which tell them apart as well as all would."""
_MOST_PAIRS = 1 << 22
"""Slices are matched each against each, and beyond this that takes too much memory."""


@dataclass(frozen=True)
class Part:
    """The row's part of a tensor."""

    array: HostArray
    picks: list[Pick]
    """For the axes on which the row has only some positions."""
    difference: Difference
    """From what the row alone has."""
    is_certain: bool
    """Whether this is known to be the row's place, and not only the nearest of some guesses."""


class _Option(NamedTuple):
    pick: Pick
    is_known: bool


def place(name: str, whole: HostArray, alone: HostArray, known: Sequence[Pick], tolerance: float) -> Part | None:
    """The part that agrees with `alone`, or else the nearest, among those that `known` picks suggest."""
    if (options := _options(whole, alone, known)) is None:
        return None
    parts = []
    for choice in itertools.islice(itertools.product(*options.values()), _COMBINATIONS):
        picks = {axis: option.pick for axis, option in zip(options, choice, strict=True)}
        parts.append(_part(name, whole, alone, picks, all(option.is_known for option in choice), tolerance))
        if parts[-1].difference.ok:
            return parts[-1]
    return min(parts, key=lambda part: part.difference.error, default=None)


def search(name: str, whole: HostArray, alone: HostArray, known: Sequence[Pick], tolerance: float) -> Part | None:
    """A part that agrees with `alone`, wherever on one axis its slices lie. That follows a sort, a flip or a join."""
    options = _options(whole, alone, known)
    if options is None or whole.dtype.kind in "OUc":
        return None
    for axis in options:
        if not all(options[other] for other in options if other != axis):
            continue
        if whole.shape[axis] * alone.shape[axis] > _MOST_PAIRS:
            continue
        picks = {other: options[other][0].pick for other in options if other != axis}
        picks[axis] = Pick(whole.shape[axis], _nearest_slices(_taken(whole, picks), alone, axis))
        if (part := _part(name, whole, alone, picks, False, tolerance)).difference.ok:
            return part
    return None


def _part(name: str, whole: HostArray, alone: HostArray, picks: dict[int, Pick], known: bool, tolerance: float) -> Part:
    array = _taken(whole, picks)
    difference = judge(name, array, alone, tolerance)
    return Part(array, list(picks.values()), difference, known or difference.ok or difference.error < _EVIDENT)


def _taken(whole: HostArray, picks: dict[int, Pick]) -> HostArray:
    for axis, pick in picks.items():
        whole = whole.take(pick.positions, axis)
    return whole


def _options(whole: HostArray, alone: HostArray, known: Sequence[Pick]) -> dict[int, list[_Option]] | None:
    """By axis, the picks that fit its two sizes. None if `alone` cannot be a part of `whole`."""
    if whole.ndim != alone.ndim or any(own > size for size, own in zip(whole.shape, alone.shape, strict=True)):
        return None
    options = {}
    for axis, (size, own) in enumerate(zip(whole.shape, alone.shape, strict=True)):
        if size != own:
            fitting = [_Option(pick, True) for pick in known if (pick.size, len(pick.positions)) == (size, own)]
            found = fitting or [_Option(pick, False) for pick in _derived(size, own, known)]
            options[axis] = list({option.pick.positions.tobytes(): option for option in found}.values())
    return options


def _derived(size: int, own: int, known: Sequence[Pick]) -> Iterator[Pick]:
    """Guesses for an axis that an op has made from a known one."""
    for pick in known:
        factor = size // max(pick.size, 1)
        if (size, own) == (factor * pick.size, factor * len(pick.positions)):  # It is merged with another axis.
            inner = np.arange(factor)
            yield Pick(size, (pick.positions[:, None] * factor + inner).ravel(), pick.is_padding)
            yield Pick(size, (inner[:, None] * pick.size + pick.positions).ravel(), pick.is_padding)
    for pick in known:
        if pick.is_padding and len(pick.positions):  # It is longer or shorter, as after a stride.
            start = 0 if pick.positions[0] == 0 else size - own
            yield Pick(size, np.arange(start, start + own), True)


def _nearest_slices(whole: HostArray, alone: HostArray, axis: int) -> HostArray:
    """For each slice of `alone` across the axis, the position of the most similar one of `whole`."""
    weights = np.random.default_rng(0).standard_normal((whole.size // whole.shape[axis], _FEATURES))

    def features(array: HostArray) -> HostArray:
        slices = np.moveaxis(array, axis, 0).reshape(array.shape[axis], len(weights)).astype(np.float64)
        return np.asarray(np.arcsinh(np.nan_to_num(slices)) @ weights)  # arcsinh keeps a mask from drowning the rest.

    theirs, ours = features(whole), features(alone)
    return np.asarray(((theirs**2).sum(1) - 2 * ours @ theirs.T).argmin(1))
