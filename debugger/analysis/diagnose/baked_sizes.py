"""A size that an exporter wrote into a reshape as a constant, where that of a feed should be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opstep.analysis.diagnose.lineage import Link, is_constant, lineage, path_of, start_of
from opstep.analysis.diagnose.wording import given_as
from opstep.analysis.elements import Element, arrays
from opstep.analysis.findings import Finding
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.program import Op, default_feed_of
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, format_shape

_FOR_CODE = "Take the size from the tensor, as in x.shape[0]."


class _FreeAxis(NamedTuple):
    """An axis of a feed that the model does not declare as fixed."""

    feed: str
    axis: int
    size: int


def baked_size(run: RecordedRun, op: Op, refs: Sequence[Ref], position: int) -> Finding | None:
    """The finding, if the op is a reshape whose target has a constant where, going by the sizes, a feed's should be."""
    semantics = semantics_of(op)
    shape = semantics.operands(op, refs).shape("data")
    if not semantics.reshapes or shape is None:
        return None
    target = semantics.operands(op, [run.value(ref) for ref in refs]).numbers("sizes") or []
    entries = size_entries(run, op, refs)
    for entry in range(len(target)):
        for free in _free_axes(run):
            if not _belongs_at(entry, free, shape, target):
                continue
            links = lineage(run, entries[entry]) if entries else []
            if not links or is_constant(start_of(links)):
                found = _finding(op, position, target, entry, free, links)
                return replace(found, advice=_FOR_CODE) if default_feed_of(run.program) else found
    return None


def size_entries(run: RecordedRun, op: Op, refs: Sequence[Ref]) -> list[Element]:
    """The elements that make up the op's "sizes", be they one vector or a list. An attribute has none."""
    entries = []
    for position in semantics_of(op).operands(op).positions("sizes"):
        for item, array in enumerate(arrays(run.value(refs[position]))):
            entries += [Element(refs[position], index, item) for index in np.ndindex(array.shape)]
    return entries


def _belongs_at(entry: int, free: _FreeAxis, shape: tuple[int, ...], target: Sequence[int]) -> bool:
    """Whether a reshape of `shape` would make sense with the feed's size at this entry of its target."""
    size = target[entry]
    if size <= 0 or size == free.size:
        return False
    copied = [shape[axis] if given == 0 and axis < len(shape) else given for axis, given in enumerate(target)]
    count_then = math.prod(given for given in copied if given >= 0) // size * free.size
    if count_then == 0:
        return False
    has_same_place = entry == free.axis and shape[entry : entry + 1] == (free.size,)
    if -1 in target:  # Many sizes divide the count, so that alone would prove little.
        return has_same_place and math.prod(shape) % count_then == 0
    # Any 1 in the target could take the missing factor, so a 1 counts only on the feed's own axis.
    return count_then == math.prod(shape) and (size > 1 or entry == free.axis)


def _free_axes(run: RecordedRun) -> Iterator[_FreeAxis]:
    for given in run.feed.columns:
        # A recording declares the sizes that it happened to be made with.
        declared = () if default_feed_of(run.program) else given.variable.shape or ()
        for axis, size in enumerate(given.value.shape if isinstance(given.value, Tensor) else ()):
            if axis >= len(declared) or not isinstance(declared[axis], int):
                yield _FreeAxis(given.variable.name, axis, size)


def _finding(op: Op, position: int, target: list[int], entry: int, free: _FreeAxis, links: Sequence[Link]) -> Finding:
    variable, index, holder = None, None, "an attribute"
    if links:
        element = links[0].element
        variable, index = element.ref.name, element.index
        holder = f"the {'stored constant' if links[0].step else given_as(element.ref)} {element}"
    text = (
        f"{op} has {'the batch size' if free.axis == 0 else 'the size'} {target[entry]} baked in. "
        f"Its target is {format_shape(target)}, where entry {entry} is {holder}, "
        f'but the feed "{free.feed}" has {free.size} on axis {free.axis}.'
    )
    advice = f'Export the model with axis {free.axis} of "{free.feed}" dynamic.'
    return Finding("fault", "origin", op, text, position, variable, index, (*path_of(links), op), advice)
