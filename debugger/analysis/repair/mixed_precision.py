"""`keep_float32`: the few ops that must stay in float32 for a float16 model to be right."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstep.analysis.compare.agreement import Agreement
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.repair.converting import Converter
from opstep.analysis.repair.feed_store import FeedStore
from opstep.analysis.repair.float32_search import Search, Task
from opstep.analysis.repair.plot import Point, error_against_size
from opstep.analysis.repair.result import Repair
from opstep.analysis.repair.rounded_weights import roundable
from opstep.analysis.repair.saving import SavedModel, Verdict, save_model
from opstep.analysis.report import counted
from opstep.analysis.workers import check_executor, labelled, portable
from opstep.runtime.backends import get_backend
from opstep.runtime.dialects.onnx.rewriting.deployed import Run
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.execution.precision import PRECISIONS, stored_as
from opstep.runtime.extras import require
from opstep.runtime.ir.program import Op, Program, ops_by_name, source_of
from opstep.runtime.loading import Model, load_with_feed
from opstep.session import Session, debug

MARGIN = 4.0
"""The first numbers to overflow are mostly squares, so this allows for activations twice as large as any seen."""


@dataclass(repr=False, eq=False, kw_only=True)
class KeptOps(Repair):
    """Made by `opstep.keep_float32`. Its `session` is at the start of the first feed, with `ops` in float32."""

    ops: list[str]
    """In the order in which they run."""
    tolerance: float
    _outcome: _Outcome

    @property
    def suspects(self) -> list[Op]:
        """The ops that are kept."""
        return [finding.op for finding in self.findings if finding.kind == "float32" and finding.op]

    @property
    def summary(self) -> str:
        if self.interrupted and not self.ok:
            return "Interrupted before a set was found that does for every feed."
        lead = "Interrupted, so a smaller set may do. " if self.interrupted else ""
        feeds = self._outcome.converter.feeds
        kept = f"With {len(self.ops):,} of {counted(len(self._outcome.search.positions), 'op')} in float32"
        where = f" on {len(feeds):,} feeds" if len(feeds) > 1 else ""
        verdict = f"{'within' if self.ok else 'which does not meet'} the tolerance of {self.tolerance:g}"
        text = f"{lead}{kept}, the error{where} is {self.error:.2g}, {verdict}."
        return text + self._about_held_out(len(feeds.held_out))

    def save(self, path: str | os.PathLike[str]) -> SavedModel:
        """Write the mixed-precision ONNX model, and check it in ONNX Runtime on every feed.

        Its inputs and outputs keep their types.
        """
        require("onnxruntime", "Saving a model")
        converter, judge = self._outcome.converter, self._outcome.judge
        text = "The set of float32 ops was not shown to do for every feed."
        findings = [] if self.ok else [Finding("warning", "unchecked", None, text)]
        return save_model(converter.draft(self.ops), path, judge, provider=converter.provider, findings=findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ops": self.ops, "tolerance": self.tolerance, **super().to_dict()}

    def _lead(self) -> str:
        points = self._outcome.points
        return super()._lead() + (error_against_size(points, points[-1], self.tolerance) if points else "")


@dataclass(eq=False)
class _Outcome:
    """What a result needs in order to write its model."""

    converter: Converter
    search: Search

    def judge(self, run: Run) -> Verdict:
        converter = self.converter
        if not (differences := converter.differences(run, range(len(converter.feeds.expected)))):
            return False, None, "It is unchecked, since the search has none of its outputs in float32."
        agreement = Agreement.of(differences.values(), converter.tolerance)
        subject = f"In ONNX Runtime on {counted(len(differences), 'feed')}, its outputs and float32's"
        return agreement.ok, agreement.error, agreement.describe(subject)

    @functools.cached_property
    def points(self) -> list[Point]:
        """The sets that the search went through, the present one last. Sizes are known only of an ONNX model."""
        search, points = self.search, []
        if source_of(self.converter.program) is None or not search.results():
            return []
        for kept in dict.fromkeys([*search.stages, search.kept]):
            if errors := [found.error for (ops, _), found in search.trials.items() if ops == kept]:
                size = self.converter.draft(kept).nbytes
                points.append(Point(size, max(errors), f"{counted(len(kept), 'op')} in float32"))
        return points


def keep_float32(
    source: Model,
    feed: Any = None,
    *,
    feeds: Iterable[Any] | Mapping[Any, Any] | None = None,
    tolerance: float = 1e-2,
    margin: float = MARGIN,
    precision: str = "float16",
    executor: Executor | None = None,
    **debug_options: Any,
) -> KeptOps:
    """Search for a small set of ops to keep in float32, so that a float16 model is right. `.save(path)` writes it.

    With that set, the outputs agree with float32's as `compare` judges them, and `diagnose` finds no new fault. An op
    is kept too if its numbers or its running sum would overflow at `margin` times their size. `feeds` and `executor`
    are as for `sweep`, and every fourth feed is kept out of the search. `precision` may be "bfloat16", and the other
    options are those of `opstep.debug`.
    """
    _check(feed, feeds, tolerance, margin, precision, debug_options)
    check_executor(executor)
    program, feed = load_with_feed(source, feed)
    given = [(0, feed)] if feeds is None else labelled(feeds, program, "For one, use feed.")
    store = FeedStore(program, given, debug_options.get("fetch"), debug_options.get("seed", 0))
    dtype = PRECISIONS[precision]
    weights = roundable(program, dtype, store.inputs[0].keys())
    task = Task(portable(source, program, executor), precision, margin, debug_options, weights)
    provider = getattr(get_backend(debug_options.get("backend", "numpy")), "provider", None)
    converter = Converter(program, dtype, store, tolerance, provider, weights)
    search = Search(task, converter, executor)
    with Progress("Searching, run") as progress:
        search.run(progress)

    names = [name for name in search.positions if name in search.kept]
    session = debug(program, store.inputs[0], precision=precision, float32_ops=names, **debug_options)
    for name in sorted(converter.rounded_for(names)):
        session.set(name, stored_as(program.block.weights[name], dtype).numpy().astype(np.float32))
    results = search.results()
    ok = len(results) == len(store) and not any(found.problem for found in results.values())
    error = max((found.error for found in results.values()), default=math.inf)
    unseen = max((found.error for found in search.unseen.values()), default=None)
    findings = [*_remarks(converter, search), *(_finding(session, search, name) for name in names)]
    return KeptOps(
        ok=ok,
        error=error,
        held_out_error=unseen,
        ops=names,
        tolerance=tolerance,
        findings=findings,
        session=session,
        interrupted=progress.interrupted,
        _outcome=_Outcome(converter, search),
    )


def _check(feed: Any, feeds: Any, tolerance: Any, margin: Any, precision: Any, options: Mapping[str, Any]) -> None:
    if feed is not None and feeds is not None:
        raise UsageError("Give either feed or feeds, not both.")
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise UsageError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
    if not isinstance(margin, int | float) or not 1 <= margin < math.inf:
        raise UsageError(f"margin must be a number from 1 up, not {margin!r}.")
    if precision not in ("float16", "bfloat16"):
        raise UsageError(f'precision must be "float16" or "bfloat16", not {precision!r}.')
    if "float32_ops" in options:
        raise UsageError("float32_ops is what keep_float32 searches for, so it takes none.")


def _finding(session: Session, search: Search, name: str) -> Finding:
    op, reason = session.program.op(name), search.reasons.get(name)
    text = f"{op} stays in float32: {reason}." if reason else f"{op} stays in float32."
    return Finding("warning", "float32", op, text, search.positions[name] or None, path=(op,))


def _unreached(program: Program, search: Search) -> list[Op]:
    """The ops in branches and loop bodies that no feed ran, and that are not kept with the op around them."""
    idle: list[Op] = []
    ops = list(program.ops)
    for op in ops:
        if op.name in search.ran and op.name not in search.kept:
            for block in op.blocks.values():
                ops += block.ops
                if not any(inner.name in search.ran for inner in block.ops):
                    idle += [inner for _, inner in block.walk()]
    return idle


def _remarks(converter: Converter, search: Search) -> list[Finding]:
    program, feeds = converter.program, converter.feeds
    remarks = []
    if failed := {index: found.problem for index, found in search.results().items() if found.problem}:
        index, problem = next(iter(failed.items()))
        remarks.append(Finding("fault", "unmet", None, f"With the feed {feeds.labels[index]!r}, {problem}."))
    if missed := [str(feeds.labels[index]) for index, found in search.unseen.items() if found.problem]:
        text = f"The set that was found first failed on held-out feeds, so they joined the search: {listed(missed, 3)}."
        advice = "Other feeds may fail too. Give more of them, or a larger margin."
        remarks.append(Finding("warning", "held-out", None, text, advice=advice))
    if len(feeds.expected) == len(feeds) and (idle := _unreached(program, search)):
        text = f"No feed reaches {counted(len(idle), 'op')}, such as {idle[0]}. They are converted, but unchecked."
        advice = "Add a feed that takes the other branch."
        remarks.append(Finding("warning", "unchecked", idle[0], text, advice=advice))
    if rounded := sorted(converter.rounded_for(search.kept)):
        text = f"Ops in float32 read {counted(len(rounded), 'large weight')} that the file stores as {converter.dtype}"
        remarks.append(Finding("note", "weights", None, f"{text}: {listed(rounded, 3)}."))
    renamed = [note for note in program.notes if "repeated name" in note]
    if renamed and not search.kept.isdisjoint(ops_by_name(program)):
        text = f"{renamed[0]} .save(path) finds them, but for another converter, name the nodes in the file first."
        remarks.append(Finding("note", "names", None, text))
    return remarks
