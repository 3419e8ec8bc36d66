"""The lines of Python around the one that made an op."""

import linecache
import os

from opstep.runtime.ir.program import Source

_AROUND = 2


def lines_around(source: Source) -> list[tuple[int, str]]:
    """Numbered lines, without the indent that they share. If the file is gone or has changed, only the op's own."""
    # A model may name any path. A notebook's cells are in the cache; otherwise only a Python file is opened.
    is_python = source.file in linecache.cache or (source.file.endswith(".py") and os.path.isfile(source.file))
    lines = linecache.getlines(source.file) if is_python and source.code else []
    if not 0 < source.line <= len(lines) or lines[source.line - 1].strip() != source.code.strip():
        return [(source.line, source.code)] if source.code else []
    first = max(source.line - _AROUND, 1)
    shown = [line.rstrip() for line in lines[first - 1 : source.line + _AROUND]]
    indent = min((len(line) - len(line.lstrip()) for line in shown if line), default=0)
    return [(number, line[indent:]) for number, line in enumerate(shown, first) if line]
