"""A value's identity, which outlives its storage."""

import math
from typing import Any, TypeVar

import numpy as np

from opstep.runtime.values.dtypes import dtype_name
from opstep.runtime.values.sequences import nbytes_of
from opstep.runtime.values.tensor import Tensor, Value, describe, format_shape, tensors_in

T = TypeVar("T")

INDEX_BITS = 20
INDEX_MASK = (1 << INDEX_BITS) - 1
"""The bits of a key that say which of its step's outputs a value is."""


class Ref:
    """What a scope binds a name to: which step wrote the value, and what the value is like.

    The value itself is found by `key`, so it can be freed and recomputed. A value that no step wrote (a weight,
    a feed, an edit) has the key -1 and is held in `pinned`.
    """

    __slots__ = ("dtype", "facts", "key", "name", "pinned", "place", "shape", "summary")

    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] | None
    summary: tuple[str, int] | None
    """For a value that is no tensor: its description and its size."""
    facts: dict[object, Any] | None
    """Whatever has been measured about the value, such as its statistics."""

    def __init__(self, name: str, key: int, value: Value) -> None:
        self.name, self.key, self.facts = name, key, None
        self.pinned: Value = None
        if type(value) is Tensor:
            self.dtype, self.shape, self.place, self.summary = value.dtype, value.shape, value.place, None
        else:
            self.dtype, self.shape = None, None
            self.place = next((tensor.place for tensor in tensors_in(value)), "cpu")
            self.summary = describe(value), nbytes_of(value)

    @property
    def position(self) -> int | None:
        """How many steps came before the one that wrote this, if one did."""
        return None if self.key < 0 else self.key >> INDEX_BITS

    @property
    def nbytes(self) -> int:
        if self.summary is not None:
            return self.summary[1]
        assert self.dtype is not None and self.shape is not None
        return math.prod(self.shape) * self.dtype.itemsize

    def remember(self, key: object, fact: T) -> T:
        if self.facts is None:
            self.facts = {}
        self.facts[key] = fact
        return fact

    def known(self, key: object) -> Any:
        return None if self.facts is None else self.facts.get(key)

    def __str__(self) -> str:
        if self.summary is not None:
            return self.summary[0]
        assert self.dtype is not None and self.shape is not None
        return dtype_name(self.dtype) + format_shape(self.shape)


def pinned(name: str, value: Value) -> Ref:
    ref = Ref(name, -1, value)
    ref.pinned = value
    return ref


OMITTED = pinned("", None)
