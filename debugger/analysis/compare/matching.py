"""Searching the reference for a value: the items that equal it, and those that could be its counterpart.

Both searches keep to the order of the graphs. A value's counterpart must come after those of its inputs.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opstep.analysis.compare.distance import array_distance, coarsest, distance, rounding
from opstep.analysis.compare.layouts import AS_IS, Layout, differing_axis, layouts, parts
from opstep.analysis.compare.reference import Hint, Item, Reference
from opstep.analysis.compare.steps import is_data, is_telling, is_weight, meaning
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS, DType
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, wrap

_WINDOW = 2048
"""How many later items of a value's size are searched for its equal, which keeps the time linear."""
_CHECKED = 64
"""How many of those with the right mean magnitude get a closer look."""
_SLOPPY = 8
"""A sample or a mean may be off by so many times the error of the whole tensor."""
_LARGEST = 6e4
"""Magnitudes are capped at this for their mean, so that a mask or an infinity counts the same in every type."""
_STARTS = 6
"""How many of the latest counterparts behind a value are remembered."""
_NEIGHBOURS = 12
"""How many items after those are searched for a part of the value, or for a whole that it is a part of."""


class Anchor(NamedTuple):
    """Where in the reference a value of the session stands."""

    floor: int
    """No counterpart of it, or of what is computed from it, comes earlier."""
    starts: tuple[Item, ...]
    """The nearest counterparts at it or behind it."""


NOWHERE = Anchor(-1, ())


@dataclass(frozen=True)
class Ahead:
    """An item with no counterpart yet, and how far the reference goes from some counterparts to compute it."""

    item: Item
    depth: int
    layers: int


class Matcher:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.claimed: set[Item] = set()
        self._anchors: dict[int, Anchor] = {}
        self._by_size: dict[tuple[int, bool], list[Item]] = {}
        for item in (*reference.folded(), *reference.items):
            if is_data(item.dtype, item.shape) and item.dtype is not None and item.dtype.kind not in "Oc":
                self._by_size.setdefault((item.size, item.dtype in FLOATS), []).append(item)
        self._means = {key: np.full(len(items), np.nan) for key, items in self._by_size.items()}
        self._coarsest = coarsest({item.dtype for item in reference.items})

    def anchor(self, refs: Iterable[Ref]) -> Anchor:
        anchors = [self._anchors[ref.key] for ref in refs if ref.key in self._anchors]
        if len(anchors) < 2:
            return anchors[0] if anchors else NOWHERE
        return Anchor(max(a.floor for a in anchors), _latest(item for anchor in anchors for item in anchor.starts))

    def place(self, step: Step, ref: Ref, item: Item | None) -> None:
        """Note a value's counterpart, or that it has none."""
        before = self.anchor(step.inputs)
        if item is not None:
            self.claimed.add(item)
        if not is_data(ref.dtype, ref.shape):
            return
        if item is None:
            self._anchors[ref.key] = before
        elif item in before.starts or (meaning(step).rearranges and before.starts):
            # The reference may go on from the same numbers in either layout.
            self._anchors[ref.key] = Anchor(before.floor, _latest([*before.starts, item]))
        else:
            origin = item
            while origin.rearranged and origin.sources and origin.sources[0] not in before.starts:
                origin = origin.sources[0]
            self._anchors[ref.key] = Anchor(origin.order, _latest([origin, item]))

    def layout_if_equal(self, step: Step, value: Value, item: Item) -> Layout | None:
        limit = allowance(step, item.dtype)
        if not isinstance(value, Tensor) or not is_telling(value):
            plain = [each for each in layouts(item.shape, getattr(value, "shape", None)) if each.plain] or [AS_IS]
            return plain[0] if distance(value, plain[0].apply(item.load())) <= limit else None
        return _equal_under(layouts(item.shape, value.shape), value, item, limit)

    def equal(self, step: Step, value: Value, floor: int) -> Hint | None:
        """The item that the value equals, from `floor` on. Of several, the one that the reference computes next."""
        if not isinstance(value, Tensor) or not is_telling(value):
            return None
        starts = self.anchor(step.inputs).starts
        for item in (reader for start in starts for reader in start.readers):
            expected = item.kind == step.op.type and item not in self.claimed and item.order >= floor
            if expected and item.shape == value.shape and distance(value, item.load()) <= allowance(step, item.dtype):
                return Hint(item, "value", layout=Layout(value.shape))
        found = []
        for item in self._alike(step, value, floor):
            if layout := _equal_under(layouts(item.shape, value.shape), value, item, allowance(step, item.dtype)):
                found.append((distance(value, layout.apply(item.load())), item, layout))
        if not found:
            return None
        least = min(error for error, _, _ in found)
        moves = meaning(step).rearranges

        def preference(hint: Hint) -> tuple[bool, ...]:
            if moves and hint.layout.plain:
                return False, hint.item in self.claimed, False
            return moves, hint.item not in starts, hint.item in self.claimed

        best = (Hint(item, "value", layout=layout) for error, item, layout in found if error <= 2 * least)
        return min(best, key=preference)

    def part_or_whole(self, step: Step, value: Value, is_constant: Callable[[Ref], bool]) -> Hint | None:
        """Where one side computes several tensors at once, as in a fused projection of query, key and value."""
        sizes = {math.prod(ref.shape or ()) for ref in step.inputs if is_constant(ref) and is_weight(ref.shape)}
        if not isinstance(value, Tensor) or meaning(step).copies or not sizes:
            return None
        pieces = []
        for ahead in self.ahead(self.anchor(step.inputs).starts, _NEIGHBOURS, through_claimed=True):
            item, limit = ahead.item, allowance(step, ahead.item.dtype)
            if item.shape is None or not (item.dtype in FLOATS and value.dtype in FLOATS):
                continue
            if sizes & {constant.tensor.size for constant in item.constants}:
                continue  # Merged ops have merged weights. Otherwise a part is what a wrong padding leaves.
            if (layout := _equal_under(list(parts(item.shape, value.shape)), value, item, limit)) and is_telling(value):
                return Hint(item, "value", layout=layout)
            if differing_axis(value.shape, item.shape) is not None and is_telling(piece := item.load()):
                fitting = (cut for cut in parts(value.shape, item.shape) if distance(cut.apply(value), piece) <= limit)
                pieces += [(cut.part, item) for cut in fitting if cut.part]
        return _joined(value, pieces)

    def ahead(self, starts: Sequence[Item], count: int, *, through_claimed: bool = False) -> Iterator[Ahead]:
        """The first items that the reference computes from these, without passing one that has a counterpart."""
        reached = {item: Ahead(item, 0, 0) for item in starts}
        waiting = [(item.order, id(item), item) for item in starts]
        heapq.heapify(waiting)
        seen, level = set(starts), max((item.level for item in starts), default=0)
        while waiting and count:
            item = heapq.heappop(waiting)[2]
            if item not in reached:
                before = [reached[source] for source in item.sources if source in reached]
                depth = max(each.depth for each in before) + (0 if item.rearranged else 1)
                layers = max(max(each.layers for each in before) + item.is_layer, item.level - level)
                reached[item] = Ahead(item, depth, layers)
                count -= 1
                yield reached[item]
            for reader in item.readers:
                free = through_claimed or reader.rearranged or reader not in self.claimed
                if free and reader not in seen and is_data(reader.dtype, reader.shape):
                    seen.add(reader)
                    heapq.heappush(waiting, (reader.order, id(reader), reader))

    def free_of_size(self, value: Tensor, floor: int, count: int) -> list[Item]:
        """The first items of a value's size that have no counterpart, for when the graph gives no better lead."""
        items = self._by_size.get((value.size, value.dtype in FLOATS), [])
        start = bisect_left(items, floor, key=lambda item: item.order) if self._reference.is_graph else 0
        return [item for item in items[start : start + _WINDOW] if item not in self.claimed][:count]

    def _alike(self, step: Step, value: Tensor, floor: int) -> list[Item]:
        """The items whose mean magnitude, which no layout changes, is the value's."""
        key = value.size, value.dtype in FLOATS
        if key not in self._by_size:
            return []
        items, means = self._by_size[key], self._means[key]
        start, stop = 0, len(items)
        if self._reference.is_graph:
            start = bisect_left(items, floor, key=lambda item: item.order)
            stop = start + _WINDOW if floor >= 0 else stop
        for index in np.flatnonzero(np.isnan(means[start:stop])) + start:
            means[index] = _mean(items[index].load())
        mean = _mean(value)
        near = np.abs(means[start:stop] - mean) <= _SLOPPY * allowance(step, self._coarsest) * mean
        return [items[index] for index in np.flatnonzero(near)[:_CHECKED] + start]


def allowance(step: Step, dtype: DType | None) -> float:
    """The error up to which a value equals an item. It may come from several ops, each with its rounding."""
    return 2 * rounding(coarsest([dtype, *(ref.dtype for ref in (*step.inputs, *step.outputs) if ref.key >= 0)]))


@np.errstate(all="ignore")
def unlikeness(value: Tensor, item: Item, layout: Layout) -> tuple[float, float]:
    """From samples: the error, and what is left of it after the best scale and shift. That is 1 for strangers."""
    theirs = item.load()
    if layout.shape is None or not isinstance(theirs, Tensor):
        return math.inf, 1.0
    a, b = AS_IS.sample(value.numpy()), layout.sample(theirs.numpy())
    error = array_distance(a, b)
    kept = (np.abs(a) < _LARGEST) & (np.abs(b) < _LARGEST)
    if kept.sum() < 3:
        return error, min(error, 1.0)
    a, b = a[kept] - a[kept].mean(), b[kept] - b[kept].mean()
    shared = (a @ b) ** 2 / ((a @ a) * (b @ b))
    return error, math.sqrt(max(1 - shared, 0)) if math.isfinite(shared) else 1.0


def _equal_under(options: Sequence[Layout], value: Tensor, item: Item, limit: float) -> Layout | None:
    if not options or not isinstance(theirs := item.load(), Tensor) or theirs.dtype.kind in "Oc":
        return None
    sample = AS_IS.sample(value.numpy())
    for layout in options:
        plausible = array_distance(sample, layout.sample(theirs.numpy())) <= _SLOPPY * limit
        if plausible and distance(value, layout.apply(theirs)) <= limit:
            return layout
    return None


def _joined(value: Tensor, pieces: list[tuple[tuple[int, int, int], Item]]) -> Hint | None:
    """An item made of pieces, if they cover the value from end to end."""
    if not pieces:
        return None
    axis, items, covered = pieces[0][0][0], [], 0
    for (along, start, stop), item in sorted(pieces, key=lambda piece: piece[0]):
        if along == axis and start == covered:
            items.append(item)
            covered = stop
    if covered != value.shape[axis]:
        return None
    loads = [item.load for item in items]

    def load() -> Value:
        return wrap(np.concatenate([np.asarray(piece()) for piece in loads], axis))

    whole = Item(" + ".join(item.name for item in items), items[0].dtype, value.shape, -1, load)
    return Hint(whole, "value")


@np.errstate(all="ignore")
def _mean(value: Value) -> float:
    array = np.asarray(value)
    array = array if array.dtype == np.float64 else array.astype(np.float32, copy=False)
    return float(np.fmin(np.abs(array), _LARGEST).mean())


def _latest(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(sorted(dict.fromkeys(items), key=lambda item: item.order)[-_STARTS:])
