"""A line that tells how far a long search has got, in a terminal or a notebook."""

from __future__ import annotations

import shutil
import sys
from time import monotonic
from types import TracebackType
from typing import Any

_DELAY = 1.0
_INTERVAL = 0.2


class Progress:
    """Shows after the first second, and goes away at the end. Where stderr is a file or a pipe, it shows nothing.

    An interrupt ends the `with` block and sets `interrupted`, so that the search can return what it has.
    """

    def __init__(self, title: str, total: int | None = None, *, quiet: bool = False) -> None:
        self.title, self.total, self.done = title, total, 0
        self.interrupted = False
        self._due = float("inf") if quiet else monotonic() + _DELAY
        self._handle: Any = None
        self._width = 0

    def advance(self, detail: str = "", count: int = 1) -> None:
        self.done += count
        if monotonic() >= self._due:
            share = f"{self.done:,}" + (f" of {self.total:,}" if self.total else "")
            self._show(f"{self.title}: {share}" + (f", {detail}" if detail else ""))
            self._due = monotonic() + _INTERVAL

    def __enter__(self) -> Progress:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if self._handle is not None or self._width:
            self._show("")
        self.interrupted = isinstance(error, KeyboardInterrupt)
        return self.interrupted

    def _show(self, line: str) -> None:
        ipython = sys.modules.get("IPython")
        if self._handle is not None:
            self._handle.update({"text/plain": line}, raw=True)
        elif ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
            self._handle = ipython.display.display({"text/plain": line}, raw=True, display_id=True)
        elif sys.stderr is not None and sys.stderr.isatty():
            line = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:<{self._width}}", end="\r", file=sys.stderr, flush=True)
            self._width = len(line)
