"""The feeds and the fetches."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.feeds.checking import Given, converted_to, fit, mismatch
from opstep.runtime.ir.program import Op
from opstep.runtime.values.dtypes import FLOATS, INTS, dtype_name
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, format_shape, lod_of, to_python, with_lod, wrap
from opstep.widgets.text import counted, shortened
from opstep.widgets.views.base import CardsView, Data
from opstep.widgets.workspace import Named, Selection

_OPS_SHOWN = 5


class FeedFetchView(CardsView):
    name = "feed_fetch"

    def render(self) -> Data:
        program, columns = self.session.program, self.seen.feed.columns
        every = [("feed", col) for col in range(len(columns))] + [("fetch", col) for col in range(len(program.fetches))]
        every.sort(key=lambda port: not (port[0] == "feed" and columns[port[1]].problem))
        cards = self.cards(every, self._port)
        return {"ports": cards.pop("rows"), **cards, "feeds": [variable.name for variable in program.feeds]}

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
        self._replace(col, _meaning(text.strip(), name))

    def on_remedy(self, col: int) -> None:
        with self.seen.reading():
            remedy = _remedy(self.seen.feed.columns[col])
        if remedy is not None:
            self._replace(col, remedy.value)

    def on_pair(self, fetch: str, feed: str) -> None:
        others = {
            output: into for output, into in self.workspace.pairs(self.seen).items() if output != fetch and into != feed
        }
        self.workspace.carry = {**others, fetch: feed} if feed else others

    def _replace(self, col: int, data: Any) -> None:
        """A value that is refused leaves the run where it is, and going back loses no other replaced feed."""
        session, variable = self.session, self.session.program.feeds[col]
        given = fit(data, variable)
        if given.problem:
            raise UsageError(f"Cannot set {mismatch(given)}")
        if variable.name in session.scope:
            with self.seen.reading():
                wanted = self.seen.feed.columns
            session.seek(0)
            for other, before in zip(wanted, self.seen.feed.columns, strict=True):
                if other is not before and other.variable is not variable:
                    session.set(other.variable.name, to_python(other.value, lambda tensor: tensor), check=False)
        session.set(variable.name, data)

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
            remedy = _remedy(given)
            facts = {"given": given.description, "problem": given.problem, "note": given.note}
            facts["remedy"] = remedy.label if remedy else ""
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


class _Remedy(NamedTuple):
    label: str
    value: Tensor


def _remedy(given: Given) -> _Remedy | None:
    """One click's cure for a feed that does not fit: the value given under a near name, another dtype, or both."""
    near, source = given.near or (None, given)
    tensor, variable = source.value, given.variable
    if not given.problem or not isinstance(tensor, Tensor) or not variable.admits(tensor.shape):
        return None
    if variable.dtype is None or tensor.dtype == variable.dtype:
        return _Remedy(f'Use "{shortened(near, 30)}"', tensor) if near else None
    if not all(dtype in FLOATS or dtype in INTS or dtype.kind == "b" for dtype in (tensor.dtype, variable.dtype)):
        return None
    if (array := converted_to(tensor.numpy(), variable.dtype)) is None:
        return None
    verb = f'Use "{shortened(near, 30)}" as' if near else "Cast to"
    return _Remedy(f"{verb} {dtype_name(variable.dtype)}", with_lod(wrap(array), lod_of(tensor)))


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
