"""Finding ops and tensors."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from opstep.runtime.collector import collector_paused
from opstep.runtime.ir.program import Block, Op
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
        return self.op.type if self.op else "weight" if self.name in self.block.weights else "tensor"


class _Index:
    """One block's ops and variables, as flat lists of the words that they are known by."""

    def __init__(self, block: Block) -> None:
        self.block, ops = block, block.ops
        self._ops = [f"{op.name} {op.type} {'/'.join(op.module)}".lower() for op in ops]
        self._names = list(filter(None, dict.fromkeys(chain.from_iterable([op.inputs + op.outputs for op in ops]))))
        self._lowered = list(map(str.lower, self._names))

    def ops(self, words: list[str]) -> list[Op]:
        return list(map(self.block.ops.__getitem__, _having(words, self._ops)))

    def names(self, words: list[str]) -> list[str]:
        return list(map(self._names.__getitem__, _having(words, self._lowered)))


def _having(words: list[str], texts: list[str]) -> Sequence[int]:
    places: Sequence[int] = range(len(texts))
    for word in words:
        places = [place for place in places if word in texts[place]]
    return places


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
        indexes = self._indexes if words else []
        ops = [(index.block, index.ops(words)) for index in indexes]
        written = set(chain.from_iterable([op.outputs for _, found in ops for op in found])) - {text}
        names = [(index.block, [name for name in index.names(words) if name not in written]) for index in indexes]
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

    @cached_property
    def _indexes(self) -> list[_Index]:
        return list(map(_Index, self.seen.blocks.all()))
