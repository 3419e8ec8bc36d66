"""The ways in which a kernel refuses its operands. Each carries its facts, so that no analysis reads a message.

The executor raises an `OpError` with one of these as its `__cause__`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from opstep.runtime.values.dtypes import DType

Shape: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class KernelFailure(Exception):
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False)
class BadElement(KernelFailure):
    """One element of an operand is at fault."""

    where: Shape
    shape: Shape
    """The operand's, as the kernel saw it."""

    def element_in(self, shape: Sequence[int]) -> Shape | None:
        """The element's index in the op's input, which the kernel may have reshaped. None if this is not that input."""
        if math.prod(shape) != math.prod(self.shape):
            return None
        offset = np.ravel_multi_index(self.where, self.shape) if self.shape else 0
        return tuple(map(int, np.unravel_index(offset, tuple(shape))))


@dataclass(eq=False)
class IndexOutOfRange(BadElement, IndexError):
    """The element is one of the "indices"."""

    index: int
    bound: int
    """The size of what it indexes."""
    axis: int | None = None
    """Of "table". None if the index is into a sequence, or counts through all axes."""
    item: int = 0
    """Where several inputs hold indices: which of them."""


@dataclass(eq=False)
class DivisionByZero(BadElement, ValueError):
    """The element is an integer 0 in the "divisor"."""


class Size(NamedTuple):
    """One axis of an operand, as the kernel saw it."""

    shape: Shape
    axis: int


def differing(shape: Shape, needed: Sequence[int]) -> list[Size]:
    """The axes on which an operand is not as needed. With another rank, no one axis is at fault."""
    if len(shape) != len(needed):
        return []
    return [Size(shape, axis) for axis, size in enumerate(shape) if size != needed[axis]]


def not_broadcasting(shape: Shape, target: Sequence[int]) -> list[Size]:
    """The axes on which an operand does not broadcast to a shape."""
    common = range(1, min(len(shape), len(target)) + 1)
    return [Size(shape, len(shape) - back) for back in common if shape[-back] not in (1, target[-back])]


@dataclass(eq=False)
class SizeMismatch(KernelFailure, ValueError):
    """Sizes of the operands clash with each other, or one clashes with an attribute."""

    sizes: Sequence[Size]

    def axes_in(self, shapes: Sequence[Sequence[int] | None]) -> list[tuple[int, int]]:
        """Given the shapes of the op's inputs: the position and the axis of each size that can be told there."""
        found: list[tuple[int, int]] = []
        for size in self.sizes:
            # Where two inputs have one shape, the second size of a clash is in the second of them.
            taken = {position for position, _ in found}
            others = [(position, shape) for position, shape in enumerate(shapes) if shape is not None]
            others.sort(key=lambda other: other[0] in taken)
            for rule in (_in_same_shape, _in_reshaped, _in_part, _by_size_alone):
                places = [(position, axis) for position, shape in others for axis in rule(size, tuple(shape))]
                places = [place for place in places if place not in found]
                if places and (rule is not _by_size_alone or len(places) == 1):
                    found.append(places[0])
                    break
        return found


def _in_same_shape(size: Size, shape: Shape) -> list[int]:
    return [size.axis % len(shape)] if shape == tuple(size.shape) else []


def _in_reshaped(size: Size, shape: Shape) -> list[int]:
    """The kernel has added or removed axes of size 1."""
    seen, given = ([axis for axis, n in enumerate(each) if n != 1] for each in (size.shape, shape))
    if [size.shape[axis] for axis in seen] != [shape[axis] for axis in given]:
        return []
    return [axis for own, axis in zip(seen, given, strict=True) if own == size.axis % len(size.shape)]


def _in_part(size: Size, shape: Shape) -> list[int]:
    """The kernel looked at the last axes alone, as of an image, or at the first, as of a batch of matrices."""
    extra = len(shape) - len(size.shape)
    starts = [start for start in (extra, 0) if extra > 0 and shape[start:][: len(size.shape)] == tuple(size.shape)]
    return [start + size.axis % len(size.shape) for start in starts]


def _by_size_alone(size: Size, shape: Shape) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n == size.shape[size.axis]]


@dataclass(eq=False)
class CountMismatch(KernelFailure, ValueError):
    """The elements of "data" do not fill the shape that a reshape asks for."""

    count: int
    target: Shape
    """It may hold one -1. A 0 that copies a size has been replaced by that size."""


@dataclass(eq=False)
class WrongDtype(KernelFailure, ValueError):
    """An operand has a dtype that the op does not take, or two operands differ where they must agree."""

    dtypes: Sequence[DType]
