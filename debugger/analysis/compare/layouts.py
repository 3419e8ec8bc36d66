"""The ways in which two tensors can hold the same numbers: reshaped, transposed, or one as a part of the other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul
from typing import TypeAlias

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value, wrap

Shape: TypeAlias = tuple[int, ...]

_MOST_AXES = 5
"""Tensors with more axes have too many orders to try."""
_MOST_PARTS = 8
"""Converters merge a few tensors into one, such as query, key and value, or the gates of a recurrent cell."""
_SAMPLE = np.sort(np.random.default_rng(0).random(256))


@dataclass(frozen=True)
class Layout:
    """How a tensor of the reference is brought into the session's layout. With no fields, it is left as it is."""

    shape: Shape | None = None
    """The shape that it gets in the end."""
    split: Shape = ()
    order: tuple[int, ...] = ()
    """If given, it is reshaped to `split` and transposed by this."""
    part: tuple[int, int, int] | None = None
    """If given, only this is taken of it first: an axis, a start and a stop."""
    plain: bool = True
    """The two differ at most in axes of size 1."""

    def apply(self, value: Value) -> Value:
        if self.shape is None or not isinstance(value, Tensor) or (self.plain and value.shape == self.shape):
            return value
        return wrap(self._arranged(value.numpy()).reshape(self.shape))

    def undo(self, aligned: Value, whole: Value) -> Value:
        """`whole`, the reference's tensor, with `aligned` in the place of what `apply` takes from it."""
        if not (isinstance(aligned, Tensor) and isinstance(whole, Tensor)) or aligned.shape != self.shape:
            return aligned
        result = np.array(whole.numpy(), aligned.dtype, order="C")
        taken = self._taken(result)
        array = aligned.numpy()
        if self.order:
            array = array.reshape([self.split[axis] for axis in self.order]).transpose(np.argsort(self.order))
        taken[...] = array.reshape(taken.shape)
        return wrap(result)

    def sample(self, array: HostArray) -> HostArray:
        """The same few elements of any tensor that has this layout, as float64."""
        arranged = self._arranged(array)
        if arranged.size <= len(_SAMPLE):
            return arranged.astype(np.float64).ravel()
        return np.asarray(arranged.flat[(_SAMPLE * arranged.size).astype(int)], np.float64)

    def _arranged(self, array: HostArray) -> HostArray:
        array = self._taken(array)
        return array.reshape(self.split).transpose(self.order) if self.order else array

    def _taken(self, array: HostArray) -> HostArray:
        if self.part is None:
            return array
        axis, start, stop = self.part
        return array[(*[slice(None)] * axis, slice(start, stop))]


AS_IS = Layout()


@lru_cache(maxsize=1024)
def layouts(theirs: Shape | None, ours: Shape | None) -> tuple[Layout, ...]:
    """Every way to bring one shape to another of the same size, with the one that keeps the order first."""
    if theirs is None or ours is None or math.prod(theirs) != math.prod(ours):
        return ()
    source, target = squeezed(theirs), squeezed(ours)
    found = []
    if _merges(source, target) or _merges(target, source):
        found.append(Layout(ours, plain=source == target))
    finer = max(source, target, key=len)
    if len(finer) <= _MOST_AXES:
        for order in list(permutations(range(len(finer))))[1:]:
            if finer is source and _merges(tuple(source[axis] for axis in order), target):
                found.append(Layout(ours, source, order, plain=False))
            elif finer is not source and _merges(split := tuple(target[a] for a in np.argsort(order)), source):
                found.append(Layout(ours, split, order, plain=False))
    return tuple(found) or (Layout(ours, plain=False),)


def parts(whole: Shape, part: Shape) -> Iterator[Layout]:
    """The ways to cut `part` from `whole` along one axis: at each multiple of its size, and at the end."""
    axis = differing_axis(whole, part)
    if axis is not None and whole[axis] <= _MOST_PARTS * part[axis]:
        length, size = whole[axis], part[axis]
        for start in dict.fromkeys([*range(0, length - size + 1, size), length - size]):
            yield Layout(part, part=(axis, start, start + size), plain=False)


def differing_axis(whole: Shape, part: Shape) -> int | None:
    """The one axis on which `part` is shorter than `whole`, if they are otherwise the same."""
    axes = [axis for axis, (a, b) in enumerate(zip(whole, part, strict=False)) if a != b]
    if len(whole) == len(part) and len(axes) == 1 and 0 < part[axes[0]] < whole[axes[0]]:
        return axes[0]
    return None


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _merges(fine: Shape, coarse: Shape) -> bool:
    """Whether joining neighbouring axes of the first shape gives the second."""
    return set(accumulate(coarse, mul)) <= set(accumulate(fine, mul))
