"""Why a session stopped."""

from dataclasses import dataclass

from opstep.runtime.ir.program import Op


@dataclass(frozen=True, repr=False)
class Stop:
    reason: str
    """One of "start", "step", "breakpoint", "watch", "paused", "edit", "error", "deadlock" and "done"."""
    op: Op | None
    """The op that the stop is about: the one that failed or set off a watch, else the next one."""
    message: str
    error: Exception | None = None
    """What the op or a predicate raised."""
    call: int = 1
    """Which call of a stateful model the session is in, from 1."""

    def __repr__(self) -> str:
        return self.message


def call_lead(call: int) -> str:
    """What a stop's message starts with in a session of many calls."""
    return f"Call {call:,}."
