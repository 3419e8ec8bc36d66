"""`compare` for many calls: screen each call's outputs, then compare the first that differs op by op."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from opstep.analysis.calls.marks import CallMark, mark_for, with_marks
from opstep.analysis.calls.sides import OtherSession, Side, TransformersModel, dtypes_of
from opstep.analysis.calls.wording import in_their_calls, spanned
from opstep.analysis.compare.agreement import Difference, default_tolerance, judge
from opstep.analysis.compare.reference import Reference
from opstep.analysis.compare.result import Comparison
from opstep.analysis.findings import Finding
from opstep.analysis.progress import Progress
from opstep.analysis.report import ranked
from opstep.recording.calls import Outcome
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import listed
from opstep.runtime.values.tensor import Tensor, Value
from opstep.session import Session, record_run, recorded_calls

CompareCall: TypeAlias = Callable[
    [Session, RecordedRun, Reference, float, Progress, Sequence[str] | None, Collection[str]], Comparison
]
"""Compares one call op by op. Its last arguments are the outputs that count, and the feeds that were carried."""


def side_of(session: Session, reference: Any) -> Side | None:
    """None if the reference is about one call only, which is then the session's present one."""
    ours = recorded_calls(session)
    if isinstance(reference, Session):
        theirs = recorded_calls(reference)
        generated = all(calls.token(calls.numbers.start) is not None for calls in (ours, theirs))
        has_many = [len(calls.numbers) > 1 for calls in (ours, theirs)]
        return OtherSession(ours, reference) if all(has_many) or (generated and any(has_many)) else None
    return TransformersModel(ours, reference) if TransformersModel.fits(reference, ours) else None


class CallSearch:
    def __init__(
        self,
        session: Session,
        side: Side,
        tolerance: float | None,
        outputs: Sequence[str] | None,
        progress: Progress,
        compare_call: CompareCall,
    ) -> None:
        self._session, self._side, self._calls = session, side, side.ours
        self._outputs, self._progress, self._compare_call = outputs, progress, compare_call
        self._tolerance = default_tolerance(dtypes_of(session) | side.dtypes()) if tolerance is None else tolerance
        self._unscreened: set[str] = set()
        """The reference's outputs that only a comparison op by op can pair with the session's."""
        self._marks: dict[int, CallMark] = {}

    def result(self) -> Comparison:
        first, last = self._calls.numbers.start, self._calls.numbers[-1]
        reached, worst = first, (0.0, first)
        for ours, theirs in self._side.beside(self._calls.outcomes(), self._tolerance):
            self._progress.advance(f"call {ours.call:,} of {last:,}", 0)
            reached, differences = ours.call, self._screened(ours, theirs)
            if differences and all(difference.ok for difference in differences):
                largest = max(differences, key=lambda difference: difference.error)
                self._marks[ours.call] = mark_for(largest, self._tolerance)
                worst = max(worst, (largest.error, ours.call))
                continue
            result = self._op_by_op(ours.call)
            self._marks[ours.call] = CallMark("fine" if result.ok else "fault", result.summary)
            if result.interrupted:
                return self._worded(result, f"Call {ours.call:,} of {last:,}.")
            if not result.ok:
                return self._traced(result)
            self._unscreened.update(each.name for each in differences if each.kind in ("missing", "shape"))
            worst = max(worst, (result.error, ours.call))
        shown = worst[1] if worst[0] else min(self._calls.present, reached)
        rest = f", and the {last - reached:,} after them were not compared" if reached < last else ""
        lead = f"No difference shows in {spanned(first, reached)}{rest}. This is call {shown:,}."
        return self._worded(self._op_by_op(shown), lead)

    def _screened(self, ours: Outcome, theirs: Outcome) -> list[Difference]:
        """Nothing if the outputs cannot be judged by themselves."""
        if ours.outputs is None or theirs.outputs is None:
            return []
        spare = (name for name in ours.outputs if name not in theirs.outputs)
        names = {name: name if name in ours.outputs else next(spare, "") for name in theirs.outputs}
        if self._outputs is not None:
            names = {name: own for name, own in names.items() if {name, own} & {*self._outputs}}
            if len(names) < len(self._outputs):
                return []
        fed_as = {output: name for name, output in self._calls.carry(ours.call).items()}
        return [
            self._judged(name, ours.outputs.get(own), theirs.outputs[name], ours.inputs.get(fed_as.get(own, "")))
            for name, own in names.items()
            if name not in self._unscreened
        ]

    def _judged(self, name: str, own: Value, other: Value, before: Value) -> Difference:
        """Of a cache that has only grown, the part that `before` had was judged in an earlier call."""
        if isinstance(own, Tensor) and isinstance(other, Tensor) and own.shape == other.shape:
            a, b = own.numpy(), other.numpy()
            if a.dtype == b.dtype and np.array_equal(a, b):
                return Difference(name, "agrees", 0.0, "")
            if (new := _new_part(a, before)) and (part := judge(name, a[new], b[new], self._tolerance)).ok:
                return part
        return judge(name, own, other, self._tolerance)

    def _op_by_op(self, call: int, *, caches: bool = False) -> Comparison:
        session, tolerance, outputs = self._session, self._tolerance, None if caches else self._outputs
        with (
            closing(record_run(session, call=call)) as run,
            closing(self._side.reference(run, tolerance, caches=caches)) as reference,
        ):
            return self._compare_call(session, run, reference, tolerance, self._progress, outputs, run.carry)

    def _traced(self, result: Comparison) -> Comparison:
        """For the first call whose outputs differ. If it only inherits that, the result is of the call to blame."""
        call, last = result.call, self._calls.numbers[-1]
        lead = f"Call {call:,} of {last:,} is the first that goes wrong."
        differing = self._differing_inputs(call)
        if not differing or not (self._inherits(result) or not result.suspects):
            return self._worded(result, lead)
        later = range(self._calls.numbers.start + 1, call)
        writer = later.start + bisect_left(later, True, key=lambda number: bool(self._differing_inputs(number))) - 1
        earlier = self._op_by_op(writer, caches=True)
        if earlier.ok:
            return self._worded(result, lead)
        message = f"This call inherits the difference, in the carried {listed(differing)}."
        shown = Finding("note", "inherited", None, message, 0, differing[0], call=call)
        earlier.findings.append(shown)
        return self._worded(earlier, f"{lead} It inherits that from call {writer:,}.")

    def _inherits(self, result: Comparison) -> bool:
        with closing(record_run(self._session, call=result.call)) as run:
            return self._side.is_inherited(run, self._tolerance)

    def _differing_inputs(self, call: int) -> list[str]:
        if not self._calls.carry(call):
            return []
        ours, theirs = self._calls.inputs(call), self._side.carried(call)
        return [name for name, value in theirs.items() if not judge(name, ours[name], value, self._tolerance).ok]

    def _worded(self, result: Comparison, lead: str) -> Comparison:
        findings = [_with_advice(finding, self._tolerance) for finding in result.findings]
        result = replace(result, findings=ranked([*findings, *self._side.notes]))
        return with_marks(_led_by(lead, result), self._marks)


def of_present_call(result: Comparison) -> Comparison:
    """For a reference that is about one call. Where the session has others, the result says which it was."""
    count = result.session.calls
    return _led_by(f"Only call {result.call:,} of {count:,} was compared.", result) if count > 1 else result


def _led_by(lead: str, result: Comparison) -> Comparison:
    return replace(result, findings=in_their_calls(result.findings), _summary=f"{lead} {result.summary}")


def _with_advice(finding: Finding, tolerance: float) -> Finding:
    if finding.kind != "inherited" or finding.severity == "note":
        return finding
    advice = f"It builds up over many calls. To see which op starts it, compare with tolerance={tolerance / 100:.2g}."
    return replace(finding, advice=advice)


def _new_part(array: Any, before: Value) -> tuple[slice, ...] | None:
    """The index of what was appended to `before`, if `array` starts with it."""
    if not isinstance(before, Tensor) or len(before.shape) != array.ndim:
        return None
    axes = [axis for axis, size in enumerate(before.shape) if size != array.shape[axis]]
    if len(axes) != 1 or (size := before.shape[axes[0]]) > array.shape[axes[0]]:
        return None
    lead = (slice(None),) * axes[0]
    return (*lead, slice(size, None)) if np.array_equal(array[(*lead, slice(size))], before.numpy()) else None
