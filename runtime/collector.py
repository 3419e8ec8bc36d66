"""Keeping Python's cycle collector from walking, again and again, objects that are there to stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 50_000
_RARELY = 2_000
"""So many collections of the youngest objects come between two of the older ones, where Python has 10."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """For building a large graph. Nothing made meanwhile is garbage, and looking for some doubles the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            _age(gc.get_count()[0])
            gc.enable()


@contextmanager
def collector_slowed() -> Iterator[None]:
    """For a run, whose records stay. It may go on for hours and call a user's code, so new garbage is still found."""
    young, middle, old = gc.get_threshold()
    if middle >= _RARELY:
        yield
        return
    gc.set_threshold(young, _RARELY, old)
    try:
        yield
    finally:
        _age(young * gc.get_count()[1])
        gc.set_threshold(young, middle, old)


def _age(objects: int) -> None:
    """If so many are waiting to be looked at, make every object old without a look. A full collection sees them."""
    if objects > _MANY and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
