"""Pausing Python's cycle collector while a model is loaded or planned."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def collector_paused() -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function that builds a large graph. It makes no garbage, and looking for some doubles its time.

    This is no context manager, since an interrupt can land inside `__exit__` before that has done anything.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def paused(*args: P.args, **kwargs: P.kwargs) -> T:
            if not gc.isenabled():
                return function(*args, **kwargs)
            try:
                gc.disable()
                return function(*args, **kwargs)
            finally:
                gc.enable()

        return paused

    return decorate
