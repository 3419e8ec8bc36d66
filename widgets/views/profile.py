"""The profile table."""

from opstep.inspection.profile import Cost, Costs
from opstep.widgets.text import byte_size, counted, duration, op_label, shortened
from opstep.widgets.views.base import Data, ListView


class ProfileView(ListView):
    name = "profile"
    _by, _order = "op", "seconds"
    _module: tuple[str, ...] = ()
    """By module, the table shows one level at a time: the members of this one."""
    _costs: Costs | None = None
    _made_at: object = None
    _sorted_for: object = None

    def render(self) -> Data:
        moment = self.seen.position, self.seen.revision
        if moment != self._made_at and not self.seen.running:
            self._costs, self._made_at = Costs(self.session), moment
        if (wanted := (self._made_at, self._arrangement)) != self._sorted_for:
            self._rows = sorted(self._grouped(), key=lambda cost: -getattr(cost, self._order))
            self._sorted_for = wanted
        whole = self._costs.whole if self._costs and self._costs.by_op else None
        empty = "No op of this module has run." if whole else "No step has been taken."
        return {
            **self.window(self._rows, self._row, "The profile shows when the run stops." if not self._costs else empty),
            "by": self._by,
            "order": self._order,
            "module": [shortened(name, 40) for name in self._module] if self._by == "module" else None,
            "summary": f"The last {counted(whole.steps, 'step')} took {duration(whole.seconds)}" if whole else "",
        }

    def on_arrange(self, by: str, order: str) -> None:
        self._by, self._order = by, "bytes" if order == "bytes" else "seconds"
        self.rearranged()

    def on_enter(self, name: str) -> None:
        self._module += (name,)
        self.rearranged()

    def on_leave(self, depth: int) -> None:
        self._module = self._module[:depth]
        self.rearranged()

    def _grouped(self) -> list[Cost]:
        if self._costs is None:
            return []
        match self._by:
            case "type":
                return self._costs.by_type()
            case "backend":
                return self._costs.by_backend()
            case "module":
                return self._costs.by_module(self._module)
        return self._costs.by_op

    def _row(self, cost: Cost) -> Data:
        assert self._costs is not None
        label, action = cost.name, None
        if self._by == "op":
            label, action = op_label(self._costs.ops[cost.name]), "select_op"
        elif self._by == "module" and cost.name:
            action = "enter"
        elif self._by == "module":
            label = "its own ops" if self._module else "ops in no module"
        return {
            "name": cost.name,
            "label": label,
            "action": action,
            "calls": f"{cost.steps:,}",
            "time": duration(cost.seconds),
            "share": cost.seconds / (self._costs.whole.seconds or 1),
            "bytes": byte_size(cost.bytes),
            "backends": ", ".join(sorted(cost.backends)),
        }
