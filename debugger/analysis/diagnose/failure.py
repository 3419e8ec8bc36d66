"""For an op that raises: where its bad operand came from."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opstep.analysis.diagnose.causes import verdict
from opstep.analysis.diagnose.lineage import BROADCASTING, Link, lineage, path_of
from opstep.analysis.elements import Element, first_element, non_finite, spelled
from opstep.analysis.findings import Finding
from opstep.recording.record import Record, is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.ir.plan import STORED
from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, format_shape

_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
_RESHAPES = ("Reshape", "reshape", "reshape2")
_INDEXED = ("Gather", "GatherElements", "ScatterElements", "Scatter", "GatherND", "ScatterND")
_PADDLE_INDEXED = {
    **dict.fromkeys(["lookup_table", "lookup_table_v2"], ("W", "Ids")),
    "embedding": ("weight", "x"),
    "gather": ("X", "Index"),
}
_TO_THE_END = 10**7
"""An end of a slice from here up is an exporter's way to say "all"."""


class Failure:
    """Of a run that stops at an op."""

    def __init__(self, run: RecordedRun, op: Op, error: BaseException) -> None:
        self._run, self._reason = run, str(error)
        self._op, self._refs = run.failed_op() or (op, [])

    def origins(self) -> Iterator[Finding]:
        if not self._refs:
            return
        if bad := self._bad_element():
            yield self._value_origin(*bad)
        elif self._op.type in _RESHAPES and (baked := self._baked(self._op, self._refs, len(self._run))):
            yield baked
        elif "dtype" in self._reason or "must hold" in self._reason:
            yield from self._dtype_origins()
        else:
            yield from filter(None, (self._size_origin(ref, axis) for ref, axis in self._clashing_axes()))

    def _array(self, ref: Ref) -> HostArray:
        return np.asarray(self._run.value(ref))

    def _bad_element(self) -> tuple[Element, str] | None:
        """An index that is out of range, a zero that divides an integer, or a parameter that is not finite."""
        op, refs = self._op, self._refs
        slots = dict(zip(op.slots.inputs, refs, strict=False)) if op.slots else {}
        pair = refs[:2] if op.type in _INDEXED else [slots[s] for s in _PADDLE_INDEXED.get(op.type, ()) if s in slots]
        if len(pair) == 2 and (shape := pair[0].shape) and pair[1].dtype in INTS:
            indices = self._array(pair[1])
            if op.type.endswith("ND"):
                sizes = np.array(shape[op.attrs.get("batch_dims", 0) :][: indices.shape[-1] if indices.ndim else 0])
            else:
                sizes = np.array(shape[op.attrs.get("axis", 0) % len(shape)])
            if sizes.shape in ((), indices.shape[-1:]):
                outside = (indices >= sizes) | (indices < (0 if op.slots else -sizes))
                if element := first_element(pair[1], [outside]):
                    return element, f"The index {indices[element.index]}, which is outside {pair[0]},"
        if op.type in ("Div", "Mod") and len(refs) == 2 and refs[1].dtype in INTS and "zero" in self._reason:
            return (
                (element, "The divisor 0") if (element := first_element(refs[1], [self._array(refs[1]) == 0])) else None
            )
        for ref in refs:
            steers = ref.dtype in FLOATS and math.prod(ref.shape or ()) <= 8 and op.type not in BROADCASTING
            if steers and (element := first_element(ref, [non_finite(self._array(ref))])):
                return element, f"The operand {element}"
        return None

    def _value_origin(self, element: Element, subject: str) -> Finding:
        links = lineage(self._run, element)
        path = (*path_of(links), self._op)
        if not links[0].is_finite:
            found = verdict(self._run, links)
            text = f"{subject} comes from a number that is not finite. {found.message}"
            return Finding("fault", "origin", found.op, text, found.position, found.variable, found.index, path)
        link = links[1] if len(links) > 1 and links[1].step and is_port(links[1].step.op, "feed") else links[0]
        op, position = (link.step.op, link.step.position + 1) if link.step else (path[0], None)
        text = f"{subject} comes from {self._named(link)}."
        return Finding(
            "fault",
            "origin",
            op,
            text,
            position,
            link.element.ref.name,
            link.element.index,
            path,
            item=link.element.item,
        )

    def _named(self, link: Link) -> str:
        number = f"{link.element} = {spelled(link.value)}"
        if link.step is None:
            return f"the {_given(link.element.ref)} {number}"
        if is_port(link.step.op, "feed"):
            return f"the feed {number}"
        scalars = [ref for ref in link.step.inputs if ref.shape == () and ref.key >= 0]
        given = " and ".join(f'"{ref.name}" = {spelled(self._array(ref).item())}' for ref in scalars)
        return f"{link.step.op}, which computes {number}" + (f" from {given}" if given else "")

    def _dtype_origins(self) -> Iterator[Finding]:
        for operand in self._refs:
            ref, path = operand, [self._op]
            while ref.position is not None and ref.dtype is not None:
                step = self._run.at(ref.position).step
                path.insert(0, step.op)
                same = [source for source in step.inputs if source.dtype == ref.dtype and source.key >= 0]
                if not same or step.op.type.lower() in ("cast", "shape"):
                    text = f'The {ref.dtype.name} of "{operand.name}" starts at {step.op}.'
                    yield _note(text, ref, path)
                    break
                ref = same[0]

    def _clashing_axes(self) -> list[tuple[Ref, int]]:
        op = self._op
        shaped = [(ref, ref.shape) for ref in self._refs if ref.shape is not None]
        if op.type in BROADCASTING or op.type == "Concat":
            joined = op.attrs.get("axis", 0) if op.type == "Concat" else None
            for back in range(1, max((len(shape) for _, shape in shaped), default=0) + 1):
                axes = {shape[-back]: (ref, len(shape) - back) for ref, shape in shaped if len(shape) >= back}
                if joined is None:
                    axes.pop(1, None)
                if len(axes) > 1 and joined not in (-back, len(shaped[0][1]) - back):
                    return list(axes.values())
        if op.type in ("MatMul", "Gemm") and len(shaped) >= 2 and shaped[0][1] and shaped[1][1]:
            (a, left), (b, right) = shaped[:2]
            inner = len(left) - 1 - op.attrs.get("transA", 0), max(len(right) - 2, 0) + op.attrs.get("transB", 0)
            if inner[0] >= 0 and inner[1] < len(right) and left[inner[0]] != right[inner[1]]:
                return [(a, inner[0]), (b, inner[1])]
        if op.type in _RESHAPES:
            return [(ref, axis) for ref, shape in shaped[:1] for axis, size in enumerate(shape) if size != 1]
        # Of any other op we know only the sizes that its message names.
        named = {int(number) for number in re.findall(r"(?<![\w-])\d+", self._reason)} - {1}
        axes = {size: (ref, axis) for ref, shape in shaped for axis, size in enumerate(shape) if size in named}
        common = set.intersection(*(set(shape) for _, shape in shaped)) if len(shaped) > 1 else set()
        return [place for size, place in axes.items() if size not in common][:4]

    def _size_origin(self, ref: Ref, axis: int) -> Finding | None:
        """Follow one size back to where it was decided."""
        assert ref.shape is not None
        size, path = ref.shape[axis], [self._op]
        subject = f'The size {size} of "{ref.name}" on axis {axis}'
        while ref.position is not None:
            record = self._run.at(ref.position)
            step, op = record.step, record.op
            path.insert(0, op)
            source = None
            if is_port(op, "feed"):
                text = f'{subject} comes from axis {axis} of the feed "{ref.name}", {ref}.'
                return _note(text, ref, path)
            if clamp := _clamp(record, axis):
                return replace(_note(f"{subject} is short. {clamp}", ref, path), severity="fault")
            if op.type in _RESHAPES and (baked := self._baked(op, step.inputs, step.position + 1)):
                return replace(baked, path=(*baked.path[:-1], *path))
            if links := self._shape_entry(record, ref, axis):
                first = links[0]
                if first.step is None or first.step.op.type != "Shape":
                    text = f"{subject} is set by {op}, from {self._named(first)}."
                    return _note(text, ref, path)
                path[:0] = path_of(links)
                measured = first.step.inputs[0]
                axes = range(len(measured.shape or ()))[first.step.op.attrs.get("start", 0) :]
                source = measured, axes[first.element.index[0]]
            if (source := source or _same_size(record, ref, axis)) is None:
                inputs = ", ".join(f'"{given.name}" {given}' for given in step.inputs[:3] if given.name)
                text = f"{subject} is made by {op}" + (f", from {inputs}." if inputs else ".")
                return _note(text, ref, path)
            ref, axis = source
        text = f'{subject} comes from the {_given(ref)} "{ref.name}", {ref}.'
        return _note(text, ref, path)

    def _shape_entry(self, record: Record, ref: Ref, axis: int) -> list[Link]:
        """The lineage of the entry of a shape input that gives a size, if one does."""
        position = _SHAPE_INPUT.get(record.op.type, len(record.inputs))
        if position >= len(record.inputs) or ref.shape is None:
            return []
        entries = np.asarray(record.inputs[position]).ravel()
        entry = axis - len(ref.shape) + entries.size
        if entry < 0 or entries[entry] != ref.shape[axis] or record.step.inputs[position].shape != entries.shape:
            return []
        return lineage(self._run, Element(record.step.inputs[position], (entry,)))

    def _baked(self, op: Op, refs: Sequence[Ref], position: int) -> Finding | None:
        """A constant in a Reshape's target where, going by the sizes, one of a feed's own should be."""
        shape = refs[0].shape
        given = refs[1] if len(refs) == 2 and len(refs[1].shape or ()) == 1 else None
        target = [int(size) for size in (op.attrs.get("shape", ()) if given is None else self._array(given))]
        if shape is None:
            return None
        count = math.prod(shape)
        known = math.prod(shape[i] if n == 0 and i < len(shape) else n for i, n in enumerate(target) if n >= 0)
        for entry, size in enumerate(target):
            for name, axis, fed in self._free_sizes():
                if size <= 0 or fed == size or not (needed := known // size * fed):
                    continue
                in_place = shape[entry : entry + 1] == (fed,) and axis == entry
                if not (
                    (in_place and count % needed == 0)
                    if -1 in target
                    else needed == count and (in_place or size > 1 or entry == axis)
                ):
                    continue
                links = [] if given is None else lineage(self._run, Element(given, (entry,)))
                if links and links[0].step is not None:
                    continue
                text = (
                    f"{op} has {'the batch size' if axis == 0 else 'the size'} {size} baked in: its target is "
                    f"{format_shape(target)}, where entry {entry} is "
                    f"{f'the {_given(links[0].element.ref)} {links[0].element}' if links else 'an attribute'}, "
                    f'but the feed "{name}" has {fed} on axis {axis}. Export the model with that axis dynamic.'
                )
                variable, index = (links[0].element.ref.name, links[0].element.index) if links else (None, None)
                return Finding("fault", "origin", op, text, position, variable, index, (*path_of(links), op))
        return None

    def _free_sizes(self) -> Iterator[tuple[str, int, int]]:
        """The axes of the feeds that the model does not declare as fixed."""
        for given in self._run.feed.columns:
            declared: Sequence[Any] = given.variable.shape or ()
            for axis, size in enumerate(given.value.shape if isinstance(given.value, Tensor) else ()):
                if axis >= len(declared) or not isinstance(declared[axis], int):
                    yield given.variable.name, axis, size


def _note(text: str, ref: Ref, path: Sequence[Op]) -> Finding:
    """About a value that the first op of the path wrote, or read if it is a constant."""
    position = None if ref.position is None else ref.position + 1
    return Finding("note", "origin", path[0], text, position, ref.name, None, tuple(path))


def _given(ref: Ref) -> str:
    return "stored constant" if isinstance(ref.pinned, Tensor) and ref.pinned in STORED else "edited value"


def _clamp(record: Record, axis: int) -> str:
    """A sentence, if the op is a slice that was asked for more of an axis than there is."""
    op, shape = record.op, record.step.inputs[0].shape if record.step.inputs else None
    if op.type.lower() != "slice" or not shape or len(shape) != len(record.step.outputs[0].shape or ()):
        return ""
    names = (
        [slot.lower().removesuffix("list").removesuffix("tensor") for slot in op.slots.inputs]
        if op.slots
        else ["data", "starts", "ends", "axes"]
    )
    given: dict[str, list[int]] = {}
    for name, value in zip(names, record.inputs, strict=False):
        if name in ("ends", "axes") and value is not None:
            given.setdefault(name, []).extend(
                n
                for part in (value if isinstance(value, tuple) else [value])
                for n in np.asarray(part).ravel().tolist()
            )
    ends = given.get("ends") or op.attrs.get("ends", ())
    for sliced, end in zip(given.get("axes") or op.attrs.get("axes", range(len(ends))), ends, strict=False):
        if sliced % len(shape) == axis and shape[axis] < end < _TO_THE_END:
            data = record.step.inputs[0]
            return f'{op} was asked for up to {end}, but clamped to {shape[axis]}, the end of "{data.name}" {data}.'
    return ""


def _same_size(record: Record, ref: Ref, axis: int) -> tuple[Ref, int] | None:
    """The axis of an input from which an op most likely took a size."""
    op, inputs, shape = record.op, record.step.inputs, ref.shape or ()
    if op.type == "Transpose":
        return inputs[0], op.attrs.get("perm", range(len(shape))[::-1])[axis]
    if op.type in ("MatMul", "Gemm") and axis == len(shape) - 1 and len(inputs[1].shape or ()) > 1:
        inputs = inputs[1:]
    if op.type == "Gather":
        first, rank = op.attrs.get("axis", 0) % len(inputs[0].shape or (1,)), len(inputs[1].shape or ())
        if first <= axis < first + rank:
            return inputs[1], axis - first
        return inputs[0], axis if axis < first else axis - rank + 1
    if op.type == "Conv":
        return (
            (inputs[1], 0) if axis == 1 else (inputs[0], axis) if (inputs[0].shape or ())[axis] == shape[axis] else None
        )
    places = [(given, i) for given in inputs for i, size in enumerate(given.shape or ()) if size == shape[axis]]

    def unlikeliness(place: tuple[Ref, int]) -> tuple[bool, bool, bool]:
        given, i = place
        return given.key < 0, len(given.shape or ()) - i != len(shape) - axis, i != axis

    return min(places, key=unlikeliness, default=None)
