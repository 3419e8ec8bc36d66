"""Sharing a set of attributes among kernels, and telling whether two ops have the same ones."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


def forwards_to(target: Callable[..., Any]) -> Callable[[F], F]:
    """Declare that a kernel's `**attributes` are the keyword-only parameters of `target`, so others are refused."""

    def declare(function: F) -> F:
        signature = inspect.signature(function)
        shared = {n: p for n, p in inspect.signature(target).parameters.items() if p.kind is p.KEYWORD_ONLY}
        own = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        parameters = [*own.values(), *(p for n, p in shared.items() if n not in own)]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return declare


def frozen(attrs: Mapping[str, Any]) -> Hashable:
    """A key for the attributes. `repr` tells 1 from 1.0 and 0.0 from -0.0, but shortens arrays."""
    text = repr(attrs)
    if "array(" not in text:
        return text
    items = (item for value in attrs.values() for item in (value if isinstance(value, tuple | list) else [value]))
    arrays = (item for item in items if isinstance(item, np.ndarray))
    return text, *((array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()) for array in arrays)
