"""Following the size of one axis back to where it was decided."""

import math
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from opstep.analysis.diagnose.baked_sizes import baked_size, size_entries
from opstep.analysis.diagnose.lineage import Link, lineage, path_of, start_of
from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.diagnose.refused import named
from opstep.analysis.diagnose.wording import OPERANDS_QUOTED, given_as, origin_note
from opstep.analysis.elements import mapped
from opstep.analysis.findings import Finding
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.ref import INDEX_MASK, Ref
from opstep.runtime.values.tensor import Tensor

RefAxis: TypeAlias = tuple[Ref, int]

_TO_THE_END = 10**7
"""An end of a slice from here up is an exporter's way to say "all"."""
_AXES_TRIED = 8
"""Each try runs the op again, and the op that ends a loop may have thousands of inputs."""


def size_origin(run: RecordedRun, failed: Op, ref: Ref, axis: int) -> Finding:
    """Where the size came from that `failed` found on this axis of its operand."""
    assert ref.shape is not None
    subject = f'The size {ref.shape[axis]} of "{ref.name}" on axis {axis}'
    path = [failed]
    while ref.position is not None:
        record = run.at(ref.position)
        step, op = record.step, record.op
        path.insert(0, op)
        if is_feed(step):
            text = f'{subject} comes from axis {axis} of the feed "{ref.name}", {ref}.'
            return origin_note(ref, text, "Check that the model takes a feed of this shape.", path)
        if clamp := _clamp(record, axis):
            advice = "Shorten the feed, or export the model with a longer tensor to slice."
            return replace(origin_note(ref, f"{subject} is short. {clamp}", advice, path), severity="fault")
        if meaning(step).reshapes and (baked := baked_size(run, op, step.inputs, step.position + 1)):
            return replace(baked, path=(*baked.path[:-1], *path))
        if links := _entry_lineage(run, record, ref, axis):
            if (source := _measured_axis(run, links[0])) is None:
                text = f"{subject} is set by {op}, from {named(run, start_of(links))}."
                return origin_note(ref, text, "Check that this number is meant for such a feed.", path)
            path[:0] = path_of(links)
        elif (source := _declared_source(record, ref, axis) or _source_by_experiment(record, ref, axis)) is None:
            inputs = ", ".join(f'"{given.name}" {given}' for given in step.inputs[:OPERANDS_QUOTED] if given.name)
            text = f"{subject} is made by {op}" + (f", from {inputs}." if inputs else ".")
            return origin_note(ref, text, "Check that op's attributes, and the shapes of its inputs.", path)
        ref, axis = source
    text = f'{subject} comes from the {given_as(ref)} "{ref.name}", {ref}.'
    return origin_note(ref, text, "This size is fixed, so the feed has to suit it.", path)


def _clamp(record: Record, axis: int) -> str:
    """A sentence, if the op is a slice that was asked for more of an axis than there is."""
    step = record.step
    data = operands_of(step).input("data")
    if not meaning(step).slices or data is None or not data.shape:
        return ""
    if len(data.shape) != len(step.outputs[0].shape or ()):  # The slice has dropped axes too.
        return ""
    operands = operands_of(step, record.inputs)
    ends = operands.numbers("ends") or []
    for sliced, end in zip(operands.numbers("axes") or range(len(ends)), ends, strict=False):
        if sliced % len(data.shape) == axis and data.shape[axis] < end < _TO_THE_END:
            clamped = f'clamped to {data.shape[axis]}, the end of "{data.name}" {data}'
            return f"{step.op} was asked for up to {end}, but {clamped}."
    return ""


def _entry_lineage(run: RecordedRun, record: Record, ref: Ref, axis: int) -> list[Link]:
    """The lineage of the entry of the op's "sizes" that gives this size, if one does."""
    assert ref.shape is not None
    sizes = operands_of(record.step, record.inputs).numbers("sizes") or []
    entry = axis - len(ref.shape) + len(sizes)
    if not 0 <= entry < len(sizes) or sizes[entry] != ref.shape[axis]:
        return []
    entries = size_entries(run, record.op, record.step.inputs)
    return lineage(run, entries[entry]) if entries else []


def _measured_axis(run: RecordedRun, link: Link) -> RefAxis | None:
    """The axis whose size the element is, if an op read it from a tensor's shape."""
    if link.step is None or meaning(link.step).measures != "sizes":
        return None
    measured = operands_of(link.step).input("data")
    if measured is None or measured.shape is None:
        return None
    first = operands_of(link.step, run.at(link.step.position).inputs).number("starts") or 0
    axes = range(len(measured.shape))[first:]
    return measured, axes[link.element.index[0] if link.element.index else 0]


def _declared_source(record: Record, ref: Ref, axis: int) -> RefAxis | None:
    """The input's axis that the size is from, going by what the op declares."""
    assert ref.shape is not None
    step, shape = record.step, ref.shape
    semantics, operands = meaning(step), operands_of(step, record.inputs)
    alike = _axes_of_size(record, shape[axis])
    if semantics.elementwise:
        rank = len(shape)
        places = [(position, own) for position, own in alike if operands.broadcast_axes(position, rank)[own] == axis]
    elif semantics.source_axis is not None and ref is step.outputs[0]:
        places = [place for place in alike if place == semantics.source_axis(operands, axis)]
    elif semantics.reshapes or (semantics.copies and not semantics.rearranges):
        data = operands.positions("data")
        places = [
            (position, own)
            for position, own in alike
            if position in data and _keeps_axis(operands.inputs[position].shape, own, shape, axis, semantics.reshapes)
        ]
    else:
        places = []
    return next(((step.inputs[position], own) for position, own in places), None)


def _keeps_axis(before: tuple[int, ...], own: int, after: tuple[int, ...], axis: int, reshapes: bool) -> bool:
    """For an op that only moves elements: whether axis `own` of its input is `axis` of its result."""
    if reshapes:
        return math.prod(before[:own]) == math.prod(after[:axis])
    return len(before) == len(after) and own == axis


def _source_by_experiment(record: Record, ref: Ref, axis: int) -> RefAxis | None:
    """An input's axis of the same size, with which the result's axis grows when the op is run again."""
    assert ref.shape is not None
    size = ref.shape[axis]
    for position, own in _axes_of_size(record, size)[:_AXES_TRIED] if size else ():
        inputs = list(record.inputs)
        inputs[position] = mapped(inputs[position], partial(_grown, own))
        outputs = record.again(inputs)
        grown = outputs[ref.key & INDEX_MASK] if outputs else None
        if isinstance(grown, Tensor) and grown.shape[axis : axis + 1] == (size + 1,):
            return record.step.inputs[position], own
    return None


def _grown(axis: int, item: int, array: HostArray) -> HostArray:
    return array.take([*range(array.shape[axis]), 0], axis)


def _axes_of_size(record: Record, size: int) -> list[tuple[int, int]]:
    """Each as the position of an input and one of its axes. Computed inputs come first, since they lead to a feed."""
    inputs = sorted(enumerate(record.step.inputs), key=lambda entry: entry[1].position is None)
    return [(position, axis) for position, ref in inputs for axis, own in enumerate(ref.shape or ()) if own == size]
