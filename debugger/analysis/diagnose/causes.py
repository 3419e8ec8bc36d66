"""Saying why an op made a NaN or an infinity, and which op on an element's lineage is to blame for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opstep.analysis.diagnose.lineage import Link, operands_at, path_of
from opstep.analysis.diagnose.masks import is_mask, masked_row
from opstep.analysis.diagnose.meaning import is_feed, meaning
from opstep.analysis.diagnose.wording import OPERANDS_QUOTED, finding_at, given_as, is_stored, keep_in_float32
from opstep.analysis.elements import Element, arrays, spelled
from opstep.analysis.findings import Finding
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import DType, limits

_CHECK_THE_FEED = "Check the code that makes the feed."


def birth(run: RecordedRun, element: Element) -> Finding:
    """Why the step that wrote a bad element made it. Its kind is "feed", "overflow", "nan" or "inf"."""
    assert element.ref.position is not None
    record = run.at(element.ref.position)
    step, op = record.step, record.op
    value, true = element.of(record.outputs[element.slot]), _in_float64(record, element)
    dtype = arrays(record.outputs[element.slot])[element.item].dtype
    largest = float(limits(dtype).max)
    sources = "" if is_feed(step) else _from_operands(run, operands_at(record, element) or [])
    kind, advice = "overflow", _overflow_advice(step, dtype)
    if is_feed(step) and not math.isfinite(true):
        kind, text, advice = "feed", f"The feed {element} is {spelled(value)}.", _CHECK_THE_FEED
    elif math.isfinite(true) and abs(true) > largest:
        text = (
            f"{op} overflows {dtype.name}. The type ends at {largest:.6g}, and {element} would be {true:.6g}{sources}."
        )
    elif math.isfinite(true):
        text = (
            f"{op} exceeds the range of {dtype.name} on the way to its result. "
            f"{element} is {spelled(value)}, and in float64 would be {true:.6g}{sources}."
        )
    elif math.isinf(true) and _is_finite_in_exact_arithmetic(step):
        text = f"{op} overflows, even in float64. {element} is {spelled(value)}{sources}."
        advice = "Scale its operands down, or compute with their logarithms."
    else:
        kind = "nan" if math.isnan(value) else "inf"
        text = f"{op} makes {spelled(value)}. {element} is {spelled(value)}{sources}."
        advice = "Look at the op's operands, and keep them to the numbers for which it has a finite result."
    return finding_at(element, step, "fault", kind, text, advice, [op])


def verdict(run: RecordedRun, links: Sequence[Link]) -> Finding:
    """Who is to blame for the NaN or infinity with which a lineage starts."""
    return replace(_blame(run, links), path=path_of(links))


def _blame(run: RecordedRun, links: Sequence[Link]) -> Finding:
    origin = links[0]
    first_nan = next((link for link in links if link.is_nan and link.step), None)
    if first_nan is not None and (masked := masked_row(run, links[: links.index(first_nan) + 1])):
        return masked
    # No step wrote a constant or a feed's column, so the finding is about the step that read it.
    first_written = links[1] if origin.step is None and len(links) > 1 else origin
    if is_mask(run, origin):
        return _blame_mask(first_written if is_feed(first_written.step) else origin, first_written, first_nan)
    if origin.step is None and not is_feed(first_written.step):
        return _blame_given(origin, first_written)
    found = birth(run, first_written.element)
    if first_nan is not None and first_nan.step is not None and not origin.is_nan:
        return replace(found, message=f"{found.message} {first_nan.step.op} turns that into NaN.")
    return found


def _blame_mask(mask: Link, reader: Link, first_nan: Link | None) -> Finding:
    source = f'the -inf of the mask "{mask.element.ref.name}"'
    if first_nan is None or first_nan.step is None:
        text, advice = f"This is {source}, which may be meant.", "If it is not, give the mask a large finite number."
        return finding_at(reader.element, reader.step, "warning", "mask", text, advice)
    text = f"{first_nan.step.op} makes NaN from a mask. {first_nan.element} is NaN, from {source}."
    advice = "Select the masked elements rather than compute with them, or give the mask a large finite number."
    return finding_at(first_nan.element, first_nan.step, "fault", "nan", text, advice)


def _blame_given(given: Link, reader: Link) -> Finding:
    ref = given.element.ref
    text = f"The {given_as(ref)} {given.element} is {spelled(given.value)}."
    if reader.step is not None:
        text += f" {reader.step.op} reads it."
    if is_stored(ref):
        kind, advice = "weight", "Check the checkpoint, and whatever converted it to this file."
    else:
        kind, advice = "edit", "Undo the edit, or give it finite numbers."
    return finding_at(reader.element, reader.step, "fault", kind, text, advice)


def _in_float64(record: Record, element: Element) -> float:
    """What the element would be, had the step computed in float64. NaN if it cannot."""
    exact = record.in_float64(record.unrounded)
    return math.nan if exact is None else float(element.of(exact[element.slot]))


def _is_finite_in_exact_arithmetic(step: Step) -> bool:
    """Whether an infinity from finite operands can only be an overflow. Of an undeclared op, that is not known."""
    semantics = meaning(step)
    computes = semantics.elementwise or semantics.accumulates is not None
    # An op that has no kernel runs in float32 at most, so nothing is known of it in float64.
    return computes and not semantics.pole and step.kernel is not None


def _overflow_advice(step: Step, dtype: DType) -> str:
    if is_feed(step):
        return "Scale the feed down, or keep it and its readers in a wider type."
    return keep_in_float32(step.op) if dtype == "float16" else "Scale its operands down, or compute in a wider type."


def _from_operands(run: RecordedRun, operands: Sequence[tuple[Element, Any]]) -> str:
    quoted = [_operand(run, element, number) for element, number in operands[:OPERANDS_QUOTED]]
    return f", from {' and '.join(quoted)}" if quoted else ""


def _operand(run: RecordedRun, element: Element, number: object) -> str:
    """Whoever wrote a zero may be the real cause of a division by it."""
    if number == 0 and element.ref.position is not None:
        return f"{element} = 0 (written by {run.at(element.ref.position).op})"
    return f"{element} = {spelled(number)}"
