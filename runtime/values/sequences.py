"""Sequences that a loop builds one item at a time.

A run keeps every value, so a loop of n appends makes n sequences with n²/2 items in all. They therefore share
one list. Each records what it added to the one before, and whoever measures it looks at that item alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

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
    """A sequence that `appended` made: the start of a list that only grows.

    It is a tuple so that it passes for any other sequence. The tuple itself is empty, so all its methods are replaced.
    """

    items: list[Value]
    length: int
    growth: Growth

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Value]:
        return islice(self.items, self.length)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.length)[index]
        return self.items[chosen] if isinstance(chosen, int) else tuple(map(self.items.__getitem__, chosen))

    def __radd__(self, other: tuple[Value, ...]) -> tuple[Value, ...]:
        return (*other, *self)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def _on_a_copy(name: str) -> Callable[..., Any]:
    def method(*arguments: Any) -> Any:
        return getattr(tuple, name)(*(tuple(each) if type(each) is Grown else each for each in arguments))

    return method


for _name in ("__add__", "__mul__", "__contains__", "__eq__", "__ne__", "__hash__", "__repr__", "count", "index"):
    setattr(Grown, _name, _on_a_copy(_name))


def appended(sequence: tuple[Value, ...], item: Tensor) -> Grown:
    longer, length = Grown(), len(sequence)
    items = sequence.items if type(sequence) is Grown else list(sequence)
    if len(items) == length:
        items.append(item)
    # The place is taken if the op runs a second time, or if a fork of the session has appended on another thread.
    longer.items, longer.length = items if items[length] is item else [*sequence, item], length + 1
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
