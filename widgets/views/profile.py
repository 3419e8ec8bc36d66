"""The profile table."""

from opstep.history.profile import Profile, ProfileRow
from opstep.widgets.text import byte_size, duration, op_label
from opstep.widgets.views.base import Data, ListView


class ProfileView(ListView):
    name = "profile"
    _by, _order = "op", "seconds"
    _profile = Profile(())
    _made_at: object = None
    _arranged_for: object = None

    def render(self) -> Data:
        moment = self.seen.position, self.seen.revision
        if moment != self._made_at and not self.seen.running:
            self._profile, self._made_at = self.session.profile(), moment
            self._ops = {step.op.name: step.op for step in self._profile._steps}
        profile = self._profile
        if (arrangement := (self._made_at, self._by, self._order)) != self._arranged_for:
            found = {"op": profile.ops, "module": profile.modules}.get(self._by)
            found = _by_type(profile.ops) if found is None else found
            self._rows = sorted(found, key=lambda row: -getattr(row, self._order))
            self._steps, self._arranged_for = sum(row.steps for row in profile.ops), arrangement
        rows, steps = self._rows, self._steps
        empty = "These ops belong to no module." if steps else "No step has been taken."
        summary = f"The last {steps:,} steps took {duration(profile.seconds)}" if steps else ""
        return {**self.window(rows, self._row, empty), "by": self._by, "order": self._order, "summary": summary}

    def on_arrange(self, by: str, order: str) -> None:
        self._by, self._order, self._start = by, "bytes" if order == "bytes" else "seconds", 0

    def _row(self, row: ProfileRow) -> Data:
        return {
            "name": row.name,
            "label": op_label(self._ops[row.name]) if self._by == "op" else row.name,
            "op": self._by == "op",
            "calls": f"{row.steps:,}",
            "time": duration(row.seconds),
            "share": row.seconds / (self._profile.seconds or 1),
            "bytes": byte_size(row.bytes),
        }


def _by_type(ops: list[ProfileRow]) -> list[ProfileRow]:
    totals: dict[str, ProfileRow] = {}
    for op in ops:
        total = totals.get(op.type) or ProfileRow(op.type, op.type, 0, 0.0, 0)
        totals[op.type] = ProfileRow(
            op.type, op.type, total.steps + op.steps, total.seconds + op.seconds, total.bytes + op.bytes
        )
    return list(totals.values())
