"""What breakpoints and watches share. Each is a rule that the stepper applies, and a small handle for the user."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from opstep.history.recall import Recaller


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
    def forget_from(self, position: int) -> None:
        """The steps from `position` on have been thrown away."""

    @abstractmethod
    def begin_next_call(self, end: int, recaller: Recaller) -> None:
        """A call of a stateful model has ended at `end`. What the rule saw in it still counts in the next."""

    @abstractmethod
    def begin_first_call(self) -> None:
        """The run starts again on another feed, so no earlier call counts."""

    def __str__(self) -> str:
        return self.label
