"""What all the panels of one session share: the selection, the last refusal, and the moves under way."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakSet

from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.frames import Viewpoint
from opstep.inspection.marks import Marks
from opstep.inspection.results import Stored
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
    exit: int | None = None
    """Which finished run of the op's block is meant. By default it is the open one, or else the last."""

    @property
    def viewpoint(self) -> Viewpoint:
        return Viewpoint(self.task, self.exit)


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
    tokenizer: Any = None
    """Its `decode` turns a generation's ids into text."""
    pins: list[Pin] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    watchers: WeakSet[object] = field(default_factory=WeakSet)
    """The presenters whose panels a page has said that it shows."""
    _latest: Stored | None = None
    """The result that came last."""
    _analysis: str = ""
    """The analysis whose findings are on show."""
    _selected_in: int = 0
    """The session's revision when the selection was last looked at."""
    _stop: object = None
    _subject: tuple[object, Selection] = None, Selection()

    def notice(self, seen: Inspector) -> None:
        """Take note of what the next change may hide. Not every change is drawn, and not every panel."""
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

    def result(self, seen: Inspector) -> Stored | None:
        """The result whose findings are on show: the one that the user chose, until a new one comes."""
        latest = next(reversed(seen.results.values()), None)
        if latest is not self._latest:
            self._latest, self._analysis = latest, latest.analysis if latest else ""
            if latest is None or not any(each is self.finding for each in latest.findings):
                self.finding = None
        return seen.results.get(self._analysis)

    def choose_result(self, seen: Inspector, analysis: str) -> None:
        if analysis in seen.results and self.result(seen) is not seen.results[analysis]:
            self._analysis, self.finding = analysis, None

    def chosen(self, seen: Inspector) -> Selection | None:
        """The user's selection, unless the run has since stopped for an op of its own."""
        if seen.stop is not self._stop and seen.stop.reason in ALARMS and seen.position:
            self.selection = None
        self._stop = seen.stop
        chosen = self.selection
        if chosen and chosen.exit is not None and (chosen.exit >= seen.position or seen.revision != self._selected_in):
            self.selection = replace(chosen, exit=None)  # That run of the block is no longer in the past.
        self._selected_in = seen.revision
        return self.selection

    def subject(self, seen: Inspector) -> Selection:
        """The op and the variable to show, with the task and the run of their block.

        Several views ask at each drawing, so the answer is kept until the run or the selection changes.
        """
        chosen = self.chosen(seen)
        moment = chosen, seen.stop, seen.position, seen.revision, seen.run_mark
        if moment != self._subject[0]:
            self._subject = moment, self._find_subject(seen, chosen or Selection())
        return self._subject[1]

    def _find_subject(self, seen: Inspector, chosen: Selection) -> Selection:
        if chosen.variable is not None:
            return _placed(seen, chosen)
        alarming = next(iter(seen.ops.failed()), seen.stop.op) if seen.stop.reason in ALARMS else None
        op = chosen.op or alarming or seen.ops.last() or seen.ops.next()
        if op is None or (block := seen.blocks.of(op)) is None:
            return Selection()
        last = seen.steps.last()
        follows_the_run = chosen.op is None and alarming is None
        subject = _placed(
            seen, Selection(op, task=last.task if last and follows_the_run else chosen.task, exit=chosen.exit)
        )
        if op is alarming and (bad := seen.ops.bad_element()):
            return replace(subject, variable=Named(seen.blocks.owner(block, bad[0]), bad[0]), index=bad[1])
        ops, structure = seen.viewing(subject.viewpoint).ops, structure_of(block)
        reads, writes = ops.inputs_by_interest(op), list(filter(None, structure.writes[structure.indices[op.name]]))
        wants_output = ops.status(op) == "done" or (chosen.op is not None and op is not alarming)
        names = writes + reads if wants_output else reads + writes
        return replace(subject, variable=Named(seen.blocks.owner(block, names[0]), names[0]) if names else None)


def last_exit(seen: Inspector, block: Block) -> int | None:
    """For a block that is not open, the exit of its last run."""
    exits = seen.blocks.exits(block) if seen.blocks.standing(block) == "closed" else ()
    return exits[-1] if exits else None


def _placed(seen: Inspector, selection: Selection) -> Selection:
    """With the run and the task that it leaves open filled in."""
    op, variable = selection.op, selection.variable
    block = seen.blocks.of(op) if op else variable and variable.block
    if selection.exit is None and block:
        selection = replace(selection, exit=last_exit(seen, block))
    return replace(selection, task=seen.viewing(selection.viewpoint).ops.task_of(op)) if op else selection


def workspace_of(session: Session) -> Workspace:
    workspace: Workspace = vars(session).setdefault("_workspace", Workspace())
    return workspace
