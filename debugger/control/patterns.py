"""Globs over the names in a program."""

import fnmatch
import re
from collections.abc import Callable, Collection

from opstep.runtime.errors import UnknownName, UsageError, did_you_mean


def matcher(pattern: str, names: Collection[str], what: str) -> Callable[[str], object]:
    """A test for `pattern`, which must match one of `names`. A name with brackets in it also matches itself."""
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern for {what} must be a string, not a {type(pattern).__name__}.")
    matches = re.compile(f"{re.escape(pattern)}\\Z|{fnmatch.translate(pattern)}").match
    if not any(map(matches, names)):
        raise UnknownName(f'"{pattern}" does not match {what}.{did_you_mean(pattern.replace("*", ""), names)}')
    return matches
