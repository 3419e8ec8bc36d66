"""What all the panels of one session share: the selection, the last refusal, and the moves under way."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.marks import Marks
from opstep.inspection.runner import Runner
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import Error
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.values.tensor import Tensor
from opstep.session import Session

ALARMS = ("error", "breakpoint", "watch", "deadlock")
"""The reasons for a stop that turn the panels to its op."""


class Named(NamedTuple):
    """A variable, with the block that it belongs to."""

    block: Block
    name: str


@dataclass(frozen=True, eq=False)
class Selection:
    op: Op | None = None
    variable: Named | None = None
    port: tuple[str, int] | None = None
    """ "feed" or "fetch", and the col."""
    reveal: bool = False
    """Whether the graph should go to it."""
    index: tuple[int, ...] | None = None
    """The element of the variable that the tensor panel should go to."""
    item: int | None = None
    """Which of a sequence's tensors has that element."""
    task: int | None = None
    """Which one is meant, where several are in the op's block."""


@dataclass(frozen=True, eq=False)
class Pin:
    """A tensor that is kept to look at and compare with, wherever the run goes."""

    name: str
    origin: str
    tensor: Tensor


@dataclass
class Workspace:
    selection: Selection | None = None
    """With none, the panels follow the run."""
    refusal: str = ""
    carry: dict[str, str] | None = None
    runner: Runner = field(default_factory=Runner)
    finding: Finding | None = None
    """The one that was clicked."""
    diagnosing: Session | None = None
    """The fork that the Diagnose button is running."""
    diagnoser: Runner = field(default_factory=Runner)
    pins: list[Pin] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    _found: tuple[object, object] = (None, None)
    """The findings last seen, and the run that they came for."""
    _compared: tuple[object, object] = (None, None)
    """The same for the rows of a comparison."""
    _stop: object = None

    def notice(self, seen: Inspector) -> None:
        """Take note of what the next change may hide. Not every change is drawn, and not every panel."""
        self.findings_are_stale(seen)
        self.comparison_is_stale(seen)
        self.marks.note_stop(seen)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Show what a click was refused for, until the next click."""
        self.refusal = ""
        try:
            yield
        except Error as error:
            self.refusal = str(error)
        except Exception as error:
            logging.getLogger("opstep.widgets").debug("A click failed", exc_info=True)
            self.refusal = f"That failed: {error!r}"

    def pause(self, session: Session) -> None:
        """End the move and the diagnosis that the panels have under way."""
        if self.runner.busy:
            self.runner.pause(session)
        if (twin := self.diagnosing) is not None:
            self.diagnoser.pause(twin)

    def pairs(self, seen: Inspector) -> dict[str, str]:
        """Which output is fed back into which input."""
        if self.carry is None:
            self.carry = seen.guess_carry()
        return self.carry

    def findings_are_stale(self, seen: Inspector) -> bool:
        """Whether the run has changed since the findings were first seen. New ones unselect the clicked one."""
        if seen.findings is not self._found[0]:
            self._found = seen.findings, seen.run_mark
            self.finding = self.finding if any(each is self.finding for each in seen.findings) else None
        return self._found[1] != seen.run_mark

    def comparison_is_stale(self, seen: Inspector) -> bool:
        if seen.compared is not self._compared[0]:
            self._compared = seen.compared, seen.run_mark
        return bool(seen.compared) and self._compared[1] != seen.run_mark

    def chosen(self, seen: Inspector) -> Selection | None:
        """The user's selection, unless the run has since stopped for an op of its own."""
        if seen.stop is not self._stop and seen.stop.reason in ALARMS and seen.position:
            self.selection = None
        self._stop = seen.stop
        return self.selection

    def subject(self, seen: Inspector) -> Selection:
        """The op and the variable to show."""
        chosen = self.chosen(seen) or Selection()
        if chosen.variable is not None:
            return replace(chosen, task=seen.ops.task_of(chosen.op)) if chosen.op and chosen.task is None else chosen
        alarming = next(iter(seen.ops.failed()), seen.stop.op) if seen.stop.reason in ALARMS else None
        op = chosen.op or alarming or seen.ops.last() or seen.ops.next()
        if op is None or (block := seen.blocks.of(op)) is None:
            return Selection()
        structure = structure_of(block)
        reads, writes = (
            [Named(seen.blocks.owner(block, name), name) for name in names[structure.indices[op.name]] if name]
            for names in (structure.reads, structure.writes)
        )
        reads.sort(key=lambda variable: variable.name in variable.block.weights)
        last = seen.steps.last()
        follows_the_run = chosen.op is None and alarming is None
        ops = seen.in_task(last.task if last and follows_the_run else chosen.task).ops
        task, status = ops.task_of(op), ops.status(op)
        wants_output = status == "done" or (chosen.op is not None and op is not alarming)
        return Selection(op, next(iter(writes + reads if wants_output else reads + writes), None), task=task)


def workspace_of(session: Session) -> Workspace:
    workspace: Workspace = vars(session).setdefault("_workspace", Workspace())
    return workspace
