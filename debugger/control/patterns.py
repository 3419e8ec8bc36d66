"""Globs over the names in a program, and places in its source code."""

import fnmatch
import re
from collections.abc import Callable, Collection
from pathlib import PureWindowsPath

from opstep.runtime.errors import UnknownName, UsageError, did_you_mean, listed
from opstep.runtime.ir.program import Source


def matcher(pattern: str, names: Collection[str], what: str) -> Callable[[str], object]:
    """A test for `pattern`, which must match one of `names`. A name with brackets in it also matches itself."""
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern for {what} must be a string, not a {type(pattern).__name__}.")
    matches = re.compile(f"{re.escape(pattern)}\\Z|{fnmatch.translate(pattern)}").match
    if not any(map(matches, names)):
        raise UnknownName(f'"{pattern}" does not match {what}.{did_you_mean(pattern.replace("*", ""), names)}')
    return matches


def matching_lines(place: str, sources: Collection[Source]) -> set[Source]:
    """The sources that "model.py:42" means. The file is the end of a path, and may be left out."""
    found = re.fullmatch(r"(.*):([0-9]+)", place) if isinstance(place, str) else None
    if found is None:
        raise UsageError(f'source must be a file and a line, as in "model.py:42", not {place!r}.')
    if not sources:
        raise UnknownName("The model does not say which lines of Python made its ops.")
    ending, line = PureWindowsPath(found[1]).parts, int(found[2])  # This splits at either kind of slash.
    in_file = {each for each in sources if not ending or PureWindowsPath(each.file).parts[-len(ending) :] == ending}
    if not in_file:
        files = sorted({PureWindowsPath(each.file).name for each in sources})
        raise UnknownName(f'No op comes from "{found[1]}". The ops come from {listed(files)}.')
    nearest = min(sorted(each.line for each in in_file), key=lambda other: abs(other - line))
    if nearest != line:
        raise UnknownName(f'No op comes from "{place}". The nearest line that has one is {nearest}.')
    return {each for each in in_file if each.line == line}
