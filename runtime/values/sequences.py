"""Sequences that a loop builds one item at a time.

A run keeps every value, so a loop of n appends makes n sequences with n²/2 items in all. Each of them therefore
records what it added to the one before, and whoever measures it looks at that item alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from opstep.runtime.values.tensor import Tensor, Value, tensors_in


@dataclass(slots=True, eq=False)
class Growth:
    """The items that were added to a sequence. The sequences that grew out of it share this object."""

    earlier: Growth | None
    added: tuple[Value, ...]
    nbytes: int
    """The size of these items and of all the earlier ones."""


class Grown(tuple[Value, ...]):
    """A sequence that `appended` made."""

    growth: Growth


def appended(sequence: tuple[Value, ...], item: Tensor) -> Grown:
    longer = Grown((*sequence, item))
    if type(sequence) is Grown:
        longer.growth = Growth(sequence.growth, (item,), sequence.growth.nbytes + item.nbytes)
    else:
        longer.growth = Growth(None, (*sequence, item), nbytes_of(sequence) + item.nbytes)
    return longer


def nbytes_of(value: Value) -> int:
    """The size of the tensors in a value."""
    return value.growth.nbytes if type(value) is Grown else sum(tensor.nbytes for tensor in tensors_in(value))
