"""`check_runtime`: whether any runtime computes a model as opstep does, and which op or fusion it gets wrong.

Marking tensors as outputs stops fusions, and may hide the fault. So the model is cut into pieces instead, each with
the recorded values as its inputs and its weights as constants.
"""

from __future__ import annotations

import copy
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from opstep.analysis.checks.runtime_pieces import Bench, Runtime, ask, in_versions_of
from opstep.analysis.checks.runtime_search import Search
from opstep.analysis.checks.runtime_verdict import Verdict, so_far, verdict_of
from opstep.analysis.compare.agreement import Agreement, agree, check_tolerance, default_tolerance
from opstep.analysis.extract.cutting import Cut
from opstep.analysis.extract.extraction import Extraction, write_case
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report
from opstep.recording.record import is_port
from opstep.runtime.archive.container import is_archive
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.errors import OpError, UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.loading import Model, model_file
from opstep.runtime.ops.dialect import writable_as_onnx
from opstep.session import Session, debug, options_of, record_run


@dataclass(repr=False)
class RuntimeCheck(Report):
    session: Session
    """opstep's own run, which the runtime is held against."""
    tolerance: float
    ok: bool = False
    """Whether the runtime's outputs agree with that run's."""
    error: float = math.nan
    """That of the worst output."""
    culprit: Op | None = None
    """The op that the runtime gets wrong by itself. Ops that are wrong only together are in `suspects`."""
    suspects: list[Op] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    builds: int = 0
    """How many times the runtime was called."""
    interrupted: bool = False
    call: int = 1
    _summary: str = "Interrupted before the runtime's outputs were known."
    _case: Cut | None = None

    @property
    def summary(self) -> str:
        return self._summary

    def extract(self, folder: str | os.PathLike[str]) -> Extraction:
        """Write the smallest wrong piece as the runtime got it, with its inputs and the outputs that it should give."""
        if self._case is None:
            raise UsageError("No piece was found to differ, so there is nothing to extract.")
        about = f"The outputs are the expected ones. {self.findings[0].message}"
        return write_case(self.session, self._case, folder, self.call, about)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. Ops are given by name, and an infinite error as "inf"."""
        return {
            "ok": self.ok,
            "error": self.error if math.isfinite(self.error) else str(self.error),
            "tolerance": self.tolerance,
            "culprit": self.culprit and self.culprit.name,
            "suspects": [op.name for op in self.suspects],
            "builds": self.builds,
            **super().to_dict(),
        }


def check_runtime(source: Model, feed: Any, run: Runtime, *, tolerance: float | None = None) -> RuntimeCheck:
    """Hold another runtime against opstep's own run, and name the op or the fused ops that it gets wrong.

    `run(model, feed)` takes an `onnx.ModelProto` and a dict of arrays, and returns the outputs by name. It is called
    with the whole model and then, if that differs, with pieces of it. It may raise to refuse a piece. `tolerance` is
    as for `compare`: give about 1e-2 for a runtime that computes a float32 model in float16.
    """
    if not callable(run):
        raise UsageError(f"run must be a function of a model and a feed, not a {type(run).__name__}.")
    check_tolerance(tolerance)
    session = debug(source, feed)
    if foreign := [op for op in session.program.ops if not is_port(op) and not writable_as_onnx(op)]:
        raise UsageError(f"A runtime is given ONNX, which has no op like {foreign[0]}. Convert the model first.")
    check = _Check(session, tolerance)
    with Progress("Checking the runtime") as progress:
        check.compare(source, run, progress)
    return check.result(progress.interrupted)


class _Check:
    """Keeps what is known at each stage, for an interrupt."""

    def __init__(self, session: Session, tolerance: float | None) -> None:
        self._session, self._tolerance = session, tolerance
        self._whole: Agreement | None = None
        self._bench: Bench | None = None
        self._search: Search | None = None
        self._verdict: Verdict | None = None

    def compare(self, source: Model, run: Runtime, progress: Progress) -> None:
        trace = record_run(self._session, in_place=True)
        if trace.failure:
            raise OpError(f"opstep's own run fails, so there is nothing to compare with. {trace.failure.message}")
        if self._tolerance is None:
            self._tolerance = default_tolerance(ref.dtype for step in trace.steps for ref in step.outputs)
        expected = {name: trace.value(ref) for name, ref in trace.outputs.items()}
        feed = {given.variable.name: given.value for given in trace.feed.columns}
        model = _untouched(source, self._session)
        run_piece = in_versions_of(model, run)
        progress.advance("building the whole model")
        try:
            outputs = ask(run, model, feed, expected)
        except Exception as error:  # A runtime may raise anything.
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise UsageError(f"The runtime cannot run the whole model: {reason}.") from error
        self._whole = whole = agree(outputs, expected, self._tolerance)
        if not whole.ok:
            self._bench = Bench(trace, run_piece, self._tolerance, whole.worst, progress)
            self._search = Search(self._bench, outputs[whole.worst.name], whole.error)
            self._search.run()
            self._verdict = verdict_of(self._search, self._bench)

    def result(self, interrupted: bool) -> RuntimeCheck:
        whole, search = self._whole, self._search
        tolerance = default_tolerance([]) if self._tolerance is None else self._tolerance
        if whole is None:
            return RuntimeCheck(self._session, tolerance, interrupted=True)
        verdict = self._verdict or (so_far(search) if search else Verdict(""))
        headline = whole.describe("The runtime's outputs")
        return RuntimeCheck(
            self._session,
            tolerance,
            ok=whole.ok,
            error=whole.error,
            culprit=verdict.culprit,
            suspects=verdict.suspects,
            findings=verdict.findings,
            builds=1 + (self._bench.builds if self._bench else 0),
            interrupted=interrupted,
            _summary=f"{headline} {verdict.sentence}".rstrip(),
            _case=search.found.case if search and search.found else None,
        )


def _untouched(source: Model, session: Session) -> onnx.ModelProto:
    """A copy of the user's own model, where there is one."""
    if isinstance(source, onnx.ModelProto):
        return copy.deepcopy(source)
    if isinstance(source, str | os.PathLike) and not is_archive(path := model_file(Path(source).expanduser())):
        # onnx's own reader refuses a weights file that is a link, as those in the Hugging Face cache are.
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not any(map(uses_external_data, model.graph.initializer)):
            return model
    return write_model(options_of(session).program.block)
