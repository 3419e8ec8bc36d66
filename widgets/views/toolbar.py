"""The buttons, the backend menu and the timeline."""

import threading
from functools import cached_property
from typing import ClassVar

from opstep.runtime.backends import available_backends
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.calls_strip import CallsStrip

_MARK_SLOTS = 150
_MARK_TEXTS = {"breakpoint": "Breakpoint", "non-finite": "NaN or Inf appears", "edit": "Edit"}


class ToolbarView(View):
    name = "toolbar"
    _backends: ClassVar[list[str] | None] = None
    """Found when the menu is first opened, since that imports torch."""
    _finder: threading.Thread | None = None

    def render(self) -> Data:
        seen = self.seen
        extent = max(seen.position + seen.blocks.ops_left(), seen.steps.horizon)
        pairs = ", ".join(f"{output} → {feed}" for output, feed in self.workspace.pairs(self.seen).items())
        return {
            "call": seen.call,
            "stable": self._strip.render(seen, self.workspace),
            "position": seen.position,
            "recorded": seen.steps.horizon,
            "extent": extent,
            "open": seen.blocks.may_add_steps(),
            "marks": self._marks(extent),
            "enabled": self._enabled(),
            "feedBack": shortened(f"Start call {seen.call + 1} with outputs as inputs: {pairs}", 400),
            "backend": self.session.backend,
            "backends": self._backends,
            "loops": [
                {"name": block.opener.name, "label": shortened(str(block.opener), 80), "iteration": block.iteration}
                for block in seen.blocks.open()
                if block.opener and block.iteration is not None
            ],
        }

    def awaits_work(self) -> bool:
        return self._finder is not None and self._finder.is_alive()

    def on_command(self, command: str) -> None:
        session = self.session
        if command in ("step", "back", "over", "out", "restart"):
            self.workspace.selection = None
        match command:
            case "pause":
                self.workspace.runner.pause(session)
            case "step" | "back" | "restart" | "undo":
                getattr(session, command)()
            case "feed_back":
                session.restart(carry=self.workspace.pairs(self.seen))
            case _:
                moves = {"over": session.step_over, "out": session.step_out, "reverse": session.reverse_cont}
                self.in_background({**moves, "continue": session.cont}[command])

    def on_list_backends(self) -> None:
        def find() -> None:
            ToolbarView._backends = available_backends()
            self.draw_soon()

        if self._backends is None:
            self._finder = threading.Thread(target=find, name="opstep-backends", daemon=True)
            self._finder.start()

    def on_switch_backend(self, name: str) -> None:
        self.session.backend = name

    @cached_property
    def _strip(self) -> CallsStrip:
        return CallsStrip()

    def _enabled(self) -> list[str]:
        seen, done = self.seen, self.session.done
        if seen.running:
            return ["pause"]
        conditions = {
            "reverse back": seen.can_go_back,
            "step over continue": seen.can_go_on,
            "out": len(seen.blocks.open()) > 1,
            "restart": True,
            "feed_back": done and bool(self.workspace.pairs(self.seen)),
            "undo": seen.can_undo,
        }
        return [command for commands, holds in conditions.items() if holds for command in commands.split()]

    def _marks(self, extent: int) -> list[Data]:
        """Of the marks of one kind that would lie on top of each other, the first."""
        marks = self.workspace.marks
        marks.update(self.seen)
        slots: dict[tuple[str, int], int] = {}
        for kind, positions in zip(_MARK_TEXTS, (marks.breakpoints, marks.non_finite, marks.edits), strict=True):
            for position in positions:
                slots.setdefault((kind, position * _MARK_SLOTS // max(extent, 1)), position)
        return [
            {"kind": kind, "position": position, "text": f"{_MARK_TEXTS[kind]} at step {position:,}"}
            for (kind, _), position in slots.items()
        ]
