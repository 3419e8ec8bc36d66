"""`repair_quantized`: the cheapest changes that bring a quantized model back to its float model."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.repair.causes import Cause, causes_of
from opstep.analysis.repair.effects import Bench
from opstep.analysis.repair.feed_store import FeedStore
from opstep.analysis.repair.goals import Goal, Metric, mean_drop, worst_error
from opstep.analysis.repair.plot import Point, error_against_size
from opstep.analysis.repair.quantized_search import HEALTHY, Search, Tried
from opstep.analysis.repair.result import Repair
from opstep.analysis.repair.saving import SavedModel, Verdict, finite_or_none, format_size, save_model
from opstep.analysis.report import counted
from opstep.analysis.workers import check_executor, labelled, portable
from opstep.runtime.dialects.onnx.rewriting.deployed import Run, runner
from opstep.runtime.dialects.onnx.rewriting.quantized import QuantizedModel
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.extras import require
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.loading import Model, load
from opstep.session import debug

_AS_SEARCHED = 2.0
"""With no goal, a file is good if it is no more than so many times as far off as the search found it."""
_BROKEN = 0.5
"""With no goal, a model that is still so far off is not called good."""
_DONE = {
    "scale": "gets a better scale",
    "channels": "gets a scale for each channel",
    "8 bits": "gets 8 bits",
    "float input": "takes its input in float, and keeps an 8-bit weight",
    "float": "goes back to float",
}


@dataclass(frozen=True, repr=False)
class QuantizerRow:
    op: Op
    effect: float
    """How far the outputs move with this as the model's only quantizer: relative L2, over the feeds."""
    cause: str
    """What its grid does to its numbers, and what stretched its range."""
    change: str | None
    """"scale", "channels", "8 bits", "float input" or "float". None if it stays as it is."""
    position: int | None

    def __repr__(self) -> str:
        return f"<{self.op}: effect {self.effect:.2g}, {_DONE[self.change] if self.change else 'stays'}>"


@dataclass(repr=False, eq=False, kw_only=True)
class QuantizedRepair(Repair):
    """Made by `opstep.repair_quantized`. With no goal, `ok` says that the error is below 0.5.

    Its `session` is of the model before the changes, on the feed that was furthest off.
    """

    drop: float | None
    """By how much the metric's mean is below the float model's."""
    tolerance: float | None
    size: int
    """Of the repaired model, in bytes."""
    rows: list[QuantizerRow]
    """Every quantizer, the one with the largest effect first."""
    exclude: list[str]
    """The float model's nodes around the changes, for a quantizer's `nodes_to_exclude`."""
    _outcome: _Outcome

    @property
    def suspects(self) -> list[Op]:
        """The quantizers that were changed."""
        return [row.op for row in self.rows if row.change]

    @property
    def summary(self) -> str:
        goal, search, feeds = self._outcome.goal, self._outcome.search, self._outcome.feeds
        if not search.start.marks:
            return "Interrupted before the model had been run on every feed."
        before, size = worst_error(search.start.on(range(len(feeds)))), self._outcome.model.wiring.draft.nbytes
        where = f"on {counted(len(search.best.marks), 'feed')}"
        if self.suspects:
            text = (
                f"With {len(self.suspects):,} of {counted(len(self.rows), 'quantizer')} changed, "
                f"the error {where} goes from {before:.2g} to {self.error:.2g}, "
                f"and the size from {format_size(size)} to {format_size(self.size)}."
            )
        else:
            reason = "" if goal.is_set or self.interrupted else ", since no change pays for its size"
            text = f"Nothing was changed{reason}. The error {where} is {self.error:.2g}."
        if self.drop is not None:
            text += f" The metric drops by {self.drop:.2g}."
        if self.interrupted:
            return f"Interrupted, so this is the best so far. {text}"
        if goal.is_set and not self.ok:
            text = f"No model was found within {goal.describe()}, so this is the best. {text}"
        elif goal.is_set:
            text += f" That is within {goal.describe()}."
        elif not self.ok:
            text = f"The model is still broken. {text}"
        elif self.suspects and self.error > HEALTHY:
            text += " No further change pays for its size: to go on, give a tolerance."
        return text + self._about_held_out(len(feeds.held_out))

    def save(self, path: str | os.PathLike[str]) -> SavedModel:
        """Write the repaired ONNX model, and check it in ONNX Runtime on every feed."""
        outcome = self._outcome
        draft, judge = outcome.model.draft(outcome.search.best.choice), functools.partial(outcome.judge, self.error)
        return save_model(draft, path, judge, others=list(outcome.model.reference.draft.files))

    def to_dict(self) -> dict[str, Any]:
        numbers = {"drop": finite_or_none(self.drop), "tolerance": self.tolerance, "size": self.size}
        rows = [{**vars(row), "op": row.op.name} for row in self.rows]
        return {**numbers, "rows": rows, "exclude": self.exclude, **super().to_dict()}

    def _lead(self) -> str:
        outcome = self._outcome
        if not outcome.search.start.marks:
            return super()._lead()
        return super()._lead() + error_against_size(outcome.points, outcome.point(outcome.search.best), self.tolerance)


@dataclass(eq=False)
class _Outcome:
    """What a result needs in order to write its model."""

    model: QuantizedModel
    feeds: FeedStore
    goal: Goal
    search: Search

    def judge(self, searched_error: float, run: Run) -> Verdict:
        feeds, goal = self.feeds, self.goal
        marks = [
            goal.mark(run(feeds.inputs[i]), feeds.expected[i], feeds.labels[i]) for i in range(len(feeds.expected))
        ]
        error = worst_error(marks)
        text = f"In ONNX Runtime on {counted(len(marks), 'feed')}, it is off by {error:.2g}"
        if goal.metric is not None:
            text += f" and the metric drops by {mean_drop(marks):.2g}"
        if goal.is_set:
            ok = bool(marks) and goal.is_met(marks)
            return ok, error, f"{text}, which is {'within' if ok else 'not within'} {goal.describe()}."
        if error >= _BROKEN:
            return False, error, f"{text}, so it is still broken."
        if error <= max(_AS_SEARCHED * searched_error, HEALTHY):
            return bool(marks), error, f"{text}."
        return False, error, f"{text}, though it was off by {searched_error:.2g} in the search."

    def point(self, tried: Tried) -> Point:
        marks, label = list(tried.marks.values()), counted(len(tried.choice), "change")
        if is_partial := len(tried.on(self.feeds.searched)) < len(self.feeds.searched):
            label += f", given up after {counted(len(marks), 'feed')}"
        return Point(self.model.draft(tried.choice).nbytes, worst_error(marks), label, is_partial)

    @functools.cached_property
    def points(self) -> list[Point]:
        run = [tried for tried in self.search.tried.values() if tried.marks]
        return list(map(self.point, sorted(run, key=lambda tried: len(tried.choice))))


def repair_quantized(
    source: Model,
    reference: Model,
    feeds: Iterable[Any] | Mapping[Any, Any],
    *,
    tolerance: float | None = None,
    metric: Metric | None = None,
    max_drop: float = 0.01,
    executor: Executor | None = None,
) -> QuantizedRepair:
    """Rank the quantizers of an ONNX model, and make the cheapest changes that meet a goal. `.save(path)` writes it.

    `reference` is the float model. With `tolerance`, the outputs must agree with its on every feed, as `compare` judges
    them. `metric(outputs, reference_outputs)` scores one feed, higher being better, and is given the feed's label too
    if it has a third parameter. Its mean may be `max_drop` below the float model's own. With neither, changes are made
    while they pay for their size. `feeds` and `executor` are as for `sweep`, and every fourth feed is kept out of the
    search.
    """
    require("onnxruntime", "repair_quantized")
    goal = Goal(tolerance, metric, max_drop)
    check_executor(executor)
    program, floats = load(source), load(reference)
    models = portable(source, program, executor), portable(reference, floats, executor)
    model = QuantizedModel(program, floats)
    _check_models(model, program, floats)
    store = FeedStore(floats, labelled(feeds, program, "For one, put it in a list."))
    bench = Bench(model)
    search = Search(bench, store, goal, executor, models)
    with Progress("Repairing, run") as progress:
        _run_reference(model, store, progress)
        search.run(progress)

    start, marks = search.start.marks, search.best.on(range(len(store)))
    feed = store.inputs[max(start, key=lambda index: start[index].error, default=0)]
    session, causes = debug(program, feed), {}
    if not progress.interrupted:
        with contextlib.suppress(KeyboardInterrupt):
            causes = causes_of(bench, session, feed)
    rows, findings = _rows(model, search, causes)
    changed = (model.sites[number] for number in sorted(search.best.choice))
    is_whole = len(marks) == len(store)
    return QuantizedRepair(
        ok=is_whole
        and (goal.is_met(marks) if goal.is_set else not progress.interrupted and worst_error(marks) < _BROKEN),
        error=worst_error(marks),
        held_out_error=worst_error(search.unseen) if search.unseen else None,
        drop=None if metric is None else mean_drop(marks),
        tolerance=tolerance,
        size=model.draft(search.best.choice).nbytes,
        rows=rows,
        exclude=list(dict.fromkeys(name for site in changed for name in site.excluded())),
        findings=[*_remarks(model, search), *findings],
        session=session,
        _outcome=_Outcome(model, store, goal, search),
        interrupted=progress.interrupted,
    )


def _check_models(model: QuantizedModel, program: Program, floats: Program) -> None:
    for side, ours, theirs in (("inputs", program.feeds, floats.feeds), ("outputs", program.fetches, floats.fetches)):
        if {v.name for v in ours} != {v.name for v in theirs}:
            names = [listed(v.name for v in variables) for variables in (ours, theirs)]
            raise UsageError(f"The model's {side} are {names[0]}, but the reference's are {names[1]}.")
    if model.fixed and not model.sites:
        raise UsageError(f'"{program.name}" has no quantizer that can be changed. {_why_fixed(model)}')
    if not model.sites:
        raise UsageError(
            f'"{program.name}" has no quantizer. Give the quantized model first, and the float one second.'
        )


def _why_fixed(model: QuantizedModel) -> str:
    return (
        f"{counted(len(model.fixed), 'quantized op')}, such as {model.fixed[0]}, must stay: those are in a subgraph, "
        "or in a form such as QOperator, or the reference lacks their weights."
    )


def _run_reference(model: QuantizedModel, feeds: FeedStore, progress: Progress) -> None:
    run = runner(model.reference.draft)
    for index in range(len(feeds)):
        feeds.expected.append(run(feeds.inputs[index]))
        progress.advance("the float model")


def _remarks(model: QuantizedModel, search: Search) -> list[Finding]:
    remarks = []
    if search.used_held_out:
        text = "The model that was chosen first missed the goal on the held-out feeds, so they joined the search."
        remarks.append(Finding("warning", "held-out", None, text, advice="Other feeds may miss it too. Give more."))
    if search.floor is not None:
        text = f"With every quantizer that can be changed in float, the outputs are still off by {search.floor:.2g}."
        advice = "" if model.fixed else "Check that the reference is the model that was quantized."
        remarks.append(Finding("warning", "unmet", None, text, advice=advice))
    if model.fixed:
        advice = "Check that the reference is the model that was quantized, and quantize in the QDQ form."
        remarks.append(Finding("warning", "unchecked", None, _why_fixed(model), advice=advice))
    return remarks


def _rows(
    model: QuantizedModel, search: Search, causes: Mapping[int, Cause]
) -> tuple[list[QuantizerRow], list[Finding]]:
    """The ranking, and a finding for each change."""
    effects = {number: effect for (number, change), effect in search.effects.items() if change is None}
    rows, findings = [], []
    for number in sorted(effects, key=lambda number: (-effects[number].outputs, -effects[number].harm)):
        op, change = model.op_of(model.sites[number].nodes[0]), search.best.choice.get(number)
        effect, (position, cause) = effects[number].outputs, causes.get(number, Cause())
        rows.append(QuantizerRow(op, effect, cause, change.kind if change else None, position))
        if change is not None:
            price = f", for {format_size(change.nbytes)}" if change.nbytes > 0 else ""
            text = f"{op} {_DONE[change.kind]}{price}. By itself it moved the outputs by {effect:.2g}. {cause}"
            findings.append(Finding("warning", "quantizer", op, text.strip(), position, path=(op,)))
    return rows, findings
