"""The search behind `keep_float32`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opstep.analysis.compare.agreement import agree
from opstep.analysis.diagnose.diagnosis import examine
from opstep.analysis.diagnose.health import Health
from opstep.analysis.diagnose.scan import scanning
from opstep.analysis.progress import Progress
from opstep.analysis.repair.converting import Converter
from opstep.analysis.repair.counting import Counting
from opstep.analysis.repair.feed_store import IN_FLIGHT, Arrays
from opstep.analysis.repair.goals import AIM
from opstep.analysis.repair.margin import Margin
from opstep.analysis.repair.narrow_sums import NarrowSums
from opstep.analysis.repair.rounded_weights import read_by, with_rounded
from opstep.analysis.report import counted
from opstep.analysis.workers import Portable, mapped_on, program_of
from opstep.recording.record import Record, is_port
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.precision import PRECISIONS
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.tensor import Tensor
from opstep.session import Session, debug, record_run

Ops = frozenset[str]

_ROUNDING_SHARE = 0.5
"""Rounded weights may use this share of the allowed error. Errors add up as squares, so that leaves 87% of it."""


@dataclass(frozen=True)
class Task:
    """What every run of a search shares. A worker gets it whole."""

    model: Portable
    precision: str
    margin: float
    options: Mapping[str, Any]
    rounded: frozenset[str]
    """The weights that ops in float32 get rounded too."""

    def open(self, feed: Arrays, kept: Ops | None) -> Session:
        """With `kept` None, all is in float32."""
        program = program_of(self.model)
        if kept is None:
            return debug(program, feed, precision="float32", **self.options)
        if read_by(program, kept, self.rounded):
            program = with_rounded(program, PRECISIONS[self.precision], self.rounded)
        return debug(program, feed, precision=self.precision, float32_ops=kept, **self.options)


@dataclass
class Survey:
    """What a run in float32 shows. Ops go by name, and one inside a function by its call, which a file can name."""

    positions: dict[str, int] = field(default_factory=dict)
    """The ops that handle floats, each with the position after its first step."""
    reasons: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, DType] = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)
    failure: str = ""

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step = record.step
        self.ran.add(step.op.name)
        name = self.calls.get(step.op.name, step.op.name)
        if step.entered is not None and (name != step.op.name or not step.op.blocks or "function" in step.op.blocks):
            self.calls.update((inner.name, name) for inner in step.entered.ops)
        floats = any(ref.dtype in FLOATS or (ref.name and ref.dtype is None) for ref in (*step.inputs, *step.outputs))
        gathers = step.left is not None and len(step.inputs) > len(step.op.inputs) + len(step.left.block.outputs)
        if floats and not is_port(step.op, "fetch") and (step.opener is None or gathers):
            self.positions.setdefault(name, step.position + 1)
        for ref, value in zip(step.outputs, record.outputs, strict=True):
            if isinstance(value, Tensor):
                self.dtypes[ref.name] = value.dtype


class Trial(NamedTuple):
    """How a set of ops does on one feed."""

    error: float
    problem: str = ""
    """Why the set will not do, as a clause, or ""."""


def survey(task: Task, feed: Arrays) -> Survey:
    found, session = Survey(), task.open(feed, None)
    rules: list[Counting | Margin] = [Counting()] if task.margin > 1 else []
    if task.precision == "float16":
        rules.append(Margin(task.margin))
    watchers = [found.visit, *(rule.visit for rule in rules)]
    run = record_run(session, scanning(watchers, Progress("", quiet=True)), in_place=True)
    if run.failure:
        return Survey(failure=run.failure.message)
    reasons = {found.calls.get(name, name): reason for rule in rules for name, reason in rule.reasons.items()}
    found.reasons = {name: reason for name, reason in reasons.items() if name in found.positions}
    found.outputs = session.outputs
    session.close()
    return found


def narrow_sums(task: Task, kept: Ops, feed: Arrays) -> dict[str, str]:
    """The ops whose sums the backend gets wrong, each with its reason."""
    found, sums = Survey(), NarrowSums(PRECISIONS[task.precision])
    with contextlib.closing(task.open(feed, kept)) as session:
        record_run(session, scanning([found.visit, sums.visit], Progress("", quiet=True)), in_place=True)
    return {found.calls.get(name, name): reason for name, reason in sums.reasons.items()}


def trial(task: Task, kept: Ops, tolerance: float, case: tuple[Arrays, Arrays]) -> Trial:
    feed, expected = case
    session = task.open(feed, kept)
    try:
        if failure := record_run(session, in_place=True).failure:
            return Trial(math.inf, f"{failure.op} fails")
        agreement = agree(session.outputs, expected, tolerance)
        if not agreement.ok:
            return Trial(agreement.error, agreement.worst.message)
        # A fault that the model has in float32 too is none of float16's making.
        if (faults := _faults(session)) and (own := sorted(faults - _faults(task.open(feed, None)))):
            return Trial(agreement.error, f"diagnose finds a fault at {own[0]}")
        return Trial(agreement.error)
    finally:
        session.close()


def _faults(session: Session) -> set[str]:
    diagnosis = examine(session, own=False, quiet=True)
    if diagnosis.interrupted:
        raise KeyboardInterrupt
    return {str(finding.op) for finding in diagnosis.findings if finding.severity == "fault"}


class Search:
    """Keeps the ops that come near float16's end. For each feed that still fails, it adds as few more as it can."""

    def __init__(self, task: Task, converter: Converter, executor: Executor | None) -> None:
        self._task, self._converter, self._feeds, self._executor = task, converter, converter.feeds, executor
        tolerance = converter.tolerance
        self._tolerance, self._aim = tolerance, tolerance * AIM if task.margin > 1 else tolerance
        self.kept: Ops = frozenset()
        self.positions: dict[str, int] = {}
        """The candidates, with their positions in the first feed's run, or 0 if they did not run there."""
        self.reasons: dict[str, str] = {}
        self.ran: set[str] = set()
        self.trials: dict[tuple[Ops, int], Trial] = {}
        self.unseen: dict[int, Trial] = {}
        """For the feeds that were held out, how the set did that was found without them."""
        self.stages: list[Ops] = [self.kept]
        self._near: dict[int, dict[str, str]] = {}
        self._doubted: set[int] = set()
        """The feeds on which a set must do in ONNX Runtime too."""

    def run(self, progress: Progress) -> None:
        self._progress, feeds = progress, self._feeds
        self._survey()
        self._try(self.kept, feeds.searched[:1], self._aim)
        self._settle(feeds.searched)
        self.unseen = self._try(self.kept, feeds.held_out, self._tolerance)
        if missed := [index for index, found in self.unseen.items() if found.problem]:
            self._settle([*feeds.searched, *missed])
            self._settle(range(len(feeds)), near=False)
        self._confirm()

    def results(self) -> dict[int, Trial]:
        """Those of the present set, by feed."""
        return {index: found for (kept, index), found in self.trials.items() if kept == self.kept}

    def _survey(self) -> None:
        feeds = self._feeds
        cases = ((index, feeds.inputs[index]) for index in range(len(feeds)))
        for index, _, found in mapped_on(self._executor, functools.partial(survey, self._task), cases, IN_FLIGHT):
            if found.failure:
                where = f" with the feed {feeds.labels[index]!r}" if len(feeds) > 1 else ""
                raise UsageError(f"The model does not run even in float32{where}. {found.failure}")
            feeds.expected.append(found.outputs)
            for name, position in found.positions.items():
                self.positions.setdefault(name, 0 if index else position)
            self.ran.update(found.ran)
            self._converter.seen.update(found.dtypes)
            self._near[index] = found.reasons
            self._progress.advance()

    def _settle(self, indices: Sequence[int], near: bool = True) -> None:
        """Widen the set until it does for all these feeds."""
        for index in indices if near else ():
            self.reasons = self._near[index] | self.reasons
        self.kept = self.kept.union(self.reasons)
        while True:
            self.stages.append(self.kept)
            failed = {index: t.error for index, t in self._try(self.kept, indices, self._aim).items() if t.problem}
            if not failed or not self._widen(max(failed, key=failed.__getitem__)):
                return

    def _confirm(self) -> None:
        """A set may pass because two roundings cancel. ONNX Runtime rounds in other places, and shows that."""
        converter, indices = self._converter, range(len(self._feeds))
        while not any(found.problem for found in self.results().values()):
            missed = converter.misses(self.kept, indices).keys() - self._doubted
            # What is wrong there in float32 too is none of the set's making.
            if not missed or not (missed := missed - converter.misses(self.positions, missed).keys()):
                return
            self._doubted |= missed
            self.trials = {key: found for key, found in self.trials.items() if found.problem or key[1] not in missed}
            self._settle(indices, near=False)

    def _widen(self, index: int) -> bool:
        """Add ops, or stop rounding their weights. Returns False if even all the ops will not do."""
        floor, everything = self.kept, frozenset(self.positions)
        if self._task.rounded:
            alone = self._try(everything, [index], self._aim)[index]
            if alone.problem or alone.error > _ROUNDING_SHARE * self._aim:
                self._stop_rounding()
                return True
        if self._keep_sums(index):
            return True
        if floor.issuperset(self.positions) or not self._take(everything, index):
            return False
        self._leave_out([name for name in self.positions if name not in floor], index)
        # Errors do not add up simply, so leaving one op out may free another that was tried before.
        before = None
        while before != self.kept:
            before = self.kept
            for name in [name for name in reversed(self.positions) if name in before - floor]:
                self._take(self.kept - {name}, index)
        for name in self.kept - floor:
            self.reasons[name] = f"without it, {self.trials[self.kept - {name}, index].problem}"
        return self.kept != floor

    def _keep_sums(self, index: int) -> bool:
        """Every long product adds a little error on a device that sums narrow, so no few of them are the cause."""
        if self._task.options.get("backend", "numpy") in ("numpy", "cpu"):
            return False
        work = functools.partial(narrow_sums, self._task, self.kept)
        ((_, _, reasons),) = mapped_on(self._executor, work, [(index, self._feeds.inputs[index])], IN_FLIGHT)
        new = {name: reason for name, reason in reasons.items() if name in self.positions and name not in self.kept}
        self.reasons |= new
        self.kept = self.kept.union(new)
        return bool(new)

    def _stop_rounding(self) -> None:
        """From here on, an op in float32 has its weights in float32 too."""
        converter = self._converter
        self.trials = {key: found for key, found in self.trials.items() if not converter.rounded_for(key[0])}
        converter.rounded = frozenset()
        self._task = replace(self._task, rounded=frozenset())

    def _leave_out(self, names: Sequence[str], index: int) -> None:
        if len(names) > 1:
            for half in (names[len(names) // 2 :], names[: len(names) // 2]):
                if not self._take(self.kept.difference(half), index):
                    self._leave_out(half, index)

    def _take(self, kept: Ops, index: int) -> bool:
        if self._try(kept, [index], self._aim)[index].problem:
            return False
        self.kept = kept
        return True

    def _try(self, kept: Ops, indices: Sequence[int], tolerance: float) -> dict[int, Trial]:
        feeds = self._feeds
        new = (index for index in indices if (kept, index) not in self.trials)
        cases = ((index, (feeds.inputs[index], feeds.expected[index])) for index in new)
        work = functools.partial(trial, self._task, kept, tolerance)
        for index, _, found in mapped_on(self._executor, work, cases, IN_FLIGHT):
            if index in self._doubted and not found.problem and (missed := self._converter.misses(kept, [index])):
                found = Trial(missed[index].error, f"in ONNX Runtime {missed[index].message}")
            self.trials[kept, index] = found
            self._progress.advance(f"{counted(len(self.kept), 'op')} kept so far" if self.kept else "")
        return {index: self.trials[kept, index] for index in indices}
