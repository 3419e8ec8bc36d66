"""The exceptions that opstep raises, and help in wording them."""

import difflib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of every error that opstep raises."""


class ModelError(Error, ValueError):
    """A model cannot be read, or is not a program that can run."""


class FeedError(Error, ValueError):
    """The feed does not fit the model's inputs."""


class UsageError(Error, ValueError):
    """An argument is wrong, or the call makes no sense at this point of the run."""


class UnknownName(UsageError, KeyError):
    """No variable or op has this name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the whole sentence in quotes.


class OutOfMemory(Error, MemoryError):
    """A call needs more memory than there is."""


class OpError(Error, RuntimeError):
    """An op failed. The message names it and its operands, and `op` is that `Op`, or None."""

    def __init__(self, message: str, op: Any = None) -> None:
        super().__init__(message)
        self.op = op


def nearest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that was most likely meant, if any is close."""
    folded = {candidate.lower(): candidate for candidate in names}
    wanted = name.lower()
    close = difflib.get_close_matches(wanted, folded, n=1, cutoff=0.6)
    match = close[0] if close else min((key for key in folded if wanted and wanted in key), key=len, default=None)
    return None if match is None else folded[match]


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    match = nearest(name, names)
    return "" if match is None else f' Did you mean "{match}"?'


def listed(names: Iterable[str], limit: int = 5) -> str:
    """Names in quotes, with a count in place of the tail of a long list."""
    every = list(names)
    shown = ", ".join(f'"{name}"' for name in every[:limit])
    return shown if len(every) <= limit else f"{shown} and {len(every) - limit:,} more"
