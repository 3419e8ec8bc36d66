"""Finding ops and tensors."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

from opstep.runtime.collector import collector_paused
from opstep.runtime.ir.program import Block, Op
from opstep.widgets.query import index_of
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View

_SHOWN = 40


class _Entry(NamedTuple):
    name: str
    op: Op | None
    """None for a variable."""
    block: Block

    @property
    def type(self) -> str:
        if self.op is not None:
            return self.op.type
        return "weight" if self.name in self.block.weights else "tensor"


class SearchView(View):
    name = "search"
    _text = ""
    _found: Sequence[_Entry] = ()
    _total = 0

    def render(self) -> Data:
        found = [{"name": shortened(e.name, 300, "end"), "type": shortened(e.type, 28)} for e in self._found]
        return {"text": self._text, "found": found, "total": self._total}

    @collector_paused()
    def on_find(self, text: str) -> None:
        """The ops that have every word in their name, type or module, then the tensors that those do not write.

        An exact name leads, and then an exact type.
        """
        words, text = text.lower().split(), text.strip()
        indexes = list(map(index_of, self.seen.blocks.all())) if words else []
        ops = [(index.block, index.ops(text)) for index in indexes]
        written = set(chain.from_iterable([op.outputs for _, found in ops for op in found])) - {text}
        names = [(index.block, [name for name in index.names(text) if name not in written]) for index in indexes]
        ranks = chain(
            (_Entry(op.name, op, block) for block, found in ops for op in found if op.name == text),
            (_Entry(text, None, block) for block, found in names if text in found),
            (_Entry(op.name, op, block) for block, found in ops for op in found if op.type.lower() in words),
            (_Entry(op.name, op, block) for block, found in ops for op in found),
            (_Entry(name, None, block) for block, found in names for name in found),
        )
        self._found = list(dict.fromkeys(islice(ranks, 3 * _SHOWN)))[:_SHOWN]  # Each comes up to three times.
        self._text = text
        self._total = sum(len(found) for _, found in ops) + sum(len(found) for _, found in names)

    def on_select_found(self, text: str, index: int = 0) -> None:
        self.on_find(text)
        for entry in self._found[index : index + 1]:
            if entry.op is not None:
                self.on_select_op(entry.name)
            else:
                with self.seen.reading():
                    self.select_variable(entry.block, entry.name, reveal=True)
