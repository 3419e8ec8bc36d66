"""Finding ops."""

from functools import cached_property

from opstep.runtime.program import Op
from opstep.widgets.views.base import Data, View

_SHOWN = 40


class SearchView(View):
    name = "search"
    _text = ""
    _found: tuple[Op, ...] = ()

    def render(self) -> Data:
        found = [{"name": op.name, "type": op.type} for op in self._found[:_SHOWN]]
        return {"text": self._text, "found": found, "total": len(self._found)}

    def on_find(self, text: str) -> None:
        """The ops that have every word in their name, type, module or outputs. Those of exactly that type lead."""
        words = text.lower().split()
        found = [op for op, known in self._index if all(word in known for word in words)] if words else []
        self._text, self._found = text.strip(), tuple(sorted(found, key=lambda op: op.type.lower() not in words))

    def on_select_first(self, text: str) -> None:
        self.on_find(text)
        if self._found:
            self.on_select_op(self._found[0].name)

    @cached_property
    def _index(self) -> list[tuple[Op, str]]:
        ops = (op for _, op in self.session.program.block.walk())
        return [(op, " ".join([op.name, op.type, "/".join(op.module), *op.outputs]).lower()) for op in ops]
