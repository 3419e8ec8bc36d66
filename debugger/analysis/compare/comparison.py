"""`compare`: which op makes a session's outputs differ from a reference's."""

import math
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from opstep.analysis.compare.distance import coarsest, epsilon, worst_index
from opstep.analysis.compare.effects import Effects
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.pairing import Pairer
from opstep.analysis.compare.recordings import as_values, read_recording
from opstep.analysis.compare.reference import Reference, from_run, from_tensors
from opstep.analysis.compare.result import Comparison, Row
from opstep.analysis.compare.torch_module import from_module
from opstep.analysis.compare.verdicts import Judge, Verdict
from opstep.analysis.compare.wording import (
    ROUGH,
    Evidence,
    describe_amplifier,
    describe_culprit,
    describe_row,
    describe_targets,
)
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import ranked
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op, ops_by_name
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import DType
from opstep.session import Session, record_run

_SEVERITY: dict[Verdict, int] = {"same": 0, "rounding": 1, "precision": 2, "differs": 3}
_DESCRIBED = 8
"""So many rows get a finding."""
_LAST_DIGITS = 1e-6
"""An error below this is in the last digits of a float32."""
_PEERS = 4
"""If more ops' rounding than this does comparable harm, it is the model that amplifies rounding."""
_TIED = 0.99
"""Effects within this share of the largest are the same harm, passed on."""
_LEAST_SHARE = 0.01
"""The ops that differ must account for this share of the error, or its cause lies elsewhere."""
_ITERATIONS = 4
"""In a long loop, so many of the worst iterations decide an op's verdict."""


def compare(session: Session, reference: Any, tolerance: float | None = None) -> Comparison:
    """Find the op that makes a session's outputs differ from a reference's. Neither session moves.

    The reference is another session, a mapping of names to arrays, the torch module that the model was exported
    from, or the path of an .npz file, a safetensors file or Polygraphy's saved outputs. `tolerance` is a relative L2
    error: by default 1e-4, or 1e-2 where an op computes in float16 and 1e-1 in a coarser type.
    """
    if not isinstance(session, Session):
        raise UsageError(f"compare takes a session from opstep.debug first, not a {type(session).__name__}.")
    check_tolerance(tolerance)
    with Progress("Comparing") as progress:
        result = compare_with(session, reference, tolerance, progress)
    return interrupted(session, tolerance) if progress.interrupted else result


def compare_with(session: Session, source: Any, tolerance: float | None, progress: Progress) -> Comparison:
    """An interrupt is raised only if it comes before the outputs have been compared."""
    with closing(record_run(session)) as trace, closing(_reference(trace, source)) as reference:
        search = _Search(trace, reference, tolerance, progress)
        try:
            search.rank()
        except KeyboardInterrupt:
            return search.result(session, interrupted=True)
        return search.result(session, interrupted=False)


def interrupted(session: Session, tolerance: float | None) -> Comparison:
    summary = "Interrupted before the outputs were compared."
    return Comparison(
        None, False, math.nan, math.nan if tolerance is None else tolerance, [], [], session, summary, True
    )


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise UsageError(f"tolerance is a relative L2 error, a number from 0 up, not {tolerance!r}.")


def default_tolerance(dtype: DType) -> float:
    return 1e-4 if epsilon(dtype) < 1e-6 else 1e-2 if dtype == np.float16 else 1e-1


def _reference(trace: RecordedRun, reference: Any) -> Reference:
    if isinstance(reference, Session):
        other = record_run(reference)
        if other.failure:
            raise UsageError(f"The reference has no outputs, because its run fails. {other.failure.message}")
        return from_run(trace, other)
    if isinstance(reference, Mapping):
        return from_tensors(trace, as_values(reference))
    if isinstance(reference, str | os.PathLike):
        tensors, notes = read_recording(Path(reference).expanduser())
        recording = from_tensors(trace, tensors)
        recording.notes += notes
        return recording
    if hasattr(reference, "named_modules"):
        return from_module(trace, reference)
    raise UsageError(
        "The reference is a session, a mapping of names to arrays, a torch module or the path of recorded tensors, "
        f"not a {type(reference).__name__}."
    )


@dataclass(eq=False)
class _Entry:
    """A row, with the pairs of its op, worst first."""

    row: Row
    pairs: list[Pair]
    evidence: Evidence | None = None


class _Search:
    """`rank` may be interrupted at any point. `result` computes nothing, and reports what is known by then."""

    def __init__(self, trace: RecordedRun, reference: Reference, tolerance: float | None, progress: Progress) -> None:
        self._trace, self._reference, self._progress = trace, reference, progress
        self._run = GuidedRun(trace)
        self._judge = Judge(self._run, reference)
        self._entries: list[_Entry] = []
        self._joint: float | None = None
        """The effect of all the ops that differ, where none has any alone."""
        self._loses_digits = False
        """The first row's op is sound, but its rounding alone puts the outputs out of tolerance."""
        Pairer(self._run, reference).pair_all(lambda at: progress.advance(f"step {at:,} of {len(trace.steps):,}"))
        self._targets = self._find_targets()
        self._error = math.inf if trace.failure else max(pair.error for pair in self._targets)
        dtypes = {*(ref.dtype for step in trace.steps for ref in step.outputs), *(i.dtype for i in reference.items)}
        self._tolerance = default_tolerance(coarsest(dtypes)) if tolerance is None else float(tolerance)

    def rank(self) -> None:
        by_op: dict[str, list[Pair]] = {}
        for pair in sorted(self._run.pairs.values(), key=lambda pair: pair.ref.key):
            by_op.setdefault(pair.step.op.name, []).append(pair)
        for pairs in by_op.values():
            self._progress.advance(f"judging {pairs[0].step.op}")
            self._entries.append(self._entry(pairs))
        if self._error > self._tolerance:
            self._measure_effects()
        for entry in self._ranked()[:_DESCRIBED]:
            self._gather_evidence(entry)

    def result(self, session: Session, interrupted: bool) -> Comparison:
        ok = self._error <= self._tolerance
        entries = self._ranked()
        blamed = None if ok else self._blamed(entries)
        if blamed:
            entries = [blamed, *(entry for entry in entries if entry is not blamed)]
        failure = self._trace.failure
        culprit = blamed.row.op if blamed else failure.op if failure else None
        findings = self._findings(entries, blamed, interrupted)
        summary = describe_targets(self._targets, self._trace, self._error, self._tolerance)
        if culprit:
            summary += " " + describe_culprit(culprit, blamed.row if blamed else None)
        if interrupted:
            summary += " Interrupted, so the ranking is incomplete."
        rows = [entry.row for entry in entries]
        return Comparison(culprit, ok, self._error, self._tolerance, rows, findings, session, summary, interrupted)

    def _find_targets(self) -> list[Pair]:
        """The outputs or, if the reference has none of them, the last values that can be compared."""
        pairs, trace = self._run.pairs, self._trace
        if not pairs and not trace.failure:
            names = listed(item.name for item in self._reference.items) or "nothing"
            raise UsageError(f"No tensor of the session has a counterpart in the reference, which holds {names}.")
        if targets := [pairs[ref.key] for ref in trace.outputs.values() if ref.key in pairs]:
            if alone := [name for name, ref in trace.outputs.items() if ref.key not in pairs]:
                self._reference.notes.append(f"The reference has nothing to compare with the output {listed(alone)}.")
            return targets
        used = {ref.key for s in trace.behind((p.step for p in pairs.values()), lambda _: True) for ref in s.inputs}
        return [pair for key, pair in pairs.items() if key not in used]

    def _entry(self, pairs: list[Pair]) -> _Entry:
        pairs = sorted(pairs, key=lambda pair: (-(pair.introduced or 0), -pair.error))
        verdicts = [self._judge.verdict(pair) for pair in pairs[:_ITERATIONS]]
        verdict = max(verdicts, key=_SEVERITY.__getitem__)
        pairs.insert(0, pair := pairs.pop(verdicts.index(verdict)))
        region = self._run.region(pair.step)
        step = self._judge.likeliest(pair, region) if verdict == "differs" else pair.step
        ops: dict[str, Op] = {each.op.name: self._own(each.op) for each in region}
        matched_by = "name" if pair.how == "module" else pair.how
        row = Row(
            *(ops[step.op.name], tuple(ops.values()), pair.ref.name, pair.item.name, matched_by),
            *(pair.step.position + 1, pair.error, pair.introduced, pair.inherited, verdict),
        )
        return _Entry(row, [pair for pair in pairs if pair.introduced] or pairs)

    def _own(self, op: Op) -> Op:
        """The op as the program has it, though it may have run with edits."""
        return ops_by_name(self._trace.program).get(op.name, op)

    def _measure_effects(self) -> None:
        suspects = [entry for entry in self._ranked() if entry.row.verdict in ("differs", "precision")]
        effects = Effects(self._run, self._reference, self._targets)

        def found(index: int, effect: float | None) -> None:
            suspects[index].row.effect = effect
            self._progress.advance(f"the effect of {suspects[index].row.op}")

        effects.search([entry.pairs for entry in suspects], found)
        if not suspects:
            return
        top = self._ranked()[0].row
        # Any last digit of a float32 may tip a quantizer over, and which one does is chance.
        quantized = any(semantics_of(step.op, step.kernel).quantizes for step in self._trace.steps)
        tipped = quantized and (top.introduced or 0) < _LAST_DIGITS
        if top.verdict == "precision" and top.effect and top.effect > self._tolerance and not tipped:
            # If the rounding of the other ops does as much, it is the model that amplifies it.
            peers = [entry for entry in suspects if (entry.row.effect or 0) > top.effect / 2]
            others = [pair for entry in suspects if entry not in peers for pair in entry.pairs]
            self._loses_digits = len(peers) <= _PEERS and (not others or (effects.of(others) or 0) < top.effect)
        differing = [entry for entry in suspects if entry.row.verdict == "differs"]
        if len(differing) > 1 and not self._blamed(self._ranked()):
            self._joint = effects.of([pair for entry in differing for pair in entry.pairs])

    def _gather_evidence(self, entry: _Entry) -> None:
        pair, row = entry.pairs[0], entry.row
        if row.verdict == "same":
            return
        distances = self._judge.referee(pair)
        if distances and distances[0] != distances[1]:
            row.nearer = "session" if distances[0] < distances[1] else "reference"
        ours, theirs = self._run.output(pair), pair.theirs()
        index = worst_index(ours, theirs)
        changes = self._judge.changes(pair) if row.op.name == pair.step.op.name else []
        entry.evidence = Evidence.of(pair, ours, theirs, index, changes, distances, self._their_ops(pair))

    def _their_ops(self, pair: Pair) -> list[Op]:
        """The ops with which the reference computes the counterpart."""
        if self._reference.trace is None or pair.item.step is None:
            return []
        claimed = {other.item.ref for other in self._run.pairs.values()}
        return [step.op for step in self._reference.trace.behind([pair.item.step], lambda ref: ref not in claimed)]

    def _ranked(self) -> list[_Entry]:
        def key(entry: _Entry) -> tuple[float, int, float]:
            row = entry.row
            return -(row.effect or 0), -_SEVERITY[row.verdict], -(row.introduced or 0)

        entries = sorted(self._entries, key=key)
        # Where several ops do the same harm, the later ones only repeat the first.
        if entries and (top := entries[0].row.effect):
            tied = sum((entry.row.effect or 0) >= _TIED * top for entry in entries)
            entries[:tied] = sorted(entries[:tied], key=lambda entry: entry.row.position)
        return entries

    def _blamed(self, entries: list[_Entry]) -> _Entry | None:
        if self._loses_digits:
            return entries[0]
        differing = [entry for entry in entries if entry.row.verdict == "differs"]
        failure = self._trace.failure
        enough = self._tolerance if failure else max(self._tolerance, min(self._error, 1) * _LEAST_SHARE) / 2
        if differing and max(sum(entry.row.effect or 0 for entry in differing), self._joint or 0) > enough:
            return differing[0]
        # An effect is unknown if the session fails, or if the reference's value does not fit the session's type.
        unknown = [e for e in differing if e.row.effect is None and (failure or e.row.introduced == math.inf)]
        return min(unknown, key=lambda entry: entry.row.position, default=None)

    def _findings(self, entries: list[_Entry], blamed: _Entry | None, interrupted: bool) -> list[Finding]:
        findings = []
        ok, failure = self._error <= self._tolerance, self._trace.failure
        for entry in entries[:_DESCRIBED]:
            row = entry.row
            if entry is blamed or row.verdict == "differs":
                harmless = ok or (row.effect is not None and row.effect <= self._tolerance)
                findings.append(
                    Finding(
                        "fault" if entry is blamed else "note" if harmless else "warning",
                        "precision" if row.verdict == "precision" else "difference",
                        row.op,
                        describe_row(row, entry.evidence),
                        row.position,
                        row.variable,
                        entry.evidence.index if entry.evidence else None,
                        row.ops,
                    )
                )
        if failure:
            at = len(self._trace.steps)
            findings.insert(bool(blamed), Finding("fault", "error", failure.op, failure.message, at))
        elif not (ok or blamed or interrupted):
            findings.insert(0, describe_amplifier([entry.row for entry in entries]))
        differing = [entry.row for entry in entries if entry.row.verdict == "differs"]
        if blamed and differing and (first := min(differing, key=lambda row: row.position)) is not blamed.row:
            message = f"Of the {len(differing):,} ops that differ, the first to run is {first.op}."
            findings.append(Finding("note", "first", first.op, message, first.position, first.variable))
        if 0 < 2 * self._error < math.hypot(*(row.effect or 0 for row in differing)) < math.inf and len(differing) > 4:
            findings.append(Finding("warning", "rough", None, ROUGH))
        findings += [Finding("note", "reference", None, note) for note in self._reference.notes]
        return ranked(findings)
