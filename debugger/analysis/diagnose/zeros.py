"""Why an operand was 0, when an op divided by it or took its logarithm."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opstep.analysis.diagnose.lineage import Link, in_float64, is_constant, lineage, operands_at, start_of
from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.diagnose.wording import from_operands, given_as, keep_in_float32
from opstep.analysis.elements import Element, arrays, mapped, spelled
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, limits

_LINKS_SEARCHED = 16
"""An epsilon is added shortly before the division. A zero may have come a long way, as through a loop."""
_ADD_AN_EPSILON = "Keep the operand from 0, as by adding an epsilon that its type can hold."


class Cause(NamedTuple):
    evidence: str
    advice: str


def zero_at_pole(record: Record, element: Element) -> Element | None:
    """An operand of an elementwise op that is 0, and with 1 in whose place the element would be finite."""
    for operand, number in operands_at(record, element) or ():
        if number == 0 and math.isfinite(_with_ones(record, element, operand)):
            return operand
    return None


def cause_of_zero(run: RecordedRun, zero: Element) -> Cause:
    """Where the zero started, and each epsilon that should have lifted it on its way but is 0 itself."""
    links = lineage(run, zero)
    start = start_of(links)
    last = links[links.index(start) + 1 :][-_LINKS_SEARCHED:]
    # An epsilon that is an op's attribute shows as an underflow of that op.
    epsilons = [*_lost_epsilons(run, links[-_LINKS_SEARCHED:]), *filter(None, (_underflow(run, link) for link in last))]
    cause = _underflow(run, start) or _plain_start(run, start, f'The zero in "{zero.ref.name}"')
    advice = epsilons[0].advice if epsilons else cause.advice
    return Cause(" ".join(each.evidence for each in (cause, *epsilons)), advice)


def missing_epsilon(record: Record) -> Cause | None:
    """For a norm that makes NaN: whether it has nothing to keep it from dividing 0 by 0."""
    if meaning(record.step).normalizes and operands_of(record.step, record.inputs).number("epsilon") == 0:
        return Cause("Its epsilon is 0.", "Give the op an epsilon above 0.")
    return None


def _plain_start(run: RecordedRun, start: Link, subject: str) -> Cause:
    element, step = start.element, start.step
    if is_feed(step):
        return Cause(f"{subject} comes from the feed {element}.", _ADD_AN_EPSILON)
    if not start.is_finite:
        maker = f", which {step.op} makes" if step else ""
        advice = "Mend the op that makes the infinity."
        return Cause(f"{subject} is what is left of {element} = {spelled(start.value)}{maker}.", advice)
    if step is None or is_constant(start):
        return Cause(f"{subject} comes from the {_constant(start)}.", _raise_constant(run, start))
    sources = from_operands(operands_at(run.at(step.position), element))
    return Cause(f"{subject} is written by {step.op}{sources}.", _ADD_AN_EPSILON)


def _underflow(run: RecordedRun, start: Link) -> Cause | None:
    """The cause, if the step that wrote this zero would have written another number in float64."""
    element, step = start.element, start.step
    if step is None or start.value != 0 or not isinstance(start.value, float):
        return None
    record = run.at(step.position)
    true = in_float64(record, element)
    if not abs(true) > 0:
        return None
    dtype = arrays(record.outputs[element.slot])[element.item].dtype
    least = float(limits(dtype).smallest_subnormal)
    advice = keep_in_float32(step.op) if dtype == "float16" else "Scale the numbers up, or compute in a wider type."
    would_be = f"{element} would be {true:.6g}{from_operands(operands_at(record, element))}"
    if abs(true) < least:
        return Cause(f"{step.op} underflows {dtype.name}, whose least number is {least:.3g}: {would_be}.", advice)
    return Cause(f"{step.op} rounds to zero in {dtype.name}: {would_be}.", advice)


def _lost_epsilons(run: RecordedRun, links: Sequence[Link]) -> Iterator[Cause]:
    """The scalars beside the zero's way that are 0 too, though any other number there would have lifted the result."""
    on_the_way = {link.element.ref for link in links}
    for link in links:
        if link.step is None or link.value != 0:
            continue
        record = run.at(link.step.position)
        for operand, number in operands_at(record, link.element) or ():
            if number != 0 or operand.ref in on_the_way or not _lifts(record, link.element, operand):
                continue
            start = start_of(lineage(run, operand))
            failed = f"{record.op} does not lift it"
            if underflow := _underflow(run, start):
                advice = _raise_constant(run, start)
                yield Cause(f"{failed}, since {operand} is 0 too. {underflow.evidence}", advice)
            elif is_constant(start):
                text = f"{failed}, since the {_constant(start)} is 0 in {operand.ref.dtype}."
                yield Cause(text, _raise_constant(run, start))


def _lifts(record: Record, result: Element, operand: Element) -> bool:
    """Whether the operand is one float, and the result would not be 0 if that were 1."""
    is_one_float = operand.ref.dtype in FLOATS and math.prod(operand.ref.shape or ()) == 1
    return is_one_float and abs(_with_ones(record, result, operand)) > 0


def _with_ones(record: Record, result: Element, operand: Element) -> float:
    """What the element would be if the operand's tensor had 1 for each 0. NaN if the op then fails."""

    def lifted(item: int, array: HostArray) -> HostArray:
        return np.where(array == 0, np.ones_like(array), array)

    inputs = zip(record.step.inputs, record.unrounded, strict=True)
    outputs = record.again([mapped(value, lifted) if ref is operand.ref else value for ref, value in inputs])
    return math.nan if outputs is None else float(result.of(outputs[result.slot]))


def _constant(link: Link) -> str:
    return f"{'stored constant' if link.step else given_as(link.element.ref)} {link.element}"


def _raise_constant(run: RecordedRun, link: Link) -> str:
    array = arrays(run.value(link.element.ref))[link.element.item]
    dtype = array.dtype
    if dtype not in FLOATS or array.size > 1:
        return _ADD_AN_EPSILON
    least = float(limits(dtype).smallest_normal)
    name = link.element.ref.name
    return f'If "{name}" is an epsilon, give it a number that {dtype.name} holds well, from {least:.2g} up.'
