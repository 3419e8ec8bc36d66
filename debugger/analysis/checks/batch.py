"""`check_batch`: whether each row of a batch gives what it gives alone, and without its padding."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from opstep.analysis.checks.leaks import Cause, LeakSearch, twin_steps
from opstep.analysis.checks.row_outputs import RowOutputs, row_outputs
from opstep.analysis.checks.rows import Pick, Rows
from opstep.analysis.compare.agreement import Agreement, Difference, default_tolerance
from opstep.analysis.diagnose.failure import failure_findings
from opstep.analysis.diagnose.meaning import meaning
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, counted, described, ranked
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op, Program, Variable
from opstep.runtime.loading import Model
from opstep.session import Session, debug, options_of, record_run

_ROWS_SEARCHED = 3
"""The worst row may differ by a rounding that flipped a choice, while another shows a real dependence."""

Kind = Literal["batch", "padding"]
_DEPENDS_ON: dict[Kind, str] = {"batch": "the other rows", "padding": "its padding"}
_ADVICE: dict[Kind, str] = {
    "batch": "Have the op work on each row by itself: check its axes and any size that it takes from the batch.",
    "padding": "Apply the mask before this op, and take lengths and positions from the mask, not from the shape.",
}
_FOR_QUANTIZERS = "It takes one scale from the whole tensor. Quantize statically, or run each row alone and unpadded."


@dataclass(repr=False, eq=False)
class BatchCheck(Report):
    """Made by `opstep.check_batch`."""

    session: Session
    """On the whole batch. It stands just after the culprit, if there is one."""
    culprit: Op | None = None
    suspects: list[Op] = field(default_factory=list)
    """The culprit or, where no one op was shown to be it, the ops among which it is."""
    error: float = math.nan
    """The largest relative L2 error of any row's output in the batch, against that row's alone."""
    tolerance: float = math.nan
    findings: list[Finding] = field(default_factory=list)
    interrupted: bool = False
    call: int = 1
    summary: str = "Interrupted before the check was complete."

    @property
    def ok(self) -> bool:
        return not self.interrupted and all(finding.severity != "fault" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. Ops are given by name, and an error that is not finite as text."""
        blame = {"culprit": self.culprit and self.culprit.name, "suspects": [op.name for op in self.suspects]}
        numbers = {"error": self.error, "tolerance": self.tolerance}
        finite = {name: number if math.isfinite(number) else str(number) for name, number in numbers.items()}
        return {"ok": self.ok, **blame, "call": self.call, **finite, **super().to_dict()}


def check_batch(source: Model, feed: Any, **debug_options: Any) -> BatchCheck:
    """Run each row of a batch alone, and name the first op at which a row depends on the others or on its padding.

    Where a feed is a mask that shows padding, a row runs without it. The options are those of `opstep.debug`.
    """
    session = debug(source, feed, **debug_options)
    result = BatchCheck(session)
    with Progress("Checking, row") as progress:
        _Check(result, debug_options, progress).run()
    result.interrupted = progress.interrupted
    result.findings = ranked(result.findings)
    if result.culprit is not None and (position := result.findings[0].position) is not None and session.done:
        session.seek(position)
    return result


@dataclass(frozen=True)
class _Dependence:
    row: int
    kind: Kind
    cause: Cause
    positions: list[int]
    """In the batch's session, those just after the suspects."""


class _Check:
    """Fills in a result as it goes, so that an interrupt leaves what is known by then."""

    def __init__(self, result: BatchCheck, options: dict[str, Any], progress: Progress) -> None:
        self._result, self._options, self._progress = result, options, progress
        self._program = _with_free_sizes(options_of(result.session).program)
        self._batch = record_run(result.session, in_place=True)
        self._rows = Rows(self._batch.feed)
        self._needs_padding: dict[int, str] = {}
        """The rows on which the model fails without their padding, each with the failure's message."""
        result.tolerance = default_tolerance(ref.dtype for step in self._batch.steps for ref in step.outputs)

    def run(self) -> None:
        rows = self._rows
        if self._batch.failure:
            self._fail("The model fails on the whole batch.", failure_findings(self._batch))
            return
        if rows.count < 2 and not rows.masks:
            raise UsageError("check_batch needs a feed with two rows or more, or one with a mask that shows padding.")
        self._progress.total = rows.count
        outputs: dict[int, RowOutputs] = {}
        for row in range(rows.count):
            if not rows.is_all_padding(row):
                if (compared := self._compare(row)) is None:
                    return
                outputs[row] = compared
            self._progress.advance()
        if not any(each.differences or each.unplaced for each in outputs.values()):
            raise UsageError("No output has rows. With fetch=, name a variable from before they are combined.")
        self._result.error = max(each.error for each in outputs.values())
        self._result.findings += self._remarks(outputs)
        self._conclude(outputs)

    def _compare(self, row: int) -> RowOutputs | None:
        """None if the model fails on the row, which ends the check."""
        picks, tolerance = self._rows.row_picks(row), self._result.tolerance
        if self._rows.is_padded(row):
            with self._alone(row, padded=False) as alone:
                if alone.failure is None:
                    return row_outputs(self._batch, alone, picks + self._rows.padding_picks(row), tolerance)
                self._needs_padding[row] = alone.failure.message
        with self._alone(row, padded=True) as alone:
            if alone.failure is None:
                return row_outputs(self._batch, alone, picks, tolerance)
            if self._rows.is_fixed:
                problem = "The model is made for a fixed number of rows, so a row cannot run alone."
                raise UsageError(f"{problem} Export it with a dynamic batch axis. {alone.failure.message}")
            # The positions of that run are not the batch's.
            found = [replace(finding, position=None) for finding in failure_findings(alone)]
            self._fail(f"The model runs on the batch, but fails on row {row} alone.", found)
        return None

    @contextmanager
    def _alone(self, row: int, *, padded: bool) -> Iterator[RecordedRun]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The batch's own session has said what there is to say of the feed.
            session = debug(self._program, self._rows.feed(row, padded=padded), **self._options)
        with closing(session), closing(record_run(session, in_place=True)) as run:
            yield run

    def _fail(self, summary: str, findings: list[Finding]) -> None:
        self._result.findings += findings
        self._blame(summary, [findings[0].op] if findings[0].op else [], is_proven=True)

    def _blame(self, summary: str, ops: Sequence[Op], is_proven: bool) -> None:
        result = self._result
        result.suspects = list(dict.fromkeys(ops))
        if ops and is_proven:
            result.culprit = ops[0]
            summary += f" The culprit is {described(ops[0])}."
        self._result.summary = summary

    def _conclude(self, outputs: dict[int, RowOutputs]) -> None:
        differing = sorted((row for row in outputs if not outputs[row].agree), key=lambda row: -outputs[row].error)
        found: list[_Dependence] = []
        for row in differing[:_ROWS_SEARCHED]:
            if not any(each.cause.leak for each in found):
                found += self._dependences(row)
        # An output in which the row cannot be found is no evidence, unless an experiment backs it.
        found = [each for each in found if each.cause.leak or not all(d.ok for d in outputs[each.row].differences)]
        unplaced = sorted({name for each in outputs.values() for name in each.unplaced})
        if found:
            self._report(found, len(differing))
            return
        if unplaced:
            text = f"The output {listed(unplaced)} was not checked. A row's place in it could not be told."
            advice = "With fetch=, name a variable from before the op that gives it its shape."
            self._result.findings.append(Finding("warning", "unchecked", None, text, advice=advice))
        self._result.summary = self._agreement(outputs, unplaced)

    def _dependences(self, row: int) -> list[_Dependence]:
        """On the other rows, and on the padding. Each is sought with the other left as it is."""
        rows, found = self._rows, []
        with self._alone(row, padded=True) as padded:
            if padded.failure:
                return []
            if rows.count > 1 and (cause := self._cause(self._batch, padded, rows.row_picks(row))):
                found.append(_Dependence(row, "batch", cause, [step.position + 1 for step in cause.suspects]))
            if not rows.is_padded(row) or row in self._needs_padding:
                return found
            with self._alone(row, padded=False) as bare:
                if cause := self._cause(padded, bare, rows.padding_picks(row)):
                    twins = twin_steps(self._batch, padded)
                    positions = [twins[step.position].position + 1 for step in cause.suspects if step.position in twins]
                    found.append(_Dependence(row, "padding", cause, positions))
        return found

    def _cause(self, larger: RecordedRun, alone: RecordedRun, picks: Sequence[Pick]) -> Cause | None:
        tolerance = self._result.tolerance
        outputs = row_outputs(larger, alone, picks, tolerance)
        if outputs.agree or not outputs.parts:
            return None
        return LeakSearch(larger, alone, picks, self._rows.split_feeds, outputs.parts, tolerance).cause(self._progress)

    def _report(self, found: list[_Dependence], count: int) -> None:
        proven = [each for each in found if each.cause.leak]
        shown = sorted(proven, key=lambda each: min(each.positions, default=math.inf)) or found[:1]
        self._result.findings[:0] = map(_finding, shown)
        first = shown[0]
        others = f" {count:,} of the {self._rows.count:,} rows differ from their own runs." if count > 1 else ""
        summary = f"Row {first.row} depends on {_DEPENDS_ON[first.kind]}.{others}"
        self._blame(summary, [step.op for step in first.cause.suspects], is_proven=bool(proven))

    def _agreement(self, outputs: dict[int, RowOutputs], unplaced: Sequence[str]) -> str:
        """The summary, if no dependence was found."""
        differences = [difference for each in outputs.values() for difference in each.differences]
        if not differences:
            return "No dependence was found, but no output could be checked."
        is_bared = any(self._rows.is_padded(row) and row not in self._needs_padding for row in outputs)
        alone = "alone and without its padding" if is_bared else "alone"
        agreement = Agreement.of(differences, self._result.tolerance)
        measure = agreement.describe()
        if agreement.ok:
            return f"Each row gives what it gives {alone}{', as far as checked' if unplaced else ''}. {measure}"
        text = "The outputs differ by rounding or by chance alone. Given the same operands, every op gives a row the "
        text += "same result in the batch as alone, except any that draws random numbers."
        advice = "If the difference matters, run in a wider type, and turn off whatever is random."
        self._result.findings.append(Finding("note", "rounding", None, text, advice=advice))
        return f"No row depends on the others or on its padding. {measure}"

    def _remarks(self, outputs: dict[int, RowOutputs]) -> Iterator[Finding]:
        """On what the check cannot show with this feed."""
        if self._rows.count > 1 and self._rows.are_all_alike():
            text = "All rows are alike. A dependence on the others may not show."
            yield Finding("warning", "unchecked", None, text, advice="Give rows that differ from each other.")
        if self._needs_padding:
            row, reason = next(iter(self._needs_padding.items()))
            text = f"The padding of {counted(len(self._needs_padding), 'row')} was not checked. "
            text += f"Without it, the model fails on row {row}: {reason}"
            yield Finding("warning", "unchecked", None, text, advice="Export the model with a dynamic length.")
        if shared := set.intersection(*(each.shared for each in outputs.values())):
            text = f"The output {listed(sorted(shared))} has no rows, so it was left out."
            yield Finding("note", "unchecked", None, text, advice="To check it, fetch what it is made from.")


def _finding(found: _Dependence) -> Finding:
    cause, subject = found.cause, f"row {found.row} depend on {_DEPENDS_ON[found.kind]}"
    ops, position = tuple(dict.fromkeys(step.op for step in cause.suspects)), next(iter(found.positions), None)
    if cause.leak is None or cause.effect is None:
        among = f" It is among {listed(op.name for op in ops)}." if ops else ""
        text = f"Some op makes {subject}.{among} No experiment could single one out."
        advice = "With fetch=, check earlier variables, to narrow it down."
        return Finding("fault", found.kind, None, text, position, path=ops, advice=advice)
    leak = cause.leak
    text = f"{ops[0]} makes {subject}. From the same operands of that row, {_against_alone(leak.difference)}."
    text += "".join(f" {sentence}" for sentence in leak.sizes)
    text += f" That alone changes an output: {_against_alone(cause.effect)}."
    advice = _FOR_QUANTIZERS if meaning(leak.step).quantizes else _ADVICE[found.kind]
    return Finding("fault", found.kind, ops[0], text, position, leak.difference.name, None, ops, advice)


def _against_alone(difference: Difference) -> str:
    if difference.kind == "exact":
        return f'"{difference.name}" has other values than alone'
    return difference.message


def _with_free_sizes(program: Program) -> Program:
    """A model that declares fixed sizes can often run on others all the same."""

    def freed(variable: Variable) -> Variable:
        return replace(variable, shape=variable.shape and (None,) * len(variable.shape))

    return replace(program, feeds=tuple(map(freed, program.feeds)))
