"""Sequences that a loop builds one item at a time.

A run keeps every value, so a loop of n appends makes n sequences with n²/2 items in all. Each of them therefore
records what it added to the one before, and whoever measures it looks at that item alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opstep.runtime.values.tensor import Tensor, Value, tensors_in


@dataclass(slots=True, eq=False)
class Growth:
    """The items that were added to a sequence. The sequences that grew out of it share this object."""

    earlier: Growth | None
    added: tuple[Value, ...]
    nbytes: int
    """The size of these items and of all the earlier ones."""
    matches: dict[object, tuple[Tensor, ...]] | None = None
    """For each test that `tensors_where` was given: those of these items and the earlier ones that passed it."""


class Grown(tuple[Value, ...]):
    """A sequence that `appended` made."""

    growth: Growth


def appended(sequence: tuple[Value, ...], item: Tensor) -> Grown:
    longer = Grown(sequence + (item,))  # noqa: RUF005 (Unpacking would copy the items once more.)
    if type(sequence) is Grown:
        longer.growth = Growth(sequence.growth, (item,), sequence.growth.nbytes + item.nbytes)
    else:
        longer.growth = Growth(None, (*sequence, item), nbytes_of(sequence) + item.nbytes)
    return longer


def nbytes_of(value: Value) -> int:
    """The size of the tensors in a value."""
    return value.growth.nbytes if type(value) is Grown else sum(tensor.nbytes for tensor in tensors_in(value))


def tensors_where(value: Value, test: Callable[[Tensor], object]) -> Sequence[Tensor]:
    """The tensors of a value that pass a test. An item that sequences share is tested once for all of them."""
    if type(value) is not Grown:
        return list(filter(test, tensors_in(value)))
    untested: list[Growth] = []
    growth: Growth | None = value.growth
    while growth is not None and test not in (growth.matches or ()):
        untested.append(growth)
        growth = growth.earlier
    found = growth.matches[test] if growth is not None and growth.matches else ()
    for part in reversed(untested):
        found += tuple(filter(test, tensors_in(part.added)))
        part.matches = {**(part.matches or {}), test: found}
    return found
