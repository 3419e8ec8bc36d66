"""Pausing Python's cycle collector while a model is loaded or planned."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For building a large graph. Nothing made meanwhile is garbage, and looking for some doubles the time."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
