"""The chain of scopes, and the variables of the blocks that have finished."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opstep.inspection.binding import Binding
from opstep.inspection.blocks import BlockRun
from opstep.inspection.frames import Viewpoint
from opstep.inspection.values import WEIGHTS
from opstep.runtime.ir.program import Block
from opstep.widgets.query import index_of
from opstep.widgets.text import block_label, byte_size, number, shortened, stored_bytes, type_text
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.views.channels import task_label
from opstep.widgets.workspace import Named

_MEASURED_UNASKED = 64 << 20


class _Section(NamedTuple):
    title: str
    block: Block
    names: list[str]
    depth: int | None = None
    """For an open scope."""
    exit: int | None = None
    """For a block that has finished."""


class ScopeView(ListView):
    name = "scope"
    _filter = ""
    _sections: Sequence[_Section] = ()
    _listed_at: object = None

    def render(self) -> Data:
        moment = self.seen.position, self.seen.revision, self.seen.run_mark, self._filter
        if moment != self._listed_at:
            self._sections = [section for section in map(self._filtered, self._all_sections()) if section.names]
            self._listed_at = moment
        total = sum(len(section.names) + 1 for section in self._sections)
        return {**self.window(range(total), self._row, "No variable matches."), "filter": self._filter}

    def on_filter(self, text: str) -> None:
        self._filter = text
        self.rearranged()

    def on_select_variable(self, name: str, depth: int | None, exit: int | None = None) -> None:
        with self.seen.reading():
            for section in self._sections:
                if section.depth == depth and exit in (None, section.exit) and name in section.names:
                    self.select_variable(section.block, name, reveal=True, exit=section.exit)
                    return

    def _all_sections(self) -> Iterator[_Section]:
        seen = self.seen
        opened = seen.blocks.open()
        for depth, run in reversed(list(enumerate(opened))):
            yield _Section(self._title(run, depth), run.block, seen.values.names(depth), depth)
        for run in () if seen.running else seen.blocks.finished():
            names = [*reversed([*run.block.variables])]
            yield _Section(f"{self._title(run)}, finished", run.block, names, exit=run.exit)
        yield _Section("Weights", opened[0].block, seen.values.names(WEIGHTS), WEIGHTS)

    def _filtered(self, section: _Section) -> _Section:
        if not self._filter.strip():
            return section
        return section._replace(names=index_of(section.block).variables(self._filter, section.names))

    def _title(self, run: BlockRun, depth: int | None = None) -> str:
        if run.opener is None:
            return "This run"
        if depth == 1 and self.seen.tasks.current:
            return f"Task {task_label(self.seen, self.seen.tasks.current)}"
        title = shortened(str(run.opener), 80)
        if run.iteration is not None:
            return f"{title}, iteration {run.iteration:,}"
        return f"{title}, {block_label(run.opener, run.block)}" if len(run.opener.blocks) > 1 else title

    def _row(self, place: int) -> Data:
        for section in self._sections:
            if place == 0:
                return {"heading": f"{section.title} ({len(section.names):,})"}
            if place <= len(section.names):
                return self._variable(section, section.names[place - 1])
            place -= len(section.names) + 1
        raise IndexError(place)

    def _variable(self, section: _Section, name: str) -> Data:
        block = section.block
        if section.exit is None:
            binding = self.seen.values.in_scope(name, section.depth)
        else:
            binding = self.seen.viewing(Viewpoint(exit=section.exit)).values.in_block(block, name)
        chosen = self.workspace.chosen(self.seen)
        selected = chosen is not None and chosen.variable == Named(block, name)
        row = {"name": name, "depth": section.depth, "exit": section.exit, "selected": selected}
        if binding is None:
            return {**row, "written": False, "type": str(block.variables[name]), "range": "not written yet"}
        declared = block.variables.get(name)
        size = byte_size(stored_bytes(declared, binding))
        facts = {"type": type_text(declared, binding), "place": binding.place, "bytes": size}
        return {**row, "written": True, **facts, **self._range(binding)}

    def _range(self, binding: Binding) -> Data:
        """Scrolling past a value neither computes it again nor reads a huge one."""
        cheap = binding.is_kept and binding.nbytes <= _MEASURED_UNASKED and not self.seen.running
        if not (cheap or binding.known_statistics):
            return {"range": "…" if self.seen.running else "select to measure"}
        if (summary := binding.statistics()) is None:
            return {"range": ""}
        parts = [word for word, count in [("NaN", summary.nans), ("Inf", summary.pos_infs + summary.neg_infs)] if count]
        if summary.min is not None:
            low, high = number(summary.min, 3), number(summary.max, 3)
            parts.append(low if summary.min == summary.max else f"{low} … {high}")
        return {"range": ", ".join(parts), "bad": summary.first_non_finite is not None}
