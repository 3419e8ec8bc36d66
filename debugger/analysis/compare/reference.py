"""What a session is compared with: the tensors of another session, or tensors that were recorded elsewhere."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.recording.record import is_port
from opstep.recording.rerun import site
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op, ops_by_name
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap


@dataclass(eq=False)
class Item:
    """One value of the reference. Its shape is None if it is no tensor."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...] | None
    order: int
    load: Callable[[], Value]
    step: Step | None = None
    ref: Ref | None = None


@dataclass(frozen=True)
class Hint:
    """The item that a value's name or place points to."""

    item: Item
    how: str
    certain: bool = False
    """It holds whatever the values are."""


@dataclass
class Reference:
    items: list[Item]
    hints: dict[int, Hint] = field(default_factory=dict)
    """By the key of a value of the session."""
    trace: RecordedRun | None = None
    ordered: bool = False
    """The items are in the order in which they were computed."""
    weights: Sequence[Tensor] = ()
    astray: set[int] = field(default_factory=set)
    """The keys of the values from a branch or an iteration that the reference has but did not run."""
    notes: list[str] = field(default_factory=list)

    def close(self) -> None:
        if self.trace:
            self.trace.close()


def from_run(trace: RecordedRun, other: RecordedRun) -> Reference:
    items = {
        ref.key: Item(ref.name, ref.dtype, ref.shape, step.position, partial(other.value, ref), step, ref)
        for step, ref in written(other)
    }
    weights = {ref.pinned for step in other.steps for ref in step.inputs if isinstance(ref.pinned, Tensor)}
    reference = Reference(list(items.values()), {}, other, True, list(weights))
    by_site = {(site(step), ref.name): items[ref.key] for step, ref in written(other)}
    by_name = {name: items[ref.key] for name, ref in _numbered(other)}
    for name, ref in _numbered(trace):
        step = trace.writer(ref)
        if (item := by_site.get((site(step), ref.name))) and are_twins(step, item.step):
            reference.hints[ref.key] = Hint(item, "name", certain=True)
        elif _is_same_op(step.op, ops_by_name(other.program).get(step.op.name)) and (site(step)[1] or step.entered):
            reference.astray.add(ref.key)
        elif (item := by_name.get(name)) and is_like(ref, item):
            reference.hints[ref.key] = Hint(item, "name")
    hint_ends(reference, trace, _feeds(trace), {name: items[ref.key] for name, ref in _feeds(other).items()})
    hint_ends(reference, trace, trace.outputs, {name: items[ref.key] for name, ref in other.outputs.items()})
    return reference


def from_tensors(trace: RecordedRun, tensors: Mapping[str, Value]) -> Reference:
    """A name stands for the last value that it had in the outermost block that writes it."""
    items = {name: recorded(name, value, 0) for name, value in tensors.items()}
    refs = sorted(written(trace), key=lambda entry: -len(entry[0].occurrence))
    last = {ref.name: ref for _, ref in refs} | trace.outputs
    hints = {ref.key: Hint(items[name], "name", certain=True) for name, ref in last.items() if name in items}
    return Reference(list(items.values()), hints)


def recorded(name: str, value: Value, order: int) -> Item:
    dtype, shape = (value.dtype, value.shape) if isinstance(value, Tensor) else (None, None)
    return Item(name, dtype, shape, order, lambda: value)


def hint_ends(reference: Reference, trace: RecordedRun, ours: Mapping[str, Ref], theirs: Mapping[str, Item]) -> None:
    """Pair feeds, or outputs: by name, and those that are left each with the nearest in value."""
    hints, free = reference.hints, [item for name, item in theirs.items() if name not in ours]
    for name, ref in ours.items():
        if name in theirs:
            hints[ref.key] = Hint(theirs[name], "name", certain=True)
        elif not (ref.key in hints and hints[ref.key].certain):
            fitting = [item for item in free if is_like(ref, item)] or (free if len(ours) == len(theirs) else [])
            if fitting:
                best = min(fitting, key=lambda item: distance(trace.value(ref), reshaped(item.load(), ref.shape)))
                hints[ref.key] = Hint(best, "position", certain=True)
                free.remove(best)


def written(trace: RecordedRun) -> Iterator[tuple[Step, Ref]]:
    """Every value that a step wrote. A fetch op that only passes one on is left out."""
    for step in trace.steps:
        if not (is_port(step.op, "fetch") and step.inputs[0].key >= 0):
            yield from ((step, ref) for ref in step.outputs if ref.name)


def are_twins(step: Step, other: Step | None) -> bool:
    """Whether two steps are the same op of the same model, though attributes and weights may have been changed."""
    return other is not None and _is_same_op(step.op, other.op)


def _is_same_op(a: Op, b: Op | None) -> bool:
    return b is not None and (a.name, a.type, a.inputs, a.outputs) == (b.name, b.type, b.inputs, b.outputs)


def is_like(ref: Ref, item: Item) -> bool:
    """Both are floats or neither is, and their shapes differ at most in axes of size 1."""
    return (ref.dtype in FLOATS) == (item.dtype in FLOATS) and _squeezed(ref.shape) == _squeezed(item.shape)


def reshaped(value: Value, shape: tuple[int, ...] | None) -> Value:
    """`value` in another shape, if it has as many elements."""
    if isinstance(value, Tensor) and shape is not None and value.shape != shape and value.size == np.prod(shape):
        return wrap(value.numpy().reshape(shape))
    return value


def _squeezed(shape: tuple[int, ...] | None) -> list[int] | None:
    return None if shape is None else [size for size in shape if size != 1]


def _numbered(trace: RecordedRun) -> Iterator[tuple[Hashable, Ref]]:
    """Each value with its name and how often that name was written before."""
    counts: Counter[str] = Counter()
    for _, ref in written(trace):
        yield (ref.name, counts[ref.name]), ref
        counts[ref.name] += 1


def _feeds(trace: RecordedRun) -> dict[str, Ref]:
    return {step.outputs[0].name: step.outputs[0] for step in trace.steps if is_port(step.op, "feed")}
