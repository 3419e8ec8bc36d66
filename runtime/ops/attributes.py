"""Sharing a set of attributes among kernels."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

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
