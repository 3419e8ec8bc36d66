"""The chain of scopes."""

from collections.abc import Sequence

from opstep.control.scope import ROOT
from opstep.runtime.values.ref import Ref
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
            scopes = ((depth, seen.names(depth)) for depth in range(len(seen.frames) - 1, ROOT - 1, -1))
            if wanted:
                scopes = ((depth, [name for name in names if wanted in name.lower()]) for depth, names in scopes)
            self._scopes, self._listed_at = [scope for scope in scopes if scope[1]], moment
        total = sum(len(names) + 1 for _, names in self._scopes)
        return {**self.window(range(total), self._row, "No variable matches."), "filter": self._filter}

    def on_filter(self, text: str) -> None:
        self._filter, self._start = text, 0

    def on_select_variable(self, name: str, depth: int) -> None:
        with self.seen.reading():
            if depth < len(self.seen.frames):
                self.select_variable(self.seen.frames[max(depth, 0)].block, name, reveal=True)

    def _title(self, depth: int) -> str:
        frame = self.seen.frames[max(depth, 0)]
        if frame.opener is None:
            return "Weights" if depth == ROOT else "This run"
        if depth == 1 and self.seen.task:
            return f"Task {task_label(self.seen, self.seen.task)}"
        iteration = f", iteration {frame.iteration:,}" if frame.opener.control.repeats else ""
        return shortened(str(frame.opener.op), 80) + iteration

    def _row(self, place: int) -> Data:
        for depth, names in self._scopes:
            if place <= len(names):
                heading = f"{self._title(depth)} ({len(names):,})"
                return self._variable(depth, names[place - 1]) if place else {"heading": heading}
            place -= len(names) + 1
        raise IndexError(place)

    def _variable(self, depth: int, name: str) -> Data:
        block, ref = self.seen.frames[max(depth, 0)].block, self.seen.ref(name, depth)
        chosen = self.workspace.chosen(self.seen)
        row = {"name": name, "depth": depth, "selected": bool(chosen and chosen.variable == Named(block, name))}
        if ref is None:
            return {**row, "written": False, "type": str(block.variables[name]), "range": "not written yet"}
        declared = block.variables.get(name)
        facts = {"type": type_text(declared, ref), "place": ref.place, "bytes": byte_size(stored_bytes(declared, ref))}
        return {**row, "written": True, **facts, **self._range(ref)}

    def _range(self, ref: Ref) -> Data:
        """Scrolling past a value neither computes it again nor reads a huge one."""
        cheap = self.seen.is_kept(ref) and ref.nbytes <= _MEASURED_UNASKED and not self.seen.running
        if not (cheap or ref.known("statistics")):
            return {"range": "…" if self.seen.running else "select to measure"}
        if (summary := self.seen.statistics(ref)) is None:
            return {"range": ""}
        parts = ["NaN"] * bool(summary.nans) + ["Inf"] * bool(summary.pos_infs + summary.neg_infs)
        if summary.min is not None:
            low, high = number(summary.min, 3), number(summary.max, 3)
            parts.append(low if summary.min == summary.max else f"{low} … {high}")
        return {"range": ", ".join(parts), "bad": summary.first_non_finite is not None}
