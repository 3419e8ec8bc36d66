"""Saying why an op made a NaN or an infinity, and which op on an element's lineage is to blame for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opstep.analysis.diagnose.health import FLOAT16_LIMIT
from opstep.analysis.diagnose.lineage import Link, in_float64, operands_at, path_of
from opstep.analysis.diagnose.masks import is_mask, masked_row
from opstep.analysis.diagnose.meaning import is_feed, meaning
from opstep.analysis.diagnose.sums import largest_sum
from opstep.analysis.diagnose.wording import finding_at, from_operands, given_as, is_stored, keep_in_float32
from opstep.analysis.diagnose.zeros import cause_of_zero, missing_epsilon, zero_at_pole
from opstep.analysis.elements import Element, arrays, spelled
from opstep.analysis.findings import Finding
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.backends.host import NumpyBackend
from opstep.runtime.execution.state import Step
from opstep.runtime.ops.dialect import Dialect, dialect_of, kernel_of
from opstep.runtime.values.dtypes import DType, limits

_MUCH_NEARER = 0.1
"""Another kernel is right where its error is this small a share of the error of the one that ran."""


class _Birth(NamedTuple):
    kind: str
    message: str
    advice: str


def birth(run: RecordedRun, element: Element, *, brief: bool = False) -> Finding:
    """Why the step that wrote a bad element made it. Its kind is "feed", "overflow", "nan" or "inf".

    `brief` is for one that does no harm, whose operands are not worth tracing.
    """
    assert element.ref.position is not None
    record = run.at(element.ref.position)
    value, true = element.of(record.outputs[element.slot]), in_float64(record, element)
    if math.isfinite(true):
        found = _out_of_range(run, record, element, value, true)
    elif is_feed(record.step):
        found = _Birth("feed", f"The feed {element} is {spelled(value)}.", "Check the code that makes the feed.")
    else:
        found = _in_any_type(run, record, element, value, true, brief)
    return finding_at(element, record.step, "fault", *found, path=[record.op])


def _out_of_range(run: RecordedRun, record: Record, element: Element, value: float, true: float) -> _Birth:
    """For an element that float64 gets right."""
    step, op = record.step, record.op
    dtype = arrays(record.outputs[element.slot])[element.item].dtype
    largest = float(limits(dtype).max)
    sources = "" if is_feed(step) else from_operands(operands_at(record, element))
    if abs(true) > largest:
        text = f"{op} overflows {dtype.name}. The type ends at {largest:.6g}, and {element} would be {true:.6g}"
        return _Birth("overflow", f"{text}{sources}.", _overflow_advice(step, dtype))
    evidence = f"{element} is {spelled(value)}, and in float64 would be {true:.6g}{sources}."
    if _own_kernel_is_right(run, record, element, value, true):
        return _kernel_fault(record, dtype, evidence)
    text = f"{op} exceeds the range of {dtype.name} on the way to its result. {evidence}"
    return _Birth("overflow", text, _overflow_advice(step, dtype))


def _own_kernel_is_right(run: RecordedRun, record: Record, element: Element, value: float, true: float) -> bool:
    """Whether opstep's NumPy kernel, given the same operands in the same type, comes near the true result."""
    step = record.step
    if step.opener is not None or is_feed(step):
        return False
    on_host = replace(step, kernel=kernel_of(step.op), setup=step.setup._replace(backend=NumpyBackend()))
    outputs = Record(on_host, run.value).again(record.inputs)
    if outputs is None:
        return False
    error = abs(element.of(outputs[element.slot]) - true)
    if math.isfinite(value):
        return bool(error < _MUCH_NEARER * abs(value - true))
    # A user's kernel may compute another function than opstep's, which is then no witness.
    return bool(error <= _MUCH_NEARER * abs(true) or (math.isfinite(error) and not _is_users(step)))


def _is_users(step: Step) -> bool:
    return step.kernel is not None and step.kernel.user


def _kernel_fault(record: Record, dtype: DType, evidence: str) -> _Birth:
    step, op = record.step, record.op
    whose = "Your kernel" if _is_users(step) else f'The kernel of "{step.setup.backend.name}"'
    text = f"{whose} is at fault in {op}, not the model. {evidence} That fits {dtype.name}, "
    text += "and opstep's own kernel gets it right from the same operands."
    if dtype == "float16" and (size := largest_sum(record)) >= FLOAT16_LIMIT:
        text += f" The op's sum reaches {size:.6g}, which overflows if the kernel keeps it in float16."
    advice = f"Run {op} in a wider type or on another backend. `session.extract` writes a case for a bug report."
    return _Birth("overflow", text, advice)


def _in_any_type(run: RecordedRun, record: Record, element: Element, value: float, true: float, brief: bool) -> _Birth:
    """For an element that is not finite in float64 either, or whose op cannot run in float64."""
    op = record.op
    evidence = f"{element} is {spelled(value)}{from_operands(operands_at(record, element))}."
    if math.isinf(true) and _is_finite_in_exact_arithmetic(record.step):
        advice = "Scale its operands down, or compute with their logarithms."
        return _Birth("overflow", f"{op} overflows, even in float64. {evidence}", advice)
    kind, lead = "nan" if math.isnan(value) else "inf", f"{op} makes {spelled(value)}."
    zero = None if brief else zero_at_pole(record, element)
    if zero is not None and meaning(record.step).divides:
        lead = f"{op} divides by zero."
    advice = "Keep the op's operands to the numbers for which it has a finite result."
    if cause := cause_of_zero(run, zero) if zero else missing_epsilon(record):
        evidence, advice = f"{evidence} {cause.evidence}", cause.advice
    if any(not math.isfinite(number) for _, number in operands_at(record, element) or ()):
        advice = "Mend the op that makes the infinity among its operands."
    elif op.forward is not None:
        advice = f'The derivative of "{op.forward}" is not finite there. Keep its operand away from that point before '
        advice += "it runs, since selecting among its results afterwards does not help."
    return _Birth(kind, f"{lead} {evidence}", advice)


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
        kind, advice = "weight", (dialect_of(reader.step.op) if reader.step else Dialect).bad_weight_advice
    else:
        kind, advice = "edit", "Undo the edit, or give it finite numbers."
    return finding_at(reader.element, reader.step, "fault", kind, text, advice)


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
