"""Judging each NaN and infinity of a run by what came of it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from opstep.analysis.diagnose.causes import birth, verdict
from opstep.analysis.diagnose.damage import FAULT, WARNING, effect, fades
from opstep.analysis.diagnose.lineage import Link, lineage
from opstep.analysis.diagnose.nonfinite import Origin, Spread
from opstep.analysis.diagnose.results import Result, results_of
from opstep.analysis.diagnose.wording import finding_at, keep_in_float32
from opstep.analysis.elements import Element, arrays, is_inf, is_nan, spelled
from opstep.analysis.findings import Finding, Severity
from opstep.analysis.progress import Progress
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.precision import PRECISIONS, Precision
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.ref import Ref

_SAMPLES = 8
"""So many bad elements of one output are traced at most, in the search for its several origins."""
_TRIES = 2 * _SAMPLES
"""An origin that so many traces have missed is sought no more, or each of many outputs would seek it again."""
_TRIED_ALONE = 32
"""Seeing whether damage fades takes a pass over the run's steps, so only the first origins get one each."""
_WORTH_TRYING_TOGETHER = 3
"""Weighing overflows together takes the same two runs as weighing one, which are lost if any of them matters."""

_NO_HARM = "Nothing needs to change for this feed."


class Judge:
    """Turns the origins that a `Spread` has gathered into findings."""

    def __init__(self, run: RecordedRun, spread: Spread, progress: Progress) -> None:
        self._run, self._spread, self._progress = run, spread, progress
        self._settled: set[Origin] = set()
        """The origins that lie on the way to some traced element of an output."""
        self._met: set[tuple[Origin, str]] = set()
        """The same, each with what that element was: "NaN" or "infinite"."""
        self._tries: Counter[tuple[Origin, str]] = Counter()
        self._reaching: dict[Origin, Result] = {}
        """For an origin whose NaN or infinities may be in a result, that result."""
        self._results = results_of(run) if spread.origins else []

    def findings(self) -> Iterator[Finding]:
        seen = set()
        for result in self._results:
            for finding in self._in_result(result):
                if (finding.kind, finding.op) not in seen:
                    seen.add((finding.kind, finding.op))
                    yield finding
        rest = [origin for origin in self._spread.origins.values() if origin not in self._settled]
        yield from self._hidden([origin for origin in rest if origin.damage])
        yield from (self._without_damage(origin) for origin in rest if not origin.damage)

    def _in_result(self, result: Result) -> Iterator[Finding]:
        """Trace some of an output's NaN and infinities, as long as one of their origins is not accounted for."""
        if (taint := self._spread.taints.get(result.ref.key)) is None:
            return
        ref, value = result.ref, self._run.value(result.ref)
        for test, origins, word in [(is_nan, taint.nans, "NaN"), (is_inf, taint.infs, "infinite")]:
            masks = [test(array) for array in arrays(value)]
            count, size = sum(map(np.count_nonzero, masks)), sum(mask.size for mask in masks)
            self._reaching.update(dict.fromkeys(origins, result))
            for element in _samples(ref, masks):
                sought = [(origin, word) for origin in origins if (origin, word) not in self._met]
                if all(self._tries[each] >= _TRIES for each in sought):
                    break
                self._tries.update(sought)
                self._progress.advance(f"tracing {element}", 0)
                links = lineage(self._run, element)
                self._settle(links, word)
                found = verdict(self._run, links)
                extent = f" in {count:,} of its {size:,} elements" if size > 1 else ""
                yield replace(found, message=f"{found.message} The {result} is {word}{extent}.")

    def _settle(self, links: Sequence[Link], word: str) -> None:
        for link in links:
            keys = [("given", link.element.ref.name)]
            if link.step is not None:
                keys += [(kind, link.step.op.name) for kind in ("overflow", "nan", "inf")]
            for origin in filter(None, map(self._spread.origins.get, keys)):
                self._settled.add(origin)
                self._met.add((origin, word))

    def _hidden(self, origins: Sequence[Origin]) -> Iterator[Finding]:
        """Judge the NaNs and infinities that an op turned into finite numbers, by how far that moves the outputs.

        Weighing one takes two runs. So the first that is a fault ends the weighing, and once one overflow has proved
        harmless, the others are tried together.
        """
        overflows = [origin for origin in origins if origin.kind == "overflow"]
        shares: dict[Origin, float | None] = dict.fromkeys(self._fading(origins), 0.0)
        has_fault = False
        for origin in origins:
            self._progress.advance(f"weighing {origin.op}", 0)
            if origin not in shares and not has_fault:
                shares[origin] = self._effect([origin])
            finding = self._weighed(origin, shares.get(origin))
            yield finding
            has_fault = has_fault or finding.severity == "fault"
            if not has_fault and len(overflows) > _WORTH_TRYING_TOGETHER and origin is overflows[0]:
                together = self._effect(overflows[1:])
                if together is not None and together <= WARNING:
                    shares |= dict.fromkeys(overflows[1:], together)

    def _fading(self, origins: Sequence[Origin]) -> list[Origin]:
        """Those whose damage is gone within a few ops. They are tried all together first."""
        # What an overflow changed may seem to fade only because a later one wipes out the difference.
        tried = [origin for origin in origins if origin.kind != "overflow"] if self._results else []
        if len(tried) > 1 and fades(self._run, self._results, [one for origin in tried for one in origin.damage]):
            return tried
        return [origin for origin in tried[:_TRIED_ALONE] if fades(self._run, self._results, origin.damage)]

    def _weighed(self, origin: Origin, share: float | None) -> Finding:
        """`share` is how far the origin's damage moves an output, if that was measured."""
        severity: Severity
        if share is None:
            severity, result = "warning", "What that does to the outputs was not measured."
        elif share > FAULT:
            amount = f" by {share:.0%} of its scale" if share < math.inf else ""
            severity, result = "fault", f"That alone changes an output{amount}.{self._zero_output}"
        else:
            severity = "warning" if share > WARNING or origin.unchecked else "note"
            result = f"No output moves by more than {share:.2g} of its scale." if share else "No output changes."
        found = self._described(origin, brief=severity == "note")
        found = replace(found, severity=severity, message=f"{found.message} {_hiding(origin)} {result}")
        return replace(found, kind="harmless", advice=_NO_HARM) if severity == "note" else found

    def _effect(self, origins: Sequence[Origin]) -> float | None:
        damage = [one for origin in origins for one in origin.damage]
        wide = "float32" if all(map(self._fits_float32, origins)) else "float64"
        return effect(self._run, self._results, damage, Precision(PRECISIONS[wide]))

    def _fits_float32(self, origin: Origin) -> bool:
        """Whether float32 holds the numbers that the origin's elements should have been."""
        if origin.kind == "overflow":
            return self._dtype(origin) == "float16"
        return self._dtype(origin) != "float64"

    def _dtype(self, origin: Origin) -> str:
        precision = self._run.precision
        return str(origin.element.ref.dtype if precision is None else precision.dtype_for(origin.op))

    @cached_property
    def _zero_output(self) -> str:
        """A sentence to append, if an output is all zeros."""
        for name, ref in self._run.fetched:
            if (parts := arrays(self._run.value(ref))) and all(
                x.size > 1 and x.dtype != object and not x.any() for x in parts
            ):
                return f' The output "{name}" is all zeros.'
        return ""

    def _without_damage(self, origin: Origin) -> Finding:
        """Judge an origin that was traced to no output, and that decided no finite number."""
        if origin in self._reaching and origin.kind != "given":
            result = f"That may reach the {self._reaching[origin]} too."
        elif origin.needs_size and self._zero_output:
            found = self._described(origin)
            return replace(found, message=f"{found.message} {origin.end} hides that.{self._zero_output}")
        elif origin.needs_size:
            result = f"{origin.end} makes finite numbers of that, which may be wrong."
        elif origin.unchecked or (origin.end is None and not self._results):
            result = "What comes of that is not known."
        else:
            verb = "discards" if origin.kind == "nan" else "absorbs"
            result = f"{origin.end} {verb} that, so it does no harm." if origin.end else "No harm was traced to that."
            found = self._described(origin, brief=True)
            message = f"{found.message} {result}"
            return replace(found, severity="note", kind="harmless", message=message, advice=_NO_HARM)
        found = self._described(origin)
        return replace(found, severity="warning", message=f"{found.message} {result}")

    def _described(self, origin: Origin, brief: bool = False) -> Finding:
        """What happens at the origin itself, as if it were a fault."""
        element, path = origin.element, tuple(origin.path.values())
        if element.ref.position == origin.position:
            return replace(birth(self._run, element, brief=brief), path=path)
        value = spelled(element.of(self._run.value(element.ref)))
        name = element.ref.name
        if is_port(origin.op, "feed"):
            name = origin.op.outputs[0]
            text = f'The feed "{name}"{list(element.index) or ""} is {value}'
        else:
            text = f"{origin.op} reads {element} = {value}"
        if origin.kind == "overflow":
            kind, text = "overflow", f"{text}, which overflows {self._dtype(origin)}."
            advice = keep_in_float32(origin.op)
        else:
            kind, text = "nan" if value == "NaN" else "inf", f"{text}."
            advice = f'Check that "{name}" is meant to hold {value}.'
        found = finding_at(element, self._run.step(origin.position), "fault", kind, text, advice, path)
        return replace(found, variable=name)


def _hiding(origin: Origin) -> str:
    """A sentence on the first op that made finite numbers of the origin's."""
    one = origin.damage[0]
    op, ref = one.step.op, one.ref
    if origin.element.ref is ref:
        return "No infinity shows."
    if one.mask is None:
        return f'That decides the shape of "{ref.name}", in {op}.'
    element = next(_samples(ref, [one.mask]))
    actual, count = spelled(element.of(one.actual)), np.count_nonzero(one.mask)
    others = f", and so for {count - 1:,} more" if count > 1 else ""
    if origin.kind == "overflow":
        return f"{op} hides that: {element} is {actual} in place of {spelled(element.of(one.other))}{others}."
    return f"{op} hides that: it decides that {element} is {actual}{others}."


def _samples(ref: Ref, masks: Sequence[HostArray]) -> Iterator[Element]:
    """The first selected element of each tensor, then some that are spread over the rest."""
    for item, mask in enumerate(masks):
        found = np.flatnonzero(mask)
        for flat in found[np.linspace(0, found.size - 1, min(found.size, _SAMPLES)).astype(int)]:
            yield Element(ref, tuple(map(int, np.unravel_index(flat, mask.shape))), item)
