"""Breakpoints and watches."""

import glob
from typing import Any

from opstep import Breakpoint, Watch
from opstep.runtime.errors import UnknownName, UsageError
from opstep.runtime.ir.program import Op
from opstep.widgets.graph.infer_modules import shared_module
from opstep.widgets.query import index_of
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, ListView

_MOST_AT_ONCE = 50
"""The most breakpoints that one click adds."""
_VARIABLES = "on all variables, or words or a glob"
_KINDS = [
    ("name", "Break at", "words as in the search, a name, or a glob", "only hit no."),
    ("type", "Break at type", "an op type, such as Conv", "only hit no."),
    ("module", "Break in module", "a module, such as encoder/layer.2", "only hit no."),
    ("nan", "Watch for NaN", _VARIABLES, ""),
    ("inf", "Watch for Inf", _VARIABLES, ""),
    ("fp16_overflow", "Watch for float16 overflow", _VARIABLES, ""),
    ("zeros", "Watch for zeros", _VARIABLES, "share, up to 1"),
    ("range", "Watch a range", _VARIABLES, "low, high"),
    ("shape", "Watch for a new shape", _VARIABLES, ""),
]
_FORM = {"kinds": [dict(zip(("kind", "label", "hint", "option"), kind, strict=True)) for kind in _KINDS]}


class StopsView(ListView):
    name = "stops"

    def render(self) -> Data:
        empty = "None yet. Add one above, or click the dot at the left of an op in the graph."
        return {**self.window(self._traps(), _row, empty), "stable": _FORM}

    def on_add(self, kind: str, pattern: str, option: str) -> None:
        pattern, option = pattern.strip(), option.strip()
        if kind in ("name", "type", "module"):
            if not pattern:
                raise UsageError(f"Say which {kind} to break at.")
            if option and not option.isdecimal():
                raise UsageError(f'The hit to stop at is a whole number, not "{option}".')
            hit = int(option) if option else None
            if kind == "name":
                self._break_at_words(pattern, hit)
            elif kind == "module":
                self.session.break_at(module=pattern, hit=hit)
            else:
                self.session.break_at(type=pattern, hit=hit)
        elif kind == "range":
            low, comma, high = option.partition(",")
            if not comma:
                raise UsageError('Give the range as two numbers, such as "-10, 10". Either may be left out.')
            self._watch(kind, pattern, low=_number(low), high=_number(high))
        else:
            self._watch(kind, pattern, share=_number(option) if kind == "zeros" else None)

    def on_enable(self, key: str, enabled: bool) -> None:
        for trap in self._traps():
            if _key(trap) == key:
                trap.enabled = enabled

    def on_remove(self, key: str) -> None:
        for trap in self._traps():
            if _key(trap) == key:
                trap.remove()

    def _break_at_words(self, text: str, hit: int | None) -> None:
        """What is no op's name, and no glob over names, means the ops that a search for it finds."""
        try:
            self.session.break_at(text, hit=hit)
            return
        except UnknownName:
            with self.seen.reading():
                blocks = self.seen.blocks.all()
            found = [op for block in blocks for op in index_of(block).ops(text)]
            if not found:
                raise
        if patterns := _patterns_for(found, [op for block in blocks for op in block.ops]):
            self.session.break_at(hit=hit, **patterns)
            return
        if len(found) > _MOST_AT_ONCE or (hit and len(found) > 1):
            raise UsageError(f"{len(found):,} ops match, and no one type or module holds just those. Add a word.")
        for op in found:
            self.session.break_at(glob.escape(op.name), hit=hit)

    def _watch(self, kind: str, text: str, **limits: float | None) -> None:
        try:
            self.session.watch(kind, text or None, **limits)
        except UnknownName:
            with self.seen.reading():
                blocks = self.seen.blocks.all()
            found = [name for block in blocks for name in index_of(block).variables(text, list(block.variables))]
            if not found:
                raise
            self.session.watch(kind, list(map(glob.escape, dict.fromkeys(found))), **limits)

    def _traps(self) -> list[Breakpoint | Watch]:
        return [*self.session.breakpoints, *self.session.watches]


def _patterns_for(found: list[Op], every: list[Op]) -> dict[str, Any]:
    """A type, a module or both, if that selects exactly the ops that were found."""
    op_type = found[0].type
    module = shared_module(op.module for op in found)
    of_type = {op for op in every if op.type == op_type}
    inside = {op for op in every if module and op.module[: len(module)] == module}
    by_type, by_module = {"type": glob.escape(op_type)}, {"module": glob.escape("/".join(module))}
    candidates = [(of_type, by_type), (of_type & inside, by_type | by_module), (inside, by_module)]
    return next((patterns for selected, patterns in candidates if selected == set(found)), {})


def _key(trap: Breakpoint | Watch) -> str:
    return str(id(trap))


def _row(trap: Breakpoint | Watch) -> Data:
    kind = "break" if isinstance(trap, Breakpoint) else "watch"
    return {"key": _key(trap), "kind": kind, "text": shortened(str(trap), 300), "enabled": trap.enabled}


def _number(text: str) -> float | None:
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise UsageError(f'"{text.strip()}" is not a number.') from None
