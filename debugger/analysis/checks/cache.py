"""`check_cache`: whether a decoder's cached calls give what one pass over all their tokens gives."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations, islice
from typing import Any

import numpy as np

from opstep.analysis.calls.marks import CallMark, mark_for, with_marks
from opstep.analysis.calls.one_pass import OnePass
from opstep.analysis.calls.parting import Parting, find_parting
from opstep.analysis.calls.sequence import TokenSequence, outputs_with
from opstep.analysis.calls.sides import dtypes_of
from opstep.analysis.calls.wording import in_their_calls, spanned
from opstep.analysis.compare.agreement import Difference, check_tolerance, default_tolerance, judge
from opstep.analysis.compare.reference import feeds_of
from opstep.analysis.diagnose.failure import failure_findings
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import Report, described, ranked
from opstep.recording.calls import Outcome
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value
from opstep.session import Session, record_run, recorded_calls

_ROUNDING_MARGIN = 4
"""Once a call's error has proved to be amplified rounding, a later call may have so many times that error."""


@dataclass(repr=False, eq=False)
class CacheCheck(Report):
    """Made by `opstep.check_cache`."""

    session: Session
    ok: bool = False
    """Whether every call was checked, and none parts from the pass."""
    culprit: Op | None = None
    """The op at which they part. For a wrong input, it is that input's feed op."""
    suspects: list[Op] = field(default_factory=list)
    """The culprit or, where no one op was shown to be it, the ops among which it is."""
    call: int = 1
    """The call that goes wrong or, if none does, the one that is furthest from the pass."""
    error: float = math.nan
    """Of the logits, in relative L2: in the first call that parts, or else the largest."""
    tolerance: float = math.nan
    findings: list[Finding] = field(default_factory=list)
    interrupted: bool = False
    summary: str = "Interrupted before the check was complete."

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`. Ops are given by name, and an error that is not finite as text."""
        blame = {"culprit": self.culprit and self.culprit.name, "suspects": [op.name for op in self.suspects]}
        numbers = {"error": self.error, "tolerance": self.tolerance}
        finite = {name: number if math.isfinite(number) else str(number) for name, number in numbers.items()}
        return {"ok": self.ok, **blame, "call": self.call, **finite, **super().to_dict()}


def check_cache(session: Session, tolerance: float | None = None) -> CacheCheck:
    """Hold a decoder's calls against one pass over the same tokens, and name the call and the op or feed that part.

    It needs no reference, so it cannot see a fault that the pass has too. `tolerance` is as for `opstep.compare`.
    The session does not move.
    """
    if not isinstance(session, Session):
        raise UsageError(f"check_cache takes a session from opstep.generate, not a {type(session).__name__}.")
    check_tolerance(tolerance)
    result = CacheCheck(session)
    with Progress("Checking the cache, call", session.calls) as progress:
        _Check(result, tolerance, progress).run()
    result.findings, result.interrupted = in_their_calls(ranked(result.findings)), progress.interrupted
    return result


class _Check:
    def __init__(self, result: CacheCheck, tolerance: float | None, progress: Progress) -> None:
        self._result, self._session, self._progress = result, result.session, progress
        self._calls = calls = recorded_calls(result.session)
        if len(calls.numbers) < 2 or not calls.carry(calls.numbers[-1]):
            raise UsageError("check_cache needs two or more calls that carry a cache, as those of opstep.generate do.")
        self._sequence = TokenSequence(calls)
        self._name, self._pass = self._sequence.decoder.logits, OnePass(result.session, calls, self._sequence)
        self._tolerance = default_tolerance(dtypes_of(result.session)) if tolerance is None else float(tolerance)
        result.tolerance = self._allowed = self._tolerance
        self._last = self._last_checkable()
        self._marks: dict[int, CallMark] = {}
        with_marks(result, self._marks)
        self._differences: dict[int, Difference] = {}
        self._partings: dict[int, Parting | None] = {}
        self._idle: set[str] = set()
        """The feeds that were wrong to no effect."""
        self._sound: int | None = None
        """The last call whose logits differ although all its ops are sound."""

    def run(self) -> None:
        result, first, last = self._result, self._calls.numbers.start, self._last
        for outcome in islice(self._calls.outcomes(), last - first + 1):
            self._progress.advance()
            difference = self._differences[outcome.call] = self._judged(outcome.call, outcome.outputs, self._allowed)
            self._marks[outcome.call] = mark_for(difference, self._allowed)
            if self._has_wrong_feed(outcome) or (not difference.ok and self._has_wrong_op(outcome.call)):
                return
        # The logits of a model that amplifies rounding may hide a fault, which its ops do not.
        if self._sound is not None and self._sound < last and self._parts(last) and self._has_wrong_op(last):
            return
        result.error, result.call = max((each.error, call) for call, each in self._differences.items())
        result.ok = last == self._calls.numbers[-1]
        result.summary = (
            f"The cache is right in {spanned(first, last)}: the logits are off by at most {result.error:.2g} from "
            f"those of one pass (relative L2, tolerance {result.tolerance:.2g})."
        )
        if not result.ok:
            self._report_unchecked(last + 1)

    def _report_unchecked(self, call: int) -> None:
        result = self._result
        with closing(record_run(self._session, call=call)) as run:
            findings = self._failure(run)
        if findings:
            result.summary += f" Call {call:,} fails, and so does the pass, so the cache is not the cause."
        else:
            result.summary += f" From call {call:,} on, the pass itself fails."
            message = f"One pass up to this call fails, so the cache was not checked. {self._pass.failure(call)}"
            findings = [Finding("warning", "unchecked", None, message, advice="Compare with a reference instead.")]
        result.findings += [replace(finding, call=call) for finding in findings]
        result.call = call

    def _last_checkable(self) -> int:
        """The last call up to which one pass can run."""
        numbers = self._calls.numbers

        def fails(call: int) -> bool:
            return self._pass.outputs(call) is None

        for call in numbers[:-3:-1]:
            if not fails(call):
                return call
        if not (count := bisect_left(numbers[:-2], True, key=fails)):
            raise UsageError(f"The first call fails, so there is no cache to check. {self._pass.failure(numbers[0])}")
        return numbers[count - 1]

    def _judged(self, call: int, outputs: Mapping[str, Value] | None, tolerance: float) -> Difference:
        if outputs is None:
            return Difference(self._name, "missing", math.inf, "it fails, and the pass does not")
        own, logits = outputs[self._name], (self._pass.outputs(self._last) or {})[self._name]
        if isinstance(logits, Tensor) and logits.shape[-2:-1] == (self._sequence.span(self._last).stop,):
            return judge(self._name, own, self._sequence.rows(logits.numpy(), call, own), tolerance)
        # A model that gives only the last token's logits needs a pass for each call.
        return judge(self._name, own, (self._pass.outputs(call) or {}).get(self._name), tolerance)

    def _has_wrong_feed(self, outcome: Outcome) -> bool:
        """The mask and the positions are looked at in every call. One that has proved to have no effect is not."""
        wrong = dict(self._sequence.wrong_feeds(outcome.call, outcome.inputs))
        if not wrong or (wrong.keys() <= self._idle and self._differences[outcome.call].ok):
            return False
        with closing(record_run(self._session, call=outcome.call)) as run:
            findings = self._wrong_feeds(run, outcome, wrong)
        self._idle.update(wrong)
        return self._reported(findings, outcome.call, outcome.call)

    def _has_wrong_op(self, call: int) -> bool:
        """Look into a call whose logits differ. Returns False if that proves to be no more than rounding."""
        if self._sound is not None and self._parts(call):
            since = range(self._sound + 1, call)
            call = since.start + bisect_left(since, True, key=self._parts)
        for suspect in dict.fromkeys([self._first_wrong_writer(call), call]):
            with closing(record_run(self._session, call=suspect)) as run:
                if self._reported(self._wrong_op(run) or self._failure(run), suspect, call):
                    return True
        if not math.isfinite(error := self._differences[call].error):
            message = "The logits differ from those of one pass, but no op could be shown to be the cause."
            return self._reported([Finding("fault", "cache", None, message)], call, call)
        self._sound = call
        self._result.tolerance = self._allowed = _ROUNDING_MARGIN * error
        self._marks[call] = CallMark("close", f"off by {error:.2g}, from rounding")
        message = (
            f"The logits are off by {error:.2g}, but each op gives the pass's result from the pass's operands. The "
            f"model amplifies rounding, so later calls may be off by {self._allowed:.2g}, and the last is checked op "
            "by op."
        )
        self._result.findings.append(Finding("note", "amplified", None, message, call=call))
        return False

    def _reported(self, findings: list[Finding], call: int, shown_in: int) -> bool:
        """Make any findings about a call the result. `shown_in` is the call whose logits they concern."""
        if findings:
            result, difference = self._result, self._differences[shown_in]
            result.findings += [replace(finding, call=call) for finding in findings]
            result.call, result.error = call, difference.error
            result.summary = self._summary(shown_in, difference)
        return bool(findings)

    def _summary(self, call: int, difference: Difference) -> str:
        result = self._result
        sentences = [f"Call {call:,} of {self._calls.numbers[-1]:,} parts from one pass: {difference.message}."]
        if result.call != call:
            sentences.append(f"It inherits that from call {result.call:,}, through the cache.")
        if result.culprit:
            sentences.append(f"The culprit is {described(result.culprit)}.")
        elif result.suspects:
            sentences.append(f"The cause is among {listed(op.name for op in result.suspects)}.")
        return " ".join(sentences)

    def _first_wrong_writer(self, call: int) -> int:
        """The first call that hands on a wrong cache, if `call` was given one. Otherwise it is `call`."""

        def is_given_wrong(number: int) -> bool:
            given = self._calls.inputs(number)
            caches = self._pass.caches(number, given, self._last)
            return not all(judge(name, given[name], cache, self._allowed).ok for name, cache in caches.items())

        later = range(self._calls.numbers.start + 1, call)
        if call == self._calls.numbers.start or not is_given_wrong(call):
            return call
        return later.start + bisect_left(later, True, key=is_given_wrong) - 1

    def _wrong_feeds(self, run: RecordedRun, outcome: Outcome, wrong: Mapping[str, HostArray]) -> list[Finding]:
        """The fewest that have to be put right for the logits to agree or, if none do that, to change."""
        moved: dict[tuple[str, ...], Difference] = {}
        for names in (names for count in range(len(wrong)) for names in combinations(wrong, count + 1)):
            outputs = outputs_with(run, {name: wrong[name] for name in names})
            own = outcome.outputs and outcome.outputs[self._name]
            if outputs and not judge(self._name, own, outputs[self._name], self._tolerance).ok:
                moved[names] = self._judged(run.call, outputs, self._allowed)
        if not moved:
            return []
        names = min(moved, key=lambda names: not moved[names].ok)
        effect = "With that put right, the logits agree." if moved[names].ok else "That changes the logits."
        findings = [_feed_finding(run, name, wrong[name], effect) for name in names]
        self._blame([finding.op for finding in findings if finding.op])
        return findings

    def _parts(self, call: int) -> bool:
        with closing(record_run(self._session, call=call)) as run:
            return self._parting(run) is not None

    def _parting(self, run: RecordedRun) -> Parting | None:
        if run.call not in self._partings:
            theirs: dict[int, Value] = dict(self._pass.counterparts(run))
            refs, given = feeds_of(run), {column.variable.name: column.value for column in run.feed.columns}
            caches = self._pass.caches(run.call, given, run.call) if run.carry else {}
            theirs |= {refs[name].key: cache for name, cache in caches.items() if name in refs}
            self._partings[run.call] = find_parting(run, theirs, self._tolerance)
        return self._partings[run.call]

    def _wrong_op(self, run: RecordedRun) -> list[Finding]:
        if (parting := self._parting(run)) is None:
            return []
        self._blame(list(dict.fromkeys(step.op for step in parting.stretch)))
        return [_finding(parting, self._result.suspects)]

    def _failure(self, run: RecordedRun) -> list[Finding]:
        findings = failure_findings(run)
        self._blame([findings[0].op] if findings and findings[0].op else [])
        return findings

    def _blame(self, ops: list[Op]) -> None:
        self._result.suspects, self._result.culprit = ops, ops[0] if len(ops) == 1 else None


def _feed_finding(run: RecordedRun, name: str, right: HostArray, effect: str) -> Finding:
    ref = feeds_of(run)[name]
    step, given = run.writer(ref), run.value(ref)
    message = (
        f'The feed "{name}" does not follow on from the calls before. It is {_shown(given)}, and should be '
        f"{_shown(right)}. {effect}"
    )
    advice = "Check the loop that makes this input: it has to count the tokens that are in the cache."
    index = judge(name, given, right, 0).index
    return Finding("fault", "feed", step.op, message, step.position + 1, name, index, advice=advice)


def _finding(parting: Parting, suspects: list[Op]) -> Finding:
    step, ref, difference, _ = parting
    evidence = difference.message.replace("the reference", "the pass")
    message = f"{step.op} is the first to give another result than in one pass over all the tokens. Its {evidence}."
    if len(suspects) == 1:
        message += " Its operands are right."
        advice = "Check how the op uses the cache or the positions, and whether a length was fixed by the export."
    else:
        others = listed(op.name for op in suspects[:-1])
        message += f" The pass cannot vouch for all its operands, so the cause may lie in {others}."
        advice = "Step through these ops, and check that each length and position counts the cached tokens."
    position = step.position + 1
    return Finding("fault", "cache", step.op, message, position, ref.name, difference.index, tuple(suspects), advice)


def _shown(value: Any) -> str:
    array = np.asarray(value)
    return f"{np.array2string(array, threshold=6, edgeitems=2, separator=', ')} of shape {list(array.shape)}"
