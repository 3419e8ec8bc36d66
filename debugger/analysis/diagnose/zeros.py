"""Why an operand was 0, when an op divided by it or took its logarithm."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opstep.analysis.diagnose.lineage import Link, in_float64, is_constant, lineage, operands_at, start_of
from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.diagnose.wording import from_operands, given_as, keep_in_float32
from opstep.analysis.elements import Element, arrays, mapped, spelled
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.values.dtypes import FLOATS, limits

_ADD_AN_EPSILON = "Keep the operand from 0, as by adding an epsilon that its type can hold."


class Cause(NamedTuple):
    evidence: str
    advice: str


def zero_at_pole(record: Record, element: Element) -> Element | None:
    """The operand's element that is 0, if the op divides by it or has a pole there."""
    semantics = meaning(record.step)
    if not (semantics.divides or semantics.pole):
        return None
    operand = operands_of(record.step).input("divisor" if semantics.divides else "data")
    zeros = (each for each, number in operands_at(record, element) or () if number == 0)
    return next((zero for zero in zeros if zero.ref is operand), None)


def cause_of_zero(run: RecordedRun, zero: Element) -> Cause:
    """Where the zero started, and each epsilon that should have lifted it on its way but is 0 itself."""
    links = lineage(run, zero)
    start, epsilons = start_of(links), list(_lost_epsilons(run, links))
    cause = _underflow(run, start) or _plain_start(run, start)
    advice = epsilons[0].advice if epsilons else cause.advice
    return Cause(" ".join(each.evidence for each in (cause, *epsilons)), advice)


def missing_epsilon(record: Record) -> Cause | None:
    """For a norm that makes NaN: whether it has nothing to keep it from dividing 0 by 0."""
    if meaning(record.step).normalizes and operands_of(record.step, record.inputs).number("epsilon") == 0:
        return Cause("Its epsilon is 0.", "Give the op an epsilon above 0.")
    return None


def _plain_start(run: RecordedRun, start: Link) -> Cause:
    element, step = start.element, start.step
    if is_feed(step):
        return Cause(f"That zero comes from the feed {element}.", _ADD_AN_EPSILON)
    if not start.is_finite:
        maker = f", which {step.op} makes" if step else ""
        advice = "Mend the op that makes the infinity."
        return Cause(f"That zero is what is left of {element} = {spelled(start.value)}{maker}.", advice)
    if step is None or is_constant(start):
        return Cause(f"That zero comes from the {_constant(start)}.", _raise_constant(run, start))
    sources = from_operands(operands_at(run.at(step.position), element))
    return Cause(f"That zero is written by {step.op}{sources}.", _ADD_AN_EPSILON)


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
    return Cause(f"{step.op} rounds to that zero in {dtype.name}: {would_be}.", advice)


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
    position = record.step.inputs.index(operand.ref)
    (array,) = arrays(record.unrounded[position])
    if array.size != 1 or array.dtype not in FLOATS:
        return False
    inputs = list(record.unrounded)
    inputs[position] = mapped(inputs[position], lambda _, zero: np.ones_like(zero))
    outputs = record.again(inputs)
    return outputs is not None and result.of(outputs[result.slot]) != 0


def _constant(link: Link) -> str:
    return f"{'stored constant' if link.step else given_as(link.element.ref)} {link.element}"


def _raise_constant(run: RecordedRun, link: Link) -> str:
    dtype = arrays(run.value(link.element.ref))[link.element.item].dtype
    if dtype not in FLOATS:
        return _ADD_AN_EPSILON
    least = float(limits(dtype).smallest_normal)
    name = link.element.ref.name
    return f'If "{name}" is an epsilon, give it a number that {dtype.name} holds well, from {least:.2g} up.'
