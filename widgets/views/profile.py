"""The profile table."""

from collections.abc import Mapping, Sequence

from opstep.inspection.profile import Cost, costs_of
from opstep.widgets.text import byte_size, duration, op_label
from opstep.widgets.views.base import Data, ListView


class ProfileView(ListView):
    name = "profile"
    _by, _order = "op", "seconds"
    _costs: Mapping[str, Sequence[Cost]] = {}
    _made_at: object = None
    _arranged_for: object = None

    def render(self) -> Data:
        moment = self.seen.position, self.seen.revision
        if moment != self._made_at and not self.seen.running:
            self._costs, self._made_at = costs_of(self.session), moment
        if (arrangement := (self._made_at, self._by, self._order)) != self._arranged_for:
            self._rows = sorted(self._costs.get(self._by, ()), key=lambda cost: -getattr(cost, self._order))
            self._steps = sum(cost.steps for cost in self._costs.get("op", ()))
            self._seconds = sum(cost.seconds for cost in self._costs.get("op", ()))
            self._arranged_for = arrangement
        empty = "These ops belong to no module." if self._steps else "No step has been taken."
        summary = f"The last {self._steps:,} steps took {duration(self._seconds)}" if self._steps else ""
        return {**self.window(self._rows, self._row, empty), "by": self._by, "order": self._order, "summary": summary}

    def on_arrange(self, by: str, order: str) -> None:
        self._by, self._order, self._start = by, "bytes" if order == "bytes" else "seconds", 0

    def _row(self, cost: Cost) -> Data:
        return {
            "name": cost.name,
            "label": op_label(cost.op) if cost.op else cost.name,
            "op": cost.op is not None,
            "calls": f"{cost.steps:,}",
            "time": duration(cost.seconds),
            "share": cost.seconds / (self._seconds or 1),
            "bytes": byte_size(cost.bytes),
        }
