"""Where an element or a dtype that an op refused came from."""

from dataclasses import replace

import numpy as np

from opstep.analysis.diagnose.causes import verdict
from opstep.analysis.diagnose.lineage import Link, lineage, path_of, start_of
from opstep.analysis.diagnose.meaning import is_feed, meaning
from opstep.analysis.diagnose.wording import finding_at, from_operands, given_as, origin_note
from opstep.analysis.elements import Element, spelled
from opstep.analysis.findings import Finding
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.program import Op
from opstep.runtime.values.ref import Ref


def element_origin(run: RecordedRun, failed: Op, element: Element, subject: str, advice: str) -> Finding:
    """`subject` is what to call the element at the start of a sentence."""
    links = lineage(run, element)
    path = (*path_of(links), failed)
    if not links[0].is_finite:
        found = verdict(run, links)
        text = f"{subject} comes from a number that is not finite. {found.message}"
        return replace(found, severity="fault", kind="origin", message=text, path=path)
    start = start_of(links)
    text = f"{subject} comes from {named(run, start)}."
    found = finding_at(start.element, start.step, "fault", "origin", text, advice, path)
    return replace(found, op=found.op or path[0])


def named(run: RecordedRun, link: Link) -> str:
    """The start of a lineage, as the object of "comes from"."""
    number = f"{link.element} = {spelled(link.value)}"
    if link.step is None:
        return f"the {given_as(link.element.ref)} {number}"
    if is_feed(link.step):
        return f"the feed {number}"
    if meaning(link.step).fills:
        return f"the stored constant {number}"
    scalars = [ref for ref in link.step.inputs if ref.shape == () and ref.position is not None]
    operands = [(Element(ref, ()), np.asarray(run.value(ref)).item()) for ref in scalars]
    return f"{link.step.op}, which computes {number}{from_operands(operands)}"


def dtype_origin(run: RecordedRun, failed: Op, operand: Ref) -> Finding:
    """Follow an operand back through the ops that kept its dtype, to the one that chose it."""
    assert operand.dtype is not None
    subject = f'The {operand.dtype.name} of "{operand.name}"'
    advice = "Cast the operand to a dtype that the op takes, and that its other operands have."
    ref, path = operand, [failed]
    while ref.position is not None:
        step = run.at(ref.position).step
        path.insert(0, step.op)
        semantics = meaning(step)
        chooses = semantics.casts or semantics.measures or semantics.fills or semantics.result_dtype is not None
        alike = [source for source in step.inputs if source.dtype == ref.dtype]
        if chooses or not alike:
            return origin_note(ref, f"{subject} starts at {step.op}.", advice, path)
        ref = min(alike, key=lambda source: source.position is None)  # A computed operand comes before a weight.
    return origin_note(ref, f"{subject} is that of a {given_as(ref)}.", advice, path)
