"""Finding ops and tensors."""

from functools import cached_property
from typing import NamedTuple

from opstep.runtime.program import Block, Op
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View

_SHOWN = 40


class _Entry(NamedTuple):
    known_by: str
    name: str
    op: Op | None
    """None for a variable."""
    block: Block

    @property
    def type(self) -> str:
        return self.op.type if self.op else "weight" if self.name in self.block.weights else "tensor"


class SearchView(View):
    name = "search"
    _text = ""
    _found: tuple[_Entry, ...] = ()

    def render(self) -> Data:
        found = [{"name": shortened(e.name, 300, "end"), "type": shortened(e.type, 28)} for e in self._found[:_SHOWN]]
        return {"text": self._text, "found": found, "total": len(self._found)}

    def on_find(self, text: str) -> None:
        """The ops that have every word in their name, type or module, then the tensors that those do not write.

        An exact name leads, and then an exact type.
        """
        words, self._text = text.lower().split(), text.strip()
        found = self._index if words else []
        for word in words:
            found = [entry for entry in found if word in entry.known_by]
        written = {name for entry in found if entry.op for name in entry.op.outputs} - {self._text}
        found = [entry for entry in found if entry.op or entry.name not in written]
        self._found = tuple(sorted(found, key=lambda e: (e.name != self._text, e.type.lower() not in words)))

    def on_select_found(self, text: str, index: int = 0) -> None:
        self.on_find(text)
        for entry in self._found[index : index + 1]:
            if entry.op is not None:
                self.on_select_op(entry.name)
            else:
                with self.seen.reading():
                    self.select_variable(entry.block, entry.name, reveal=True)

    @cached_property
    def _index(self) -> list[_Entry]:
        places = list(self.session.program.block.walk())
        ops = [_Entry(f"{op.name} {op.type} {'/'.join(op.module)}".lower(), op.name, op, block) for block, op in places]
        used = dict.fromkeys((block, name) for block, op in places for name in (*op.inputs, *op.outputs) if name)
        return [*ops, *(_Entry(name.lower(), name, None, block) for block, name in used)]
