"""The feeds and the fetches."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from IPython.core.getipython import get_ipython

from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, format_shape
from opstep.widgets.text import counted, shortened
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.workspace import Named, Selection

_OPS_SHOWN = 5


class FeedFetchView(ListView):
    name = "feed_fetch"

    def render(self) -> Data:
        program, columns = self.session.program, self.seen.feed.columns
        every = [("feed", col) for col in range(len(columns))] + [("fetch", col) for col in range(len(program.fetches))]
        every.sort(key=lambda port: not (port[0] == "feed" and columns[port[1]].problem))
        page = self.window(every, self._port, "")
        start, end = page["start"], page["start"] + len(page["rows"])
        return {
            "ports": page["rows"],
            "feeds": [variable.name for variable in program.feeds],
            "earlier": start - self._count if start else None,
            "later": end if end < len(every) else None,
        }

    def on_select(self, side: str, col: int) -> None:
        with self.seen.reading():
            block, op = self.session.program.block, self._op(side, col)
            chosen = self.workspace.chosen(self.seen)
            name = op.outputs[0] if side == "feed" else op.inputs[0]
            if side == "feed" and self.seen.values.in_scope(name, 0) is None:
                name = block.inputs[col]
            again = chosen is not None and chosen.port == (side, col)
            self.workspace.selection = None if again else Selection(op, Named(block, name), (side, col), reveal=True)

    def on_correct(self, col: int, text: str) -> None:
        """Give a feed another value, from the start of the run."""
        name = self.session.program.feeds[col].name
        value = _meaning(text.strip(), name)
        if name in self.session.scope:
            self.session.seek(0)
        self.session.set(name, value)

    def on_pair(self, fetch: str, feed: str) -> None:
        others = {
            output: into for output, into in self.workspace.pairs(self.seen).items() if output != fetch and into != feed
        }
        self.workspace.carry = {**others, fetch: feed} if feed else others

    def _op(self, side: str, col: int) -> Op:
        block = self.session.program.block
        structure = structure_of(block)
        if side == "feed":
            return block.ops[structure.readers(block.inputs[col])[0]]
        return block.ops[structure.writers(block.outputs[col])[0]]

    def _conversion(self, side: str, name: str) -> str:
        """From the caller's order to the stored one, or back, with the shapes once they are known."""
        layout = self.session.program.block.variables[name].layout
        if layout == PLAIN:
            return ""
        ends, padding = [PLAIN, layout], ""
        binding = self.seen.values.in_scope(name, 0)
        if binding and binding.is_kept and isinstance(value := binding.read(), Tensor):
            stored = value.stored()
            ends = [f"{PLAIN} {format_shape(value.shape)}", f"{value.layout} {format_shape(stored.shape)}"]
            if stored.size > value.size:
                extra = -value.shape[1] % 4
                padding = f", {'adding' if side == 'feed' else 'dropping'} {counted(extra, 'channel')} of zeros"
        return " → ".join(ends if side == "feed" else ends[::-1]) + padding

    def _port(self, port: tuple[str, int]) -> Data:
        side, col = port
        program, op = self.session.program, self._op(side, col)
        block, structure = program.block, structure_of(program.block)
        if side == "feed":
            given = self.seen.feed.columns[col]
            variable, holder, indices = given.variable, op.inputs[0], structure.readers(given.variable.name)
            facts = {"given": given.description, "problem": given.problem, "note": given.note}
        else:
            variable, holder = program.fetches[col], op.outputs[0]
            indices, binding = structure.writers(variable.name), self.seen.values.in_scope(block.outputs[col], 0)
            facts = {"given": str(binding or "nothing yet"), "problem": "", "note": ""}
        chosen = self.workspace.chosen(self.seen)
        return {
            "side": side,
            "col": col,
            "name": variable.name,
            "holder": holder,
            "expected": shortened(str(replace(variable, layout=PLAIN)), 200),
            "conversion": self._conversion(side, variable.name),
            "ops": [{"name": block.ops[index].name, "type": block.ops[index].type} for index in indices[:_OPS_SHOWN]],
            "more": len(indices) - _OPS_SHOWN,
            "selected": chosen is not None and chosen.port == port,
            "into": self.workspace.pairs(self.seen).get(variable.name, "") if side == "fetch" else "",
            **facts,
        }


def _meaning(text: str, feed: str) -> Any:
    """A variable of the notebook, a JSON value, or else a file's name. Nothing is evaluated."""
    if not text:
        raise UsageError("Give a file, a list such as [[1, 2]], or the name of a variable of the notebook.")
    shell = get_ipython()
    if shell is not None and text in shell.user_ns:
        value = shell.user_ns[text]
        return value[feed] if isinstance(value, Mapping) and feed in value else value
    try:
        return json.loads(text)
    except ValueError as error:
        if text.startswith("["):
            raise UsageError(f"That is not a list in JSON's form: {error}.") from None
        return text
