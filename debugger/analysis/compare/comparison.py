"""`compare`: which op makes a session's outputs differ from a reference's.

`pairing` finds each value's counterpart, `outputs` judges the outputs, `ranking` measures what each op's error does to
them, and `narrowing` looks for proof against one op. `evidence` and `wording` make the findings.
"""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from opstep.analysis.calls.comparing import CallSearch, of_present_call, side_of
from opstep.analysis.compare import wording
from opstep.analysis.compare.agreement import Agreement, check_tolerance, default_tolerance
from opstep.analysis.compare.counterparts import Counterparts
from opstep.analysis.compare.effects import Effects
from opstep.analysis.compare.evidence import Evidence, gather
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.narrowing import Blame, Narrower
from opstep.analysis.compare.outputs import Target, find_targets, find_ties
from opstep.analysis.compare.pairing import Pairer
from opstep.analysis.compare.ranking import Entry, Ranking
from opstep.analysis.compare.recordings import as_values, read_recording
from opstep.analysis.compare.reference import Reference, feeds_of, from_run, from_tensors
from opstep.analysis.compare.result import Comparison
from opstep.analysis.compare.torch_module import from_module
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import ranked
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.feeds.checking import Feed
from opstep.runtime.ir.program import Op, Program, default_feed_of
from opstep.session import Session, debug, options_of, record_run

_DESCRIBED = 8
"""So many rows get a finding."""
_OVERSTATED = 3
"""Independent errors add up in squares. If that gives so many times the error, the effects were amplified."""


def compare(
    session: Session | Program,
    reference: Any,
    tolerance: float | None = None,
    *,
    outputs: str | Sequence[str] | None = None,
) -> Comparison:
    """Find the op that makes a session's outputs differ from a reference's. Neither session moves.

    The reference is another session, a program, a mapping of names to arrays, the torch module that the model was
    exported from, or the path of an .npz file, a safetensors file or Polygraphy's saved outputs. A program from
    `opstep.record` may stand on either side. `tolerance` is a relative L2 error: by default 1e-4, or 1e-2 where an op
    computes in float16 and 1e-1 in a coarser type. Integers, booleans, strings and shapes must be equal. `outputs`
    names those that count, by default all of the reference's.

    The result's `culprit` is an op only where an experiment shows it. Otherwise see `suspects`.

    Of many calls, the first that differs is found. The reference is then a session or a transformers model.
    """
    if isinstance(session, Program) and default_feed_of(session):
        session = debug(session)
    if not isinstance(session, Session):
        raise UsageError(f"compare takes a session from opstep.debug first, not a {type(session).__name__}.")
    check_tolerance(tolerance)
    names = _output_names(outputs)
    with Progress("Comparing") as progress:
        result = compare_with(session, reference, tolerance, progress, outputs=names)
    return interrupted(session, tolerance) if progress.interrupted else result


def compare_with(
    session: Session, source: Any, tolerance: float | None, progress: Progress, *, outputs: Sequence[str] | None = None
) -> Comparison:
    """An interrupt is raised only if it comes before the outputs have been compared."""
    if side := side_of(session, source):
        return CallSearch(session, side, tolerance, outputs, progress, _compare).result()
    with closing(record_run(session)) as run, closing(_reference(run, source)) as reference:
        return of_present_call(_compare(session, run, reference, tolerance, progress, outputs, ()))


def same_feed(feed: Feed, program: Program) -> Any:
    """A session's inputs for another program, by position if that has other names for them."""
    named = {given.variable.name: given.value for given in feed.columns}
    return named if named.keys() <= {variable.name for variable in program.feeds} else list(named.values())


def interrupted(session: Session, tolerance: float | None) -> Comparison:
    summary = "Interrupted before the outputs were compared."
    return Comparison(
        None, False, math.nan, math.nan if tolerance is None else tolerance, [], [], session, summary, True
    )


def _compare(
    session: Session,
    run: RecordedRun,
    reference: Reference,
    tolerance: float | None,
    progress: Progress,
    outputs: Sequence[str] | None,
    inherited: Collection[str],
) -> Comparison:
    """One call. The feeds in `inherited` may differ without being blamed, as does a state that an earlier call made."""
    if options_of(session).fetch is not None:
        # A user who fetches other values has not lost the reference's outputs.
        named = (end for end in reference.ends if end.ref and (end.how == "name" or end.ref.key not in reference.hints))
        reference.ends = list(named)
    with closing(GuidedRun(run)) as guided:
        search = _Search(guided, reference, tolerance, progress, outputs, inherited)
        try:
            search.explain()
        except KeyboardInterrupt:
            return search.result(session, interrupted=True)
        return search.result(session, interrupted=False)


def _output_names(outputs: object) -> list[str] | None:
    if outputs is None:
        return None
    names = [outputs] if isinstance(outputs, str) else outputs
    if not isinstance(names, Collection) or not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"outputs is a name or a list of one or more names, not {outputs!r}.")
    return list(dict.fromkeys(names))


def _from_finished(run: RecordedRun, other: RecordedRun) -> Reference:
    if other.failure:
        raise UsageError(f"The reference has no outputs, because its run fails. {other.failure.message}")
    return from_run(run, other)


def _reference(run: RecordedRun, reference: Any) -> Reference:
    if isinstance(reference, Program):
        reference = debug(reference, None if default_feed_of(reference) else same_feed(run.feed, reference))
    if isinstance(reference, Session):
        return _from_finished(run, record_run(reference))
    if isinstance(reference, Mapping):
        return from_tensors(run, as_values(reference))
    if isinstance(reference, str | os.PathLike):
        tensors, notes = read_recording(Path(reference).expanduser())
        recording = from_tensors(run, tensors)
        recording.notes += notes
        return recording
    if hasattr(reference, "named_modules"):
        return from_module(run, reference)
    raise UsageError(
        "The reference is a session, a program, a mapping of names to arrays, a torch module or the path of recorded "
        f"tensors, not a {type(reference).__name__}."
    )


class _Search:
    """`explain` may be interrupted at any point. `result` computes nothing, and reports what is known by then."""

    def __init__(
        self,
        guided: GuidedRun,
        reference: Reference,
        tolerance: float | None,
        progress: Progress,
        outputs: Sequence[str] | None,
        inherited: Collection[str],
    ) -> None:
        self._guided, self._run, self._reference = guided, guided.run, reference
        run = guided.run
        pairer = Pairer(guided, reference)
        pairer.pair_all(lambda position: progress.advance(f"step {position:,} of {len(run):,}"))
        self._quantizers = pairer.quantizers
        feeds = (guided.pairs.get(ref.key) for name, ref in feeds_of(run).items() if name in inherited)
        self._inherited = [pair for pair in feeds if pair and pair.error]
        for pair in self._inherited:
            pair.introduced, pair.inherited = 0.0, pair.error
        dtypes = {*(ref.dtype for step in run.steps for ref in step.outputs), *(item.dtype for item in reference.items)}
        self._tolerance = default_tolerance(dtypes) if tolerance is None else float(tolerance)
        self._targets = find_targets(guided, reference, self._tolerance, outputs)
        self._failing = [target for target in self._targets if target.pair and not target.difference.ok]
        self._narrower = Narrower(guided, pairer.quantizers.trips)
        self._ranking = Ranking(guided, self._narrower, progress)
        self._ties: list[Pair] = []
        self._blamed: Entry | None = None
        self._blame: Blame | None = None
        """For the blamed row or, with none, for the op that fails."""
        self._evidence: dict[Entry, Evidence] = {}
        self._explained = False

    def explain(self) -> None:
        ranking = self._ranking
        ranking.judge(self._quantizers)
        if self._failing:
            sound = [pair for entry in ranking.ranked() if entry.row.verdict != "differs" for pair in entry.pairs]
            self._ties = find_ties(self._guided, self._failing, sound, self._tolerance)
        if (self._failing or self._run.failure) and not self._ties:
            ranking.measure(Effects(self._guided, self._reference, self._failing), self._failing, self._tolerance)
            if blamed := ranking.blamed(self._failing, self._tolerance):
                self._blame, self._blamed = self._blame_for(blamed), blamed
            elif self._run.failure:
                self._blame = self._narrower.blame_failure()
        self._explained = True
        for entry in self._entries()[:_DESCRIBED]:
            if entry.row.verdict != "same":
                blame = self._blame if entry is self._blamed else None
                self._evidence[entry] = gather(self._guided, self._narrower, entry, blame, self._reference.is_graph)

    def result(self, session: Session, interrupted: bool) -> Comparison:
        suspects, proven = self._suspects()
        if self._run.failure:
            ok, error, summary = False, math.inf, "The session fails, so it has no outputs to compare."
        else:
            agreement = Agreement.of((target.difference for target in self._targets), self._tolerance)
            inner = "The reference has none of the outputs. The last tensors that it has"
            summary = agreement.describe("The outputs" if self._targets[0].is_output else inner)
            ok, error = agreement.ok, agreement.error
        if proven:
            summary += " " + wording.describe_culprit(suspects[0])
        elif suspects:
            summary += " " + wording.describe_suspects(suspects, bool(self._blame and self._blame.is_gap))
        elif self._ties:
            summary += " Only a near tie flipped."
        if interrupted:
            summary += " Interrupted, so the ranking is incomplete."
        call = self._run.call
        findings = [replace(finding, call=call) for finding in ranked(self._findings(ok, error))]
        return Comparison(
            culprit=suspects[0] if proven else None,
            ok=ok,
            error=error,
            tolerance=self._tolerance,
            rows=[entry.row for entry in self._entries()],
            findings=findings,
            session=session,
            _summary=summary,
            interrupted=interrupted,
            suspects=suspects,
            call=call,
            _counterparts=Counterparts(self._guided),
        )

    def _blame_for(self, entry: Entry) -> Blame:
        if entry.row.verdict == "precision":
            ops = [step for step in entry.steps if step.outputs[0].key not in self._guided.stored]
            blame = Blame(ops, len(ops) == 1)
        else:
            blame = self._narrower.blame(entry.pairs[0])
        if blame.proven:
            entry.row.op = self._ranking.own(blame.suspects[0])
            entry.row.ops = tuple(dict.fromkeys([*entry.row.ops, entry.row.op]))
        return blame if self._ranking.complete else replace(blame, proven=False)

    def _entries(self) -> list[Entry]:
        others = [entry for entry in self._ranking.ranked() if entry is not self._blamed]
        return [self._blamed, *others] if self._blamed else others

    def _suspects(self) -> tuple[list[Op], bool]:
        """The suspects, and whether the one that there is has been proven guilty."""
        blame, failure = self._blame, self._run.failure
        ops = list(dict.fromkeys(map(self._ranking.own, blame.suspects))) if blame else []
        if self._blamed is None and failure and failure.op:
            return [*ops, failure.op], self._explained and not ops
        return ops, bool(blame and blame.proven)

    def _findings(self, ok: bool, error: float) -> Iterator[Finding]:
        entries, failure = self._entries(), self._run.failure
        rows = [entry.row for entry in entries]
        for entry in entries[:_DESCRIBED]:
            if entry is self._blamed or entry.row.verdict == "differs":
                yield self._finding(entry, ok)
        if failure:
            advice = "opstep.diagnose explains why it fails."
            yield Finding("fault", "error", failure.op, failure.message, len(self._run), advice=advice)
        yield from map(self._missing, (target for target in self._targets if target.pair is None))
        if self._ties:
            yield self._tie(self._ties[0])
        elif self._failing and self._explained and self._blamed is None:
            yield self._unexplained() or wording.describe_amplifier(rows)
        advice = "Compare with a session of a float model."
        if self._blamed and not self._ranking.complete:
            message = "Too many ops differ to measure each, so another may matter more."
            yield Finding(
                "warning", "ranking", None, message, advice="Put right what is known to differ, and compare again."
            )
        elif self._blamed and math.inf > math.hypot(*(row.effect or 0 for row in rows)) > _OVERSTATED * error:
            yield Finding("warning", "ranking", None, wording.ROUGH, advice=advice)
        yield from (Finding("note", "reference", None, note) for note in self._reference.notes)

    def _finding(self, entry: Entry, ok: bool) -> Finding:
        row, pair, evidence = entry.row, entry.pairs[0], self._evidence.get(entry)
        blame = self._blame if entry is self._blamed else None
        ops = self._suspects()[0] if blame else [row.op] if pair.kind == "quantizer" else list(row.ops)
        sentences = [*wording.lead(row, pair, ops, blame), *(evidence.sentences if evidence else ())]
        harmless = ok or bool(self._ties) or (row.effect is not None and row.effect <= self._tolerance)
        lesser: Literal["note", "warning"] = "note" if harmless else "warning"
        return Finding(
            "fault" if blame else lesser,
            "precision" if row.verdict == "precision" else "difference",
            ops[0] if blame and not blame.proven else row.op,
            " ".join(sentences),
            row.position,
            row.variable,
            evidence.index if evidence else None,
            row.ops,
            advice=evidence.advice if evidence else "",
        )

    def _missing(self, target: Target) -> Finding:
        alone = Pair(self._run.steps[-1], self._run.steps[-1].outputs[0], target.item, "name", kind="gap")
        message = f'The session has no output that stands for the reference\'s "{target.difference.name}".'
        message = " ".join([message, *wording.describe_counterpart(alone, self._narrower.their_stretch(alone))])
        kept = [each.difference.name for each in self._targets if each.pair]
        advice = f"If it is not needed, pass outputs={kept}." if kept else "Check that the models belong together."
        return Finding("fault", "missing", None, message, advice=advice)

    def _tie(self, pair: Pair) -> Finding:
        message = (
            f"A near tie flipped the choice of {wording.located(pair.step.op)}. Its operands agree with the "
            "reference's, and so do the outputs once it chooses as the reference does. No op is to blame."
        )
        advice = "Compare its operands instead, with outputs=, or try another input."
        return Finding("warning", "tie", None, message, pair.step.position + 1, pair.ref.name, advice=advice)

    def _unexplained(self) -> Finding | None:
        if self._ranking.reference_quantizes:
            message = "No op is to blame: the reference is quantized, and its quantizers make the difference."
            return Finding(
                "warning", "quantized", None, message, advice="To rank them, pass the quantized model first."
            )
        if not self._inherited:
            return None
        names = listed(pair.ref.name for pair in self._inherited)
        message = f"No op of this call is to blame. It inherits a difference in {names}."
        return Finding("warning", "inherited", None, message, advice="Compare the calls before it.")
