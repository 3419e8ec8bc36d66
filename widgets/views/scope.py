"""The chain of scopes."""

from collections.abc import Sequence

from opstep.inspection.binding import Binding
from opstep.inspection.values import WEIGHTS
from opstep.widgets.text import byte_size, number, shortened, stored_bytes, type_text
from opstep.widgets.views.base import Data, ListView
from opstep.widgets.views.channels import task_label
from opstep.widgets.workspace import Named

_MEASURED_UNASKED = 64 << 20


class ScopeView(ListView):
    name = "scope"
    _filter = ""
    _scopes: Sequence[tuple[int, list[str]]] = ()
    _listed_at: object = None

    def render(self) -> Data:
        seen, wanted = self.seen, self._filter.lower()
        moment = seen.position, seen.run_mark, wanted
        if moment != self._listed_at:
            scopes = (
                (depth, seen.values.names(depth)) for depth in range(len(seen.blocks.open()) - 1, WEIGHTS - 1, -1)
            )
            if wanted:
                scopes = ((depth, [name for name in names if wanted in name.lower()]) for depth, names in scopes)
            self._scopes, self._listed_at = [scope for scope in scopes if scope[1]], moment
        total = sum(len(names) + 1 for _, names in self._scopes)
        return {**self.window(range(total), self._row, "No variable matches."), "filter": self._filter}

    def on_filter(self, text: str) -> None:
        self._filter, self._start = text, 0

    def on_select_variable(self, name: str, depth: int) -> None:
        with self.seen.reading():
            if depth < len(self.seen.blocks.open()):
                self.select_variable(self.seen.blocks.open()[max(depth, 0)].block, name, reveal=True)

    def _title(self, depth: int) -> str:
        block = self.seen.blocks.open()[max(depth, 0)]
        if block.opener is None:
            return "Weights" if depth == WEIGHTS else "This run"
        if depth == 1 and self.seen.tasks.current:
            return f"Task {task_label(self.seen, self.seen.tasks.current)}"
        iteration = f", iteration {block.iteration:,}" if block.iteration is not None else ""
        return shortened(str(block.opener), 80) + iteration

    def _row(self, place: int) -> Data:
        for depth, names in self._scopes:
            if place <= len(names):
                heading = f"{self._title(depth)} ({len(names):,})"
                return self._variable(depth, names[place - 1]) if place else {"heading": heading}
            place -= len(names) + 1
        raise IndexError(place)

    def _variable(self, depth: int, name: str) -> Data:
        block, binding = self.seen.blocks.open()[max(depth, 0)].block, self.seen.values.in_scope(name, depth)
        chosen = self.workspace.chosen(self.seen)
        row = {"name": name, "depth": depth, "selected": bool(chosen and chosen.variable == Named(block, name))}
        if binding is None:
            return {**row, "written": False, "type": str(block.variables[name]), "range": "not written yet"}
        declared = block.variables.get(name)
        facts = {
            "type": type_text(declared, binding),
            "place": binding.place,
            "bytes": byte_size(stored_bytes(declared, binding)),
        }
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
