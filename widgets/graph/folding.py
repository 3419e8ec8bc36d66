"""A block's ops as a tree of groups, and which of the groups are unfolded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, compress, count, groupby, pairwise, repeat

import numpy as np

from opstep.inspection.links import OUTSIDE, Indices, Mask
from opstep.inspection.structure import structure_of
from opstep.runtime.ir.program import Block
from opstep.widgets.graph.filters import Filter
from opstep.widgets.graph.infer_modules import modules_of
from opstep.widgets.graph.module_calls import with_calls_apart

MAX_NODES = 130
"""How many ops and folded groups a view holds. The ports at its border bring that to 150 at most."""

_MAX_CHILDREN = 80
_SLICE = 40
_MAX_DEPTH = 24
_LANDMARKS = 8
_TINY = 3
_OVERVIEW = 24


@dataclass(eq=False)
class Group:
    """A module, or a slice of a module that has too many members to draw. An op is known by its index."""

    label: str
    children: list[Group | int] = field(default_factory=list)
    ops: list[int] = field(default_factory=list)
    """Every op inside, at any depth."""
    is_slice: bool = False
    parent: Group | None = None
    id: int = 0

    @cached_property
    def indices(self) -> Indices:
        return np.array(self.ops, np.intp)

    def path(self) -> list[Group]:
        """The groups from the top of the tree down to this one."""
        return [self] if self.parent is None else [*self.parent.path(), self]


class Tree:
    def __init__(self, block: Block, narrowing: Filter) -> None:
        self.filter = narrowing
        self.shown = narrowing.shown(block)
        self.top = _by_module(block, self.shown)
        self.groups: list[Group] = []
        self.home: list[Group] = [self.top] * len(block.ops)
        """For each op, the group that it is a child of."""
        self._block = block
        self._crossings = _crossings(block)
        self._ports = set(structure_of(block).own_ops)
        self._types: dict[Group, list[str]] = {}
        self._shape(self.top)
        self._link(self.top)

    def commonest_types(self, group: Group) -> list[str]:
        if group not in self._types:
            ops = self._block.ops
            counts = Counter([ops[index].type for index in group.ops])
            self._types[group] = [op_type for op_type, _ in counts.most_common(2)]
        return self._types[group]

    def _shape(self, group: Group) -> None:
        children = group.children
        for place in _groups_among(children):
            child = children[place] = _simplified(children[place])
            if isinstance(child, Group):
                self._shape(child)
        if len(children) > (MAX_NODES if group is self.top else _MAX_CHILDREN):
            group.children = self._sliced(children)

    def _sliced(self, children: list[Group | int]) -> list[Group | int]:
        """Slices, between the landmarks that people steer by: a few large modules, feeds and fetches."""
        modules = [at for at, group in _groups_among(children).items() if _is_landmark(group)]
        ports = list(compress(count(), map(self._ports.__contains__, children)))
        landmarks = sorted(at for kind in (modules, ports) if len(kind) <= _LANDMARKS for at in kind)
        sliced: list[Group | int] = []
        for before, after in pairwise([-1, *landmarks, len(children)]):
            run = children[before + 1 : after]
            sliced += self._slices(run) if len(run) > _TINY else run
            sliced += children[after : after + 1]
        return sliced if len(sliced) <= _MAX_CHILDREN else self._sliced(sliced)

    def _slices(self, children: list[Group | int]) -> Iterator[Group]:
        """Runs of consecutive children, cut where the fewest edges cross."""
        firsts = [child.ops[0] if isinstance(child, Group) else child for child in children]
        costs = self._crossings[firsts].tolist()
        start = 0
        while start < len(children):
            stop = len(children)
            if stop - start > _SLICE * 5 // 4:
                last = min(start + _SLICE * 5 // 4, stop - _SLICE // 4)
                backwards = costs[last : start + _SLICE * 3 // 4 : -1]
                stop = last - backwards.index(min(backwards))
            members, ops, names = children[start:stop], firsts[start:stop], []
            if members != ops:  # Some are groups.
                ops = sorted(chain.from_iterable(map(ops_of, members)))
                names = [child.label for child in members if isinstance(child, Group) and not child.is_slice]
            mostly_modules = 2 * len(names) > len(members)
            label = f"{names[0]} … {names[-1]}" if mostly_modules else f"ops {ops[0] + 1:,}–{ops[-1] + 1:,}"
            yield Group(label, members, ops, is_slice=True)
            start = stop

    def _link(self, group: Group) -> None:
        group.id = len(self.groups)
        self.groups.append(group)
        home = self.home
        for child in group.children:
            if type(child) is int:
                home[child] = group
            elif isinstance(child, Group):
                child.parent = group
                self._link(child)


def tree_of(block: Block) -> Tree:
    tree: Tree | None = vars(block).get("tree")
    if tree is None:
        tree = vars(block)["tree"] = Tree(block, Filter())
    return tree


def ops_of(child: Group | int) -> list[int]:
    return child.ops if isinstance(child, Group) else [child]


class Folding:
    """What a view shows of a tree: the members of `root`, with some groups unfolded in place."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.root = tree.top
        self.unfolded: dict[Group, None] = {}
        """Least recently used first."""
        self.overview()

    def overview(self) -> None:
        """Show a small block whole, and the outline of a large one."""
        self.root, self.unfolded = self.tree.top, {}
        if len(self.root.ops) <= _MAX_CHILDREN:
            self.unfolded = dict.fromkeys(self.tree.groups[1:])
        while folded := [node for node in self.nodes() if isinstance(node, Group)]:
            largest = max(folded, key=lambda group: len(group.ops))
            if len(self.nodes()) + len(largest.children) > _OVERVIEW or 3 * len(largest.ops) < len(self.root.ops):
                break
            self.unfolded[largest] = None

    def imitate(self, other: Folding) -> None:
        """Unfold the modules that are unfolded in a tree of the same block with another filter."""
        modules = {_module_path(group): group for group in self.tree.groups if not group.is_slice}
        for group in other.unfolded:
            if not group.is_slice and (twin := modules.get(_module_path(group))):
                self.unfold(twin)

    def nodes(self, group: Group | None = None) -> list[Group | int]:
        """The ops and the folded groups in sight."""
        return [
            node
            for child in (group or self.root).children
            for node in (self.nodes(child) if isinstance(child, Group) and child in self.unfolded else [child])
        ]

    def reveal(self, index: int) -> None:
        """Bring an op into sight."""
        self.unfold(self.tree.home[index])

    def unfold(self, group: Group) -> None:
        """Unfold a group and those around it. To make room, fold others, and then leave out what is around it."""
        path = group.path()
        if self.root not in path:
            self.root = self.tree.top
        for member in path[path.index(self.root) + 1 :]:
            if member not in self.unfolded:
                tiny = [child for child in member.children if isinstance(child, Group) and len(child.ops) <= _TINY]
                self.unfolded.update(dict.fromkeys(tiny))
            self.unfolded.pop(member, None)
            self.unfolded[member] = None
        while len(self.nodes()) > MAX_NODES:
            if others := [other for other in self.unfolded if other not in path]:
                self.fold(min(others, key=lambda other: other.parent is group))
            else:
                self.root = path[path.index(self.root) + 1]

    def fold(self, group: Group) -> None:
        self.unfolded = {other: None for other in self.unfolded if group not in other.path()}

    def show_only(self, group: Group) -> None:
        """Make a group the root of the view."""
        if group in self.root.path():
            self.fold(self.root)
        self.root = group
        self.unfold(group)


def _by_module(block: Block, shown: Mask) -> Group:
    top = Group(block.name)
    groups: dict[tuple[Group, str], Group] = {}
    modules = with_calls_apart(block, modules_of(block))
    for module, members in groupby(np.flatnonzero(shown).tolist(), modules.__getitem__):
        group, run = top, list(members)
        group.ops += run
        for name in module[:_MAX_DEPTH]:
            if (group, name) not in groups:
                groups[group, name] = Group(name)
                group.children.append(groups[group, name])
            group = groups[group, name]
            group.ops += run
        group.children += run
    return top


def _module_path(group: Group) -> str:
    return " › ".join(member.label for member in group.path()[1:] if not member.is_slice)


def _groups_among(children: list[Group | int]) -> dict[int, Group]:
    """By their place. There may be 100,000 ops between them, which this passes over without a loop in Python."""
    places = compress(count(), map(isinstance, children, repeat(Group)))
    return {place: child for place in places if isinstance(child := children[place], Group)}


def _is_landmark(group: Group) -> bool:
    return not group.is_slice and len(group.ops) >= _SLICE


def _simplified(child: Group | int) -> Group | int:
    """A group with one member is that member."""
    while isinstance(child, Group) and len(child.children) == 1:
        outer, child = child, child.children[0]
        if isinstance(child, Group):
            child.label = f"{outer.label} › {child.label}"
    return child


def _crossings(block: Block) -> Indices:
    """For each op, how many ops before it have a reader at or after it."""
    links, size = structure_of(block).links, len(block.ops)
    inner = links.sources != OUTSIDE
    last = np.arange(size)
    np.maximum.at(last, links.sources[inner], links.targets[inner])
    return np.append(0, np.cumsum(1 - np.bincount(last, minlength=size)))
