"""Time and bytes, by op and by module."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from opstep.runtime.errors import UsageError
from opstep.runtime.execution.state import Step

_SHOWN = 12


@dataclass(frozen=True)
class ProfileRow:
    name: str
    type: str
    """The op's type. It is empty for a module."""
    steps: int
    seconds: float
    bytes: int
    """The sizes of the outputs, added up over the steps."""


class Profile:
    """Made by `Session.profile`. `ops` and `modules` are rows, slowest first; a module includes those inside it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.ops = _rows(steps, lambda step: [(step.op.name, step.op.type)])
        self.modules = _rows(steps, lambda step: [(path, "") for path in _modules(step)])
        self.seconds = sum(row.seconds for row in self.ops)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens. Steps lie end to end, under the modules that they belong to."""
        events: list[dict[str, object]] = []
        open_modules: list[tuple[str, int]] = []
        now = 0

        def event(name: str, category: str, start: int, end: int, **args: object) -> None:
            span = {"ph": "X", "ts": start / 1000, "dur": (end - start) / 1000, "pid": 1, "tid": 1}
            events.append({"name": name, "cat": category, **span, "args": args})

        def enter(modules: Sequence[str]) -> None:
            while [name for name, _ in open_modules] != list(modules[: len(open_modules)]):
                name, start = open_modules.pop()
                event(name, "module", start, now)
            open_modules.extend((name, now) for name in modules[len(open_modules) :])

        for step in self._steps:
            enter(_modules(step))
            end = now + max(round(float(step.seconds) * 1e6), 1) * 1000  # Whole microseconds nest exactly.
            where = step.note or step.backend_name
            event(step.op.name, step.op.type, now, end, step=step.position + 1, bytes=_bytes(step), backend=where)
            now = end
        enter([])
        events.reverse()  # At equal times, a viewer takes the first event for the outermost.
        try:
            Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")
        except OSError as error:
            raise UsageError(f'The trace cannot be written to "{path}": {error.strerror}.') from error

    def __repr__(self) -> str:
        lines = [self._heading()]
        for table in self._tables():
            lines += [
                "",
                *(f"{ms:>10} {share:>6} {size:>10} {steps:>7}  {name}" for ms, share, size, steps, name in table),
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            numbers = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells[:-1])
            return f'<tr>{numbers}<{tag} style="text-align:left">{escape(cells[-1])}</{tag}></tr>'

        tables = (row(head, "th") + "".join(row(cells, "td") for cells in body) for head, *body in self._tables())
        return f"<p>{self._heading()}</p>" + "".join(f"<table>{table}</table>" for table in tables)

    def _heading(self) -> str:
        if not self._steps:
            return "No step has been taken."
        first, last = self._steps[0].position + 1, self._steps[-1].position + 1
        lost = " Earlier steps have left the journal; raise history_bytes to keep them." if first > 1 else ""
        return f"Steps {first:,} to {last:,} took {1000 * self.seconds:,.2f} ms.{lost}"

    def _tables(self) -> list[list[tuple[str, str, str, str, str]]]:
        def cells(row: ProfileRow) -> tuple[str, str, str, str, str]:
            share, name = row.seconds / (self.seconds or 1), f"{row.type} {row.name}".strip()
            return f"{1000 * row.seconds:,.3f}", f"{share:.0%}", f"{row.bytes / 1e6:,.3f}", f"{row.steps:,}", name

        tables = [("op", self.ops), ("module", self.modules)]
        return [[("ms", "share", "MB", "steps", title), *map(cells, rows[:_SHOWN])] for title, rows in tables if rows]


def _modules(step: Step) -> list[str]:
    return ["/".join(step.op.module[: depth + 1]) for depth in range(len(step.op.module))]


def _bytes(step: Step) -> int:
    return 0 if step.entered else sum(ref.nbytes for ref in step.outputs)


def _rows(steps: Sequence[Step], groups: Callable[[Step], Iterable[tuple[str, str]]]) -> list[ProfileRow]:
    members: dict[tuple[str, str], list[Step]] = {}
    for step in steps:
        for key in groups(step):
            members.setdefault(key, []).append(step)
    rows = [
        ProfileRow(*key, len(group), sum(float(step.seconds) for step in group), sum(map(_bytes, group)))
        for key, group in members.items()
    ]
    return sorted(rows, key=lambda row: -row.seconds)
