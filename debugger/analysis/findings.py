"""What every analysis reports, and what the Findings panel and the graph's colours show."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from opstep.runtime.ir.program import Op

Severity: TypeAlias = Literal["fault", "warning", "note"]


@dataclass(frozen=True, repr=False)
class Finding:
    severity: Severity
    """A fault breaks the result, a warning could, and a note is harmless."""
    kind: str
    """A short, stable word for the sort of finding, such as "nan" or "overflow"."""
    op: Op | None
    message: str
    position: int | None = None
    """Where to seek the session in order to see it."""
    variable: str | None = None
    index: tuple[int, ...] | None = None
    """An element of the variable that shows it."""
    path: tuple[Op, ...] = ()
    """The ops through which it travels, from its origin on."""
    advice: str = ""
    """What to try next: a call, or the fix."""
    call: int = 1
    """Which call of a stateful model it is about, from 1. `position` counts within that call."""
    item: int | None = None
    """If the variable is a sequence, which of its tensors has the element."""

    def __repr__(self) -> str:
        return f"{self.severity}: {self.message}"
