"""Breakpoints and watches."""

from opstep import Breakpoint, Watch
from opstep.runtime.errors import UsageError
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, ListView

_VARIABLES = "on all variables, or a glob"
_KINDS = [
    ("name", "Break at name", "an op's name, or a glob such as */Softmax", "only hit no."),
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
            name, op_type, module = (pattern if kind == each else None for each in ("name", "type", "module"))
            self.session.break_at(name, op_type, module=module, hit=int(option) if option else None)
        elif kind == "range":
            low, comma, high = option.partition(",")
            if not comma:
                raise UsageError('Give the range as two numbers, such as "-10, 10". Either may be left out.')
            self.session.watch(kind, pattern or None, low=_number(low), high=_number(high))
        else:
            self.session.watch(kind, pattern or None, share=_number(option) if kind == "zeros" else None)

    def on_enable(self, key: str, enabled: bool) -> None:
        for trap in self._traps():
            if _key(trap) == key:
                trap.enabled = enabled

    def on_remove(self, key: str) -> None:
        for trap in self._traps():
            if _key(trap) == key:
                trap.remove()

    def _traps(self) -> list[Breakpoint | Watch]:
        return [*self.session.breakpoints, *self.session.watches]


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
