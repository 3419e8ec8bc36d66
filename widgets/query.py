"""What is typed to find ops and variables. The search box, the Scope filter and the Breakpoints form share it.

Every word has to match. A word matches a part of a name, a type or a module, in either case and with dots for slashes.
As a glob, it matches the whole of one.
"""

import fnmatch
import re
from collections.abc import Sequence
from itertools import chain

from opstep.runtime.ir.program import Block, Op


class WordIndex:
    """One block's ops and variables, each with the texts that it is known by, one to a line."""

    def __init__(self, block: Block) -> None:
        self.block, ops = block, block.ops
        self._ops = [f"{op.name}\n{op.type}\n{'.'.join(op.module)}".lower().replace("/", ".") for op in ops]
        self._names = list(filter(None, dict.fromkeys(chain.from_iterable([op.inputs + op.outputs for op in ops]))))
        self._name_texts = [name.lower().replace("/", ".") for name in self._names]

    def ops(self, query: str) -> list[Op]:
        return list(map(self.block.ops.__getitem__, _matching(query, self._ops)))

    def names(self, query: str) -> list[str]:
        """The variables that ops read or write, and whose own names match."""
        return list(map(self._names.__getitem__, _matching(query, self._name_texts)))

    def variables(self, query: str, names: Sequence[str]) -> list[str]:
        """Those of `names` that match, or that a matching op writes."""
        written = {name for op in self.ops(query) for name in op.outputs}
        own = set(_matching(query, [name.lower().replace("/", ".") for name in names]))
        return [name for place, name in enumerate(names) if place in own or name in written]


def index_of(block: Block) -> WordIndex:
    index: WordIndex | None = vars(block).get("word_index")
    if index is None:
        index = vars(block)["word_index"] = WordIndex(block)
    return index


def _matching(query: str, texts: Sequence[str]) -> Sequence[int]:
    places: Sequence[int] = range(len(texts))
    for word in query.lower().replace("/", ".").split():
        if not re.search(r"[*?\[]", word):
            places = [place for place in places if word in texts[place]]
            continue
        # A name may start with a slash, and a module stands for those inside it.
        globs = (word, f".{word}", f"{word}.*")
        matches = re.compile("|".join(map(fnmatch.translate, globs))).match
        places = [place for place in places if word in texts[place] or any(map(matches, texts[place].split("\n")))]
    return places
