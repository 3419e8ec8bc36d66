"""`Session.explain`: where one element came from."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opstep.analysis.calls.tracing import Leg, across_calls
from opstep.analysis.calls.wording import in_their_calls
from opstep.analysis.diagnose.causes import verdict
from opstep.analysis.diagnose.lineage import Link, lineage, operands_at, path_of, start_of
from opstep.analysis.diagnose.meaning import is_feed
from opstep.analysis.diagnose.wording import finding_at, from_operands
from opstep.analysis.elements import Element, arrays, first_element, is_inf, is_nan, spelled
from opstep.analysis.findings import Finding
from opstep.analysis.report import Line, Report
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Op
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value
from opstep.session import Session, recorded_so_far


@dataclass(repr=False, eq=False)
class Explanation(Report):
    """Made by `Session.explain`."""

    origin: Op | None
    """Where the element was born. A NaN may be born of an infinity, whose own origin starts the path."""
    path: tuple[Op, ...]
    findings: list[Finding]
    session: Session
    _links: Sequence[Link]
    interrupted: bool = False
    call: int = 1
    _calls: Sequence[int] = ()
    """In a session of many calls, that of each link."""

    @property
    def suspects(self) -> list[Op]:
        return [self.origin] if self.origin else []

    @property
    def summary(self) -> str:
        last = self._links[-1]
        return f"{last.element} is {spelled(last.value)}. {self.findings[0].message}"

    def to_dict(self) -> dict[str, Any]:
        blame = {"origin": self.origin and self.origin.name, "suspects": [op.name for op in self.suspects]}
        return {**blame, "call": self.call, **super().to_dict()}

    def _rows(self) -> list[Line]:
        """The steps that changed the element. Those between them only passed it on."""
        rows, links = [], self._links
        for i, link in enumerate(links):
            if i in (0, len(links) - 1) or spelled(link.value) != spelled(links[i - 1].value):
                text = f"{link.element} = {spelled(link.value)}" + (f", by {link.step.op}" if link.step else "")
                label = f"step {link.step.position + 1:,}" if link.step else "given"
                label = f"call {self._calls[i]:,}, {label}" if self._calls else label
                rows.append(Line(label, "note" if link.is_finite else "fault", text))
        return [*rows[:-1], rows[-1]._replace(advice=self.findings[0].advice)]


def explain(session: Session, name: str, index: Any) -> Explanation:
    run = recorded_so_far(session)
    ref = run.find_value(name)
    legs = across_calls(session, Leg(run, lineage(run, _element(ref, run.value(ref), index))))
    links = [link for leg in legs for link in leg.links]
    finding = replace(_finding(*legs[0]), path=path_of(links), call=legs[0].run.call)
    if left := legs[0].carried:
        text = f"It was carried into this call as {left.element}, and the calls before were not followed."
        advice = f'To go on, call seek_call({finding.call}) and explain "{left.element.ref.name}" once it is fed.'
        finding = replace(finding, message=text, advice=advice)
    calls = [leg.run.call for leg in legs for _ in leg.links] if session.calls > 1 else []
    findings = in_their_calls([finding]) if calls else [finding]
    origin = finding.op
    if links[-1].is_nan:
        origin = next((link.step.op for link in links if link.is_nan and link.step), origin)
    return Explanation(origin, finding.path, findings, session, links, call=finding.call, _calls=calls)


def _element(ref: Ref, value: Value, index: Any) -> Element:
    if index is None:
        for test in (is_nan, is_inf):
            if element := first_element(ref, [test(array) for array in arrays(value)]):
                return element
        raise UsageError(f'"{ref.name}" holds no NaN or infinity, so give the index of the element to explain.')
    try:
        numbers = [operator.index(i) for i in (index if hasattr(index, "__len__") else [index])]
    except TypeError:
        raise UsageError(f"An index is one whole number for each axis, not {index!r}.") from None
    item = 0
    if isinstance(value, tuple) and numbers and 0 <= numbers[0] < len(value):
        item = numbers.pop(0)
        value = value[item]
    if (
        not isinstance(value, Tensor)
        or len(numbers) != len(value.shape)
        or not all(-n <= i < n for i, n in zip(numbers, value.shape, strict=True))
    ):
        raise UsageError(f'"{ref.name}" is {ref}, which has no element {index!r}.')
    return Element(ref, tuple(i % n for i, n in zip(numbers, value.shape, strict=True)), item)


def _finding(run: RecordedRun, links: Sequence[Link]) -> Finding:
    path = path_of(links)
    bad = [i for i, link in enumerate(links) if not link.is_finite]
    if bad:
        found = replace(verdict(run, links[bad[0] : bad[-1] + 1]), path=path)
        if links[-1].is_finite and (after := links[bad[-1] + 1]).step:
            text = f"{found.message} {after.step.op} makes {spelled(after.value)} of that."
            return replace(found, severity="warning", message=text)
        return found
    link = start_of(links)
    element, step = link.element, link.step
    if step is None:
        text, advice = f"It comes from {element}, which no op wrote.", "The session's `set` can try another value."
    elif is_feed(step):
        text, advice = f"It comes from the feed {element}.", "If it is wrong, check the code that makes the feed."
    else:
        text = f"{step.op} computes it{from_operands(operands_at(run.at(step.position), element))}."
        advice = "To go further back, explain an element of one of that op's inputs."
    return finding_at(element, step, "note", "origin", text, advice, path)
