"""Following an element back through the inputs that were carried, to the call that wrote it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opstep.analysis.diagnose.causes import verdict
from opstep.analysis.diagnose.lineage import Link, lineage, path_of, start_of
from opstep.analysis.diagnose.meaning import is_feed
from opstep.analysis.diagnose.refused import named
from opstep.analysis.diagnose.wording import finding_at
from opstep.analysis.elements import Element, spelled
from opstep.analysis.findings import Finding
from opstep.recording.calls import RecordedCalls
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.values.tensor import Value
from opstep.session import Session, record_run, recorded_calls

CALLS_FOLLOWED = 12
"""An element that every call changes, as a counter, is followed through so many. Each has to be stepped."""


class Leg(NamedTuple):
    """The part of a lineage that lies in one call."""

    run: RecordedRun
    links: Sequence[Link]

    @property
    def carried(self) -> Link | None:
        """Its start, if an earlier call wrote that."""
        start = start_of(self.links)
        return start if is_feed(start.step) and start.element.ref.name in self.run.carry else None


def across_calls(session: Session, last: Leg, most: int = CALLS_FOLLOWED) -> list[Leg]:
    """A lineage from its origin on. Of the calls that only pass the element on in its place, most are left out."""
    legs, calls = [last], recorded_calls(session)
    while (link := legs[0].carried) and len(legs) <= most:
        call = legs[0].run.call
        if len(legs) > 1 and (later := legs[1].carried) and _is_same(link, later):
            call = _first_given(calls, link, call)
        run = record_run(session, call=call - 1)
        output = dict(run.fetched)[calls.carry(call)[link.element.ref.name]]
        legs.insert(0, Leg(run, lineage(run, replace(link.element, ref=output))))
    return legs


def writers(session: Session, run: RecordedRun, findings: Sequence[Finding]) -> list[Finding]:
    """For each of a call's findings that ends at a carried input, a note about the call that wrote it."""
    at_feeds = (finding for finding in findings if finding.op and is_port(finding.op, "feed") and finding.position)
    return [_writer(session, run, finding) for finding in at_feeds if finding.variable in run.carry]


def _writer(session: Session, run: RecordedRun, finding: Finding) -> Finding:
    assert finding.variable is not None and finding.position is not None
    ref, output = run.step(finding.position - 1).outputs[0], run.carry[finding.variable]
    if finding.index is None:
        earlier = record_run(session, call=run.call - 1)
        step = earlier.writer(earlier.outputs[output])
        text = f'{step.op} writes "{output}", which call {run.call:,} is given as "{ref.name}".'
        return Finding("note", "origin", step.op, text, step.position + 1, output, call=earlier.call)
    element = Element(ref, finding.index, finding.item or 0)
    leg = across_calls(session, Leg(run, lineage(run, element)))[0]
    lead = f"The carried {element} of call {run.call:,} comes from"
    if not leg.links[0].is_finite and not leg.carried:
        found = verdict(leg.run, leg.links)
        return replace(found, severity="note", message=f"{lead} this call. {found.message}", call=leg.run.call)
    if leg.carried:  # Every call has changed it, so the last of them stands for all.
        leg = across_calls(session, Leg(run, lineage(run, element)), 1)[0]
        link = next(link for link in leg.links if spelled(link.value) == spelled(leg.links[-1].value))
    else:
        link = start_of(leg.links)
    advice = "The session's `explain` shows each step of its way."
    text = f"{lead} {named(leg.run, link)}."
    found = finding_at(link.element, link.step, "note", "origin", text, advice, path_of(leg.links))
    return replace(found, call=leg.run.call)


def _is_same(link: Link, other: Link) -> bool:
    places = [(each.element.ref.name, each.element.index, each.element.item) for each in (link, other)]
    return places[0] == places[1] and repr(link.value) == repr(other.value)


def _first_given(calls: RecordedCalls, link: Link, call: int) -> int:
    """The first of the calls up to `call` that were all given this element, in this place."""
    name = link.element.ref.name

    def holds(value: Value) -> bool:
        try:
            return repr(link.element.of(value)) == repr(link.value)
        except IndexError:
            return False

    def is_given(number: int) -> bool:
        return name in calls.carry(number) and holds(calls.inputs(number)[name])

    earlier = range(calls.numbers.start, call)
    return earlier.start + bisect_left(earlier, True, key=is_given)
