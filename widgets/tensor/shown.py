"""The tensor on show, alone or beside another and their difference, with what has been worked out about it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opstep.inspection.binding import Binding
from opstep.runtime.errors import UsageError
from opstep.runtime.primitives.statistics import all_finite
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.tensor.difference import difference
from opstep.widgets.tensor.picture import heatmap
from opstep.widgets.tensor.slicing import Slicing
from opstep.widgets.tensor.summary import Summary


class Pairing(NamedTuple):
    """A tensor to show beside the one on show."""

    other: Tensor
    titles: tuple[str, str]
    remark: str


class Shown:
    """One pane, or three. `binding` is the tensor's own, if it has one. `ready` is called if statistics come late."""

    def __init__(self, tensor: Tensor, binding: Binding | None, pairing: Pairing | None, ready: Callable[[], None]):
        self.panes = [tensor]
        self.titles: list[str] = []
        self.remark = ""
        self._tensor, self._binding, self._ready = tensor, binding, ready
        self._summaries: dict[int, Summary] = {}
        self._picture: tuple[object, dict[str, Any]] = None, {}
        if pairing is not None:
            try:
                found = difference(tensor, pairing.other)
            except UsageError as error:
                self.remark = str(error)
            else:
                self.panes, self.titles = [tensor, pairing.other, found.tensor], [*pairing.titles, "Difference"]
                self.remark = f"{pairing.remark} {found.remark}.".strip()

    @property
    def is_paired(self) -> bool:
        return len(self.panes) > 1

    @property
    def measuring(self) -> bool:
        return any(summary.measuring for summary in self._summaries.values())

    def binding_of(self, pane: int) -> Binding | None:
        """The session's value, if the pane shows that."""
        return self._binding if pane == 0 else None

    def summary(self, pane: int) -> dict[str, Any] | None:
        if pane not in self._summaries:
            self._summaries[pane] = Summary(self.panes[pane], self.binding_of(pane), self._ready)
        return self._summaries[pane].data()

    def picture(self, slicing: Slicing, stored: bool) -> dict[str, Any]:
        """It is made again only for another slice, and not when the cursor moves within one."""
        roles = slicing.roles()
        fixed = [place for place, role in zip(slicing.cursor, roles, strict=True) if role == "index"]
        if (key := (slicing.heat_parts(), fixed, roles, stored)) != self._picture[0]:
            tensors = [self._tensor.stored()] if stored else self.panes
            finite = self.is_paired or bool(self._binding and self._binding.is_finite()) or all_finite(self._tensor)
            self._picture = key, {"heat": heatmap(tensors, slicing, finite=finite, difference=self.is_paired)}
        return self._picture[1]

    def abandon(self) -> None:
        for summary in self._summaries.values():
            summary.abandon()
