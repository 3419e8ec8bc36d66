"""What views share: selecting, starting a long move, and lists of which only a window is sent."""

import glob
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

from opstep.inspection import Inspector
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Block, Op
from opstep.session import Session
from opstep.widgets.workspace import Named, Selection, Workspace

Data: TypeAlias = dict[str, Any]
T = TypeVar("T")

_MAX_ROWS = 200
_CARDS = 16


class View(ABC):
    """A method `on_NAME` answers the action NAME of the panel in static/ that has the view's name."""

    name: ClassVar[str]

    def __init__(self, session: Session, seen: Inspector, workspace: Workspace, draw_soon: Callable[[], None]) -> None:
        self.session, self.seen, self.workspace, self.draw_soon = session, seen, workspace, draw_soon

    @abstractmethod
    def render(self) -> Data:
        """What to draw. The entry "stable", for what is large and seldom changes, is sent only when it has."""

    def is_slow(self) -> bool:
        """Whether `render` has work ahead that the answer to a click should not wait for."""
        return False

    def awaits_work(self) -> bool:
        """Whether work in the background, such as a layout, will have the view drawn again."""
        return False

    def on_select_op(self, name: str, task: int | None = None) -> None:
        with self.seen.reading():
            self.workspace.selection = Selection(self.seen.ops.named(name), reveal=True, task=task)

    def on_seek(self, position: int) -> None:
        self.in_background(lambda: self.session.seek(position))

    def on_seek_call(self, call: int, position: int | None = None) -> None:
        """By default to as far as the call has run, where its values are."""

        def move() -> None:
            if self.session.seek_call(call).reason == "start":
                self.session.seek(self.seen.steps.horizon if position is None else position)

        self.in_background(move)

    def on_iteration(self, name: str, iteration: int) -> None:
        self.in_background(lambda: self.session.seek_iteration(iteration, name))

    def select_variable(self, block: Block, name: str, *, reveal: bool, exit: int | None = None) -> None:
        """Select a variable with the op that writes it or, for a weight or an input, the first that reads it."""
        owner = self.seen.blocks.owner(block, name)
        ops = [owner.ops[index] for index in structure_of(owner).writers(name)]
        ops += [block.ops[index] for index in structure_of(block).readers(name)[:1]]
        self.workspace.selection = Selection(next(iter(ops), None), Named(owner, name), reveal=reveal, exit=exit)

    def toggle_breakpoint(self, op: Op) -> None:
        pattern = glob.escape(op.name)
        present = self.seen.breakpoints.on(op)
        if own := [each for each in present if str(each) in (f'"{pattern}"', f'"{op.name}"')]:
            for each in own:
                each.remove()
        elif wider := [each for each in present if each.enabled]:
            raise UsageError(f"{op} is covered by the breakpoint {wider[0]}. Change that in the Breakpoints panel.")
        else:
            self.session.break_at(pattern)

    def go_and_select(self, call: int, position: int | None, selection: Callable[[], Selection]) -> None:
        """The selection is worked out once the session is there."""

        def move() -> None:
            if position is not None and call != self.seen.call:
                self.session.seek_call(call)
            if position is not None and position != self.seen.position:
                self.session.seek(position)
            with self.seen.reading():
                self.workspace.chosen(self.seen)  # A stop that has not been drawn yet would undo the selection.
                self.workspace.selection = selection()
            self.seen.announce()

        self.in_background(move)

    def in_background(self, move: Callable[[], object]) -> None:
        def run() -> None:
            with self.workspace.refusing():
                move()
            if self.workspace.refusal:
                self.seen.announce()

        self.workspace.runner.start(self.session, run)


class ListView(View):
    _start, _count = 0, 16
    _arrangement = 0

    def on_scroll(self, start: int, count: int = 16) -> None:
        self._start, self._count = max(start, 0), min(count, _MAX_ROWS)

    def rearranged(self) -> None:
        """Go back to the top, after a change of order or filter."""
        self._start = 0
        self._arrangement += 1

    def window(self, items: Sequence[T], row: Callable[[T], Data], empty: str) -> Data:
        start = max(min(self._start, len(items) - self._count), 0)
        rows = [row(item) for item in items[start : start + self._count]]
        return {"total": len(items), "start": start, "rows": rows, "empty": empty, "arrangement": self._arrangement}


class CardsView(View):
    """A list of cards that differ in height. It is sent from the top, and grows on request."""

    _count = _CARDS
    _arrangement = 0

    def on_more(self) -> None:
        self._count += _CARDS

    def rearranged(self) -> None:
        self._count = _CARDS
        self._arrangement += 1

    def cards(self, items: Sequence[T], card: Callable[[T], Data]) -> Data:
        rows = [card(item) for item in items[: self._count]]
        return {"rows": rows, "more": len(items) - len(rows), "arrangement": self._arrangement}
