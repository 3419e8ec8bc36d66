"""What breakpoints and watches share. Each is a rule that the stepper applies, and a small handle for the user."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeAlias, TypeVar

from opstep.history.recall import Read
from opstep.runtime.execution.state import Step

Moment: TypeAlias = tuple[int, int]
"""A call, and a position in it."""

Steps: TypeAlias = Callable[[Moment, Moment], Iterator[tuple[int, Step, Read]]]
"""Gives the recorded steps from one moment to another, each with its call and a way to read its values."""


class Trap:
    """The user's side of a breakpoint or a watch: it can be switched off, and removed."""

    def __init__(self, rule: Rule[Any]) -> None:
        self._rule = rule

    @property
    def enabled(self) -> bool:
        return self._rule.enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._rule.enabled = bool(enabled)
        self._rule.on_change(self._rule, False)

    def remove(self) -> None:
        self._rule.remove()

    def __str__(self) -> str:
        return str(self._rule)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}{'' if self.enabled else ', disabled'}>"


T = TypeVar("T", bound=Trap)


class Rule(ABC, Generic[T]):
    """When to stop. A rule may remember what it has seen of the run, and is told when that no longer holds."""

    def __init__(self, label: str, handle: type[T]) -> None:
        self.label, self.enabled, self.handle = label, True, handle(self)
        self.on_change: Callable[[Rule[Any], bool], None] = lambda rule, removed: None

    def remove(self) -> None:
        self.on_change(self, True)

    def copy(self) -> Self:
        """For a fork of the session."""
        twin = copy.copy(self)
        twin.handle = type(self.handle)(twin)
        return twin

    @abstractmethod
    def forget_from(self, moment: Moment) -> None:
        """The steps from `moment` on have been thrown away."""

    @abstractmethod
    def begin_next_call(self, end: Moment, steps: Steps) -> None:
        """The session is at the `end` of a call, and goes on to the next."""

    @abstractmethod
    def jump_to_call(self, call: int, steps: Steps) -> None:
        """The session goes to the start of a call, but not from the end of the one before."""

    @abstractmethod
    def begin_first_call(self) -> None:
        """The run starts again on another feed, so no earlier call counts."""

    def __str__(self) -> str:
        return self.label
