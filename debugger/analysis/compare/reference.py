"""What a session is compared with: a graph of items, and the hints that names give about their counterparts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.layouts import AS_IS, Layout, Shape, layouts
from opstep.analysis.compare.steps import are_twins, is_matrix, is_same_op, is_weight, meaning, stored_values, written
from opstep.recording.record import is_port
from opstep.recording.rerun import site
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import ops_by_name, updates_of
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value

CLOSE = 0.25
"""The error up to which two tensors look like counterparts. Unrelated ones are off by 1 or more."""


class Constant(NamedTuple):
    name: str
    tensor: Tensor


@dataclass(eq=False)
class Item:
    """One value of the reference. Its shape is None if it is no tensor."""

    name: str
    dtype: DType | None
    shape: Shape | None
    order: int
    load: Callable[[], Value]
    kind: str = ""
    """The type of the op, or the name of the function, that made it. It is only shown, or compared with another."""
    sources: list[Item] = field(default_factory=list)
    readers: list[Item] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    """The weights and settings that its op read."""
    rearranged: bool = False
    """Its op only changed the layout."""
    stored: bool = False
    """It is only a constant in another form."""
    minor: bool = False
    """It gets a row only if it differs, as do the tensors inside a torch submodule."""
    level: int = 0
    """The most layers on any way from a feed to it."""
    step: Step | None = None
    ref: Ref | None = None

    def comes_from(self, sources: list[Item]) -> None:
        self.sources = list(dict.fromkeys(sources))
        for source in self.sources:
            source.readers.append(self)
        self.level = max((source.level for source in self.sources), default=0) + self.is_layer

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def is_layer(self) -> bool:
        shapes = [constant.tensor.shape for constant in self.constants]
        return not self.stored and any(map(is_matrix, [*shapes, *(s.shape for s in self.sources if s.stored)]))

    def __str__(self) -> str:
        return str(self.step.op) if self.step else f'{self.kind} "{self.name}"'.lstrip()


@dataclass(frozen=True)
class Hint:
    """The item that a value's name or place points to, or that an experiment found for it."""

    item: Item
    how: str
    """One of "name", "value", "structure" and "position"."""
    certain: bool = False
    """It holds whatever the values are."""
    layout: Layout = AS_IS
    sure: bool = True
    """False if there is no more to go on than that the two look alike."""


@dataclass(frozen=True)
class End:
    """An output of the reference, with the session's output that stands for it, if any does."""

    name: str
    item: Item
    ref: Ref | None
    how: str = "name"


@dataclass
class Reference:
    items: list[Item]
    """In the order in which they were computed, if the reference is a graph."""
    is_graph: bool
    """The items know their sources. Recorded tensors do not."""
    hints: dict[int, Hint] = field(default_factory=dict)
    """By the key of a value of the session."""
    ends: list[End] = field(default_factory=list)
    run: RecordedRun | None = None
    astray: set[int] = field(default_factory=set)
    """The keys of the values from a branch or an iteration that the reference has but did not run."""
    notes: list[str] = field(default_factory=list)

    def folded(self) -> list[Item]:
        """Its larger constants as items. A converter may have folded ops that the session has into them."""
        constants = {id(c.tensor): c for item in self.items for c in item.constants if is_weight(c.tensor.shape)}
        found = [recorded(name, tensor, -1) for name, tensor in constants.values()]
        for item in found:
            item.minor = True
        return found

    def close(self) -> None:
        """Free the values now. The items refer to each other, and would wait for the garbage collector."""
        if self.run:
            self.run.close()
        for item in self.items:
            item.readers, item.sources = [], []


def from_run(run: RecordedRun, other: RecordedRun) -> Reference:
    items = items_of(other)
    reference = Reference(list(items.values()), True, run=other)
    by_site = {(site(step), ref.name): items[ref.key] for step, ref in written(other)}
    by_name = {name: items[ref.key] for name, ref in _numbered(other)}
    their_ops = ops_by_name(other.program)
    for name, ref in _numbered(run):
        step = run.writer(ref)
        if (item := by_site.get((site(step), ref.name))) and are_twins(step, item.step):
            reference.hints[ref.key] = Hint(item, "name")
        elif is_same_op(step.op, their_ops.get(step.op.name)) and (site(step)[1] or step.entered):
            reference.astray.add(ref.key)
        elif item := by_name.get(name):
            reference.hints[ref.key] = Hint(item, "name")
    hint_feeds(reference, run, {name: items[ref.key] for name, ref in feeds_of(other).items()})
    reference.ends = match_ends(run, run.outputs, {name: items[ref.key] for name, ref in other.outputs.items()})
    ours, theirs = _updates(run), _updates(other)
    reference.ends += [End(name, items[ref.key], ours[name]) for name, ref in theirs.items() if name in ours]
    return reference


def from_tensors(run: RecordedRun, tensors: Mapping[str, Value]) -> Reference:
    """A name stands for the last value that it had in the outermost block that writes it."""
    items = {name: recorded(name, value, 0) for name, value in tensors.items()}
    refs = sorted(written(run), key=lambda entry: -len(entry[0].occurrence))
    last = {ref.name: ref for _, ref in refs} | run.outputs
    hints = {ref.key: Hint(items[name], "name", certain=True) for name, ref in last.items() if name in items}
    ends = [End(name, items[name], ref) for name, ref in run.outputs.items() if name in items]
    return Reference(list(items.values()), False, hints, ends)


def recorded(name: str, value: Value, order: int) -> Item:
    dtype, shape = (value.dtype, value.shape) if isinstance(value, Tensor) else (None, None)
    return Item(name, dtype, shape, order, lambda: value)


def hint_feeds(reference: Reference, run: RecordedRun, theirs: Mapping[str, Item]) -> None:
    for end in match_ends(run, feeds_of(run), theirs):
        if end.ref:
            reference.hints[end.ref.key] = Hint(end.item, end.how, certain=True)


def match_ends(run: RecordedRun, ours: Mapping[str, Ref], theirs: Mapping[str, Item]) -> list[End]:
    """Match feeds, or outputs: by name, then those that are close in value, then the rest in their order."""
    found = {name: End(name, item, ours[name]) for name, item in theirs.items() if name in ours}
    free = {name: ref for name, ref in ours.items() if name not in theirs}

    def error(ref: Ref, item: Item) -> float:
        arranged = (layout.apply(item.load()) for layout in layouts(item.shape, ref.shape))
        return min((distance(run.value(ref), value) for value in arranged), default=math.inf)

    def is_alike(ref: Ref, item: Item) -> bool:
        return (ref.dtype in FLOATS) == (item.dtype in FLOATS) and bool(layouts(item.shape, ref.shape))

    tests: list[Callable[[Ref, Item], bool]] = [
        lambda ref, item: error(ref, item) < CLOSE,
        is_alike,
        lambda ref, item: len(ours) == len(theirs),
    ]
    for test in tests:
        for name, item in theirs.items():
            if name not in found and (fitting := [own for own, ref in free.items() if test(ref, item)]):
                if test is tests[0]:
                    fitting.sort(key=lambda own: error(free[own], item))
                found[name] = End(name, item, free.pop(fitting[0]), "position")
    return [found.get(name) or End(name, item, None) for name, item in theirs.items()]


def feeds_of(run: RecordedRun) -> dict[str, Ref]:
    return {step.outputs[0].name: step.outputs[0] for step in run.steps if is_port(step.op, "feed")}


def items_of(run: RecordedRun) -> dict[int, Item]:
    """By the keys of their values."""
    stored, items = stored_values(run), {}
    for step, ref in written(run):
        item = Item(ref.name, ref.dtype, ref.shape, step.position, partial(run.value, ref), step.op.type)
        item.step, item.ref, item.stored, item.rearranged = step, ref, ref.key in stored, meaning(step).rearranges
        if not is_port(step.op):
            item.constants = [Constant(r.name, r.pinned) for r in step.inputs if isinstance(r.pinned, Tensor)]
        items[ref.key] = item
        item.comes_from([items[source.key] for source in step.inputs if source.key in items])
    return items


def _updates(run: RecordedRun) -> dict[str, Ref]:
    """What a recorded call left in its weights, as an optimiser does. Those are results too, though none is fetched."""
    names = set(updates_of(run.program)) - run.outputs.keys()
    return {ref.name: ref for _, ref in written(run) if ref.name in names} if names else {}


def _numbered(run: RecordedRun) -> Iterator[tuple[Hashable, Ref]]:
    """Each value with its name and how often that name was written before."""
    counts: Counter[str] = Counter()
    for _, ref in written(run):
        yield (ref.name, counts[ref.name]), ref
        counts[ref.name] += 1
