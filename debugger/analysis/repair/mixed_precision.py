"""`keep_float32`: the few ops that must stay in float32 for a float16 model to be right."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opstep.analysis.compare.distance import distance
from opstep.analysis.diagnose.forecast import Forecast
from opstep.analysis.diagnose.health import Health
from opstep.analysis.diagnose.scan import scanning
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, counted
from opstep.recording.record import Record, is_port
from opstep.runtime.errors import FeedError, OpError, UsageError
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.ir.program import Op
from opstep.runtime.loading import Model, load
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Value
from opstep.session import Session, debug, record_run


@dataclass(repr=False, eq=False)
class KeptOps(Report):
    """Made by `opstep.keep_float32`."""

    ops: list[str]
    """In the order in which they run."""
    error: float
    """The largest relative L2 error of any output, measured with exactly these ops in float32."""
    ok: bool
    tolerance: float
    findings: list[Finding]
    session: Session
    """At its start, with these ops in float32 and the others narrow."""
    _candidates: int
    interrupted: bool = False

    @property
    def summary(self) -> str:
        lead = "Interrupted, so a smaller set may do. " if self.ok else "Interrupted before a set was found. "
        kept = f"With {len(self.ops):,} of {counted(self._candidates, 'op')} in float32"
        verdict = f"{'within' if self.ok else 'above'} the tolerance of {self.tolerance:g}"
        return f"{lead * self.interrupted}{kept}, the error is {self.error:.2g}, {verdict}."

    def to_dict(self) -> dict[str, Any]:
        error = self.error if math.isfinite(self.error) else None
        return {"ok": self.ok, "ops": self.ops, "error": error, "tolerance": self.tolerance, **super().to_dict()}


def keep_float32(
    source: Model, feed: Any = None, *, tolerance: float = 1e-2, precision: str = "float16", **debug_options: Any
) -> KeptOps:
    """Search for a small set of ops to keep in float32, so that every output is within `tolerance` of float32's.

    The error is relative L2, on this feed. No op of the set can be left out, though another set may be smaller. The
    names suit `float32_ops` and the `node_block_list` of ONNX Runtime's converter. `precision` may be "bfloat16", and
    the other options are those of `opstep.debug`.
    """
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise UsageError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
    if precision not in ("float16", "bfloat16"):
        raise UsageError(f'precision must be "float16" or "bfloat16", not {precision!r}.')
    if "float32_ops" in debug_options:
        raise UsageError("float32_ops is what keep_float32 searches for, so it takes none.")
    program = load(source)
    reference = debug(program, feed, precision="float32", **debug_options)
    search = _Search(reference, precision, tolerance)
    with Progress("Searching, run") as progress:
        search.run(progress)
    ops = [op for op in search.positions if op in search.best]
    names = [op.name for op in ops]
    session = debug(program, feed, precision=precision, float32_ops=names, **debug_options)
    findings = [search.finding(op) for op in ops]
    if names and (renamed := [note for note in program.notes if "repeated name" in note]):
        text = f"{renamed[0]} A converter knows only the names in the file, so name the nodes there first."
        findings.insert(0, Finding("warning", "names", None, text))
    ok = search.error <= tolerance
    return KeptOps(names, search.error, ok, tolerance, findings, session, len(search.positions), progress.interrupted)


class _Search:
    """Starts from the ops that handle numbers beyond float16, or failing that from all, and leaves out what it can."""

    def __init__(self, reference: Session, precision: str, tolerance: float) -> None:
        self._session, self._dtype, self._tolerance = reference, PRECISIONS[precision], tolerance
        self.positions: dict[Op, int] = {}
        """The candidates, each with the position after its first step."""
        self.best: frozenset[Op] = frozenset()
        self.error = math.inf
        self._reference: list[Value] = []
        self._errors: dict[frozenset[Op], float] = {}
        self._calls: dict[str, Op] = {}
        """For an op inside a function, the call, which is the only one of the two that a converter can name."""

    def run(self, progress: Progress) -> None:
        forecast = Forecast()
        visit = scanning([self._visit, forecast.visit], Progress("", quiet=True))
        try:
            self._run = record_run(self._session, visit, in_place=True)
        except FeedError as error:
            raise UsageError(f"The model does not run even in float32. {error}") from error
        if failure := self._run.failure:
            raise UsageError(f"The model does not run even in float32. {failure.message}") from failure.error
        self._reference = [self._run.value(ref) for _, ref in self._run.fetched]
        self.error = self._measure(self.best, progress)
        if self.error <= self._tolerance:
            return
        wide = {self._calls.get(op.name, op) for finding in forecast.findings() for op in finding.path}
        suspects = [op for op in self.positions if op in wide and self._dtype.name == "float16"]
        if not self._take(frozenset(suspects), progress):
            if not self._take(frozenset(self.positions), progress):
                return
            self._leave_out([op for op in self.positions if op not in suspects], progress)
        # Errors do not add up simply, so leaving one op out may free another that was tried before.
        before = None
        while before != self.best:
            before = self.best
            for op in [op for op in reversed(self.positions) if op in before]:
                self._take(self.best - {op}, progress)

    def finding(self, op: Op) -> Finding:
        error = self._errors.get(self.best - {op})
        if error is None:
            text = f"{op} stays in float32."
        else:
            result = f"the error is {error:.2g}" if math.isfinite(error) else "an output is lost"
            text = f"{op} stays in float32: without it, {result}."
        return Finding("warning", "float32", op, text, self.positions[op], path=(op,))

    def _visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step, op = record.step, self._calls.get(record.op.name, record.op)
        if step.entered is not None and (op is not step.op or not op.blocks or "function" in op.blocks):
            self._calls.update((inner.name, op) for inner in step.entered.ops)
        floats = any(ref.dtype in FLOATS or (ref.name and ref.dtype is None) for ref in (*step.inputs, *step.outputs))
        gathers = step.left is not None and len(step.inputs) > len(step.op.inputs) + len(step.left.block.outputs)
        if floats and not is_port(op, "fetch") and (step.opener is None or gathers):
            self.positions.setdefault(op, step.position + 1)

    def _leave_out(self, ops: Sequence[Op], progress: Progress) -> None:
        if len(ops) > 1:
            for half in (ops[len(ops) // 2 :], ops[: len(ops) // 2]):
                if not self._take(self.best.difference(half), progress):
                    self._leave_out(half, progress)

    def _take(self, ops: frozenset[Op], progress: Progress) -> bool:
        error = self._measure(ops, progress)
        if error <= self._tolerance:
            self.best, self.error = ops, error
        return error <= self._tolerance

    def _measure(self, ops: frozenset[Op], progress: Progress) -> float:
        if ops not in self._errors:
            try:
                outputs = self._run.what_if({}, precision=Precision(self._dtype, [op.name for op in ops]))
                self._errors[ops] = max(map(distance, outputs, self._reference), default=0)
            except OpError:
                self._errors[ops] = math.inf
            progress.advance(f"{counted(len(self.best), 'op')} kept so far" if self.best else "")
        return self._errors[ops]
