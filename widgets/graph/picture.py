"""The boxes and arrows that show a folding, before they have places."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from opstep.inspection.own_ops import capacity_of, port_of
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import ModelError
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.dialect import roles_of
from opstep.runtime.values.tensor import Tensor
from opstep.widgets.graph.families import family_of
from opstep.widgets.graph.folding import Folding, Group, Tree
from opstep.widgets.text import counted, dimensions, number, shortened

MAX_PORTS = 10
MAX_EDGES = 400
_MAX_ROWS = 4
_HEAD, _ROW = 26, 16


@dataclass
class Node:
    id: str
    """"o" and an op's index, "g" and a group's id, or "i" or "x" and a number for a way in or out of the view."""
    kind: str
    title: str
    name: str
    rows: list[tuple[str, str]] = field(default_factory=list)
    family: str = ""

    @property
    def size(self) -> tuple[int, int]:
        """Room for the text in a typical font. The browser shortens what does not fit."""
        title = 7.2 * len(self.title) + (64 if self.kind == "group" else 42)
        width = max([title, *(5.8 * (len(left) + len(right)) + 28 for left, right in self.rows)])
        return round(min(max(width, 76), 230)), _HEAD + _ROW * len(self.rows) + (6 if self.rows else 0)


@dataclass
class Edge:
    source: str
    target: str
    variables: dict[str, None]

    @property
    def name(self) -> str:
        return shortened(", ".join(islice(self.variables, 150)), 300)


@dataclass
class Cluster:
    id: str
    title: str
    members: list[Cluster | Node]


class Picture:
    def __init__(self, block: Block, folding: Folding, around: Sequence[Block] = ()) -> None:
        """`around` are the blocks that this one is in, outermost first. Their weights, too, sit inside the ops."""
        self.block, self.tree = block, folding.tree
        self._weights = dict(block.weights)
        for name in structure_of(block).captures if around else ():
            owner = next((outer for outer in reversed(around) if name in outer.variables), block)
            if name in owner.weights:
                self._weights[name] = owner.weights[name]
        self.nodes: list[Node] = []
        self.owners = np.full(len(block.ops), len(folding.nodes()))
        """For each op, the index of the node that shows it, or `len(self.members)` if it is out of sight."""
        self.members: list[Group | int] = []
        self.top = self._cluster(folding, folding.root)
        edges = self._edges()
        self.edges = self._shortest(edges)
        self.omitted_edges = len(edges) - len(self.edges)

    def node_of(self, index: int) -> str | None:
        owner = int(self.owners[index])
        return self.nodes[owner].id if owner < len(self.members) else None

    def _cluster(self, folding: Folding, group: Group) -> Cluster:
        members: list[Cluster | Node] = []
        for child in group.children:
            if isinstance(child, Group) and child in folding.unfolded:
                members.append(self._cluster(folding, child))
                continue
            self.owners[child.indices if isinstance(child, Group) else child] = len(self.nodes)
            node = (
                _group_node(self.tree, child)
                if isinstance(child, Group)
                else _op_node(self.block, child, self._weights)
            )
            self.nodes.append(node)
            self.members.append(child)
            members.append(node)
        return Cluster(f"g{group.id}", shortened(group.label, 40), members)

    def _edges(self) -> list[Edge]:
        ids = [node.id for node in self.nodes] + [""]
        edges: dict[tuple[str, str], Edge] = {}
        ports: dict[str, dict[str, Node]] = {"i": {}, "x": {}}

        def port(side: str, name: str) -> str:
            known = ports[side]
            if name not in known and len(known) >= MAX_PORTS - 1:
                name = ""
            if name not in known:
                title = shortened(name, 26, keep="end") or "others"
                known[name] = Node(f"{side}{len(known)}", "port", title, name)
            return known[name].id

        for start, end, name in self._between_nodes():
            if ids[start] or name not in self._weights:
                ends = ids[start] or port("i", name), ids[end] or port("x", name)
                if ends not in edges:
                    edges[ends] = Edge(*ends, {})
                edges[ends].variables[name] = None
        self.top.members = [*ports["i"].values(), *self.top.members, *ports["x"].values()]
        self.nodes += [*ports["i"].values(), *ports["x"].values()]
        return list(edges.values())

    def _between_nodes(self) -> list[tuple[int, int, str]]:
        """Each variable once for each pair of owners that it passes between. Hidden ops have no edges."""
        links, size = structure_of(self.block).links, len(self.members) + 1
        owners, shown = np.append(self.owners, size - 1), np.append(self.tree.shown, True)  # The last is OUTSIDE.
        starts, ends = owners[links.sources], owners[links.targets]
        crossing = np.flatnonzero((starts != ends) & shown[links.sources] & shown[links.targets])
        keys = (links.variables[crossing] * size + starts[crossing]) * size + ends[crossing]
        first = crossing[np.sort(np.unique(keys, return_index=True)[1])]
        names = (links.names[variable] for variable in links.variables[first].tolist())
        return list(zip(starts[first].tolist(), ends[first].tolist(), names, strict=True))

    def _shortest(self, edges: list[Edge]) -> list[Edge]:
        """Layout time grows quickly with the number of long edges."""
        if len(edges) <= MAX_EDGES:
            return edges
        order = {node.id: index for index, node in enumerate(self.nodes)}
        return sorted(edges, key=lambda edge: abs(order[edge.source] - order[edge.target]))[:MAX_EDGES]


def _op_node(block: Block, index: int, weights: Mapping[str, Tensor]) -> Node:
    op = block.ops[index]
    if port := port_of(op):
        rows = [(shortened(port.variable, 26), f"col {port.col}")]
        if layout := structure_of(block).layout(port.variable):
            rows.append(("layout", layout))
    elif (capacity := capacity_of(op)) is not None:
        rows = [(shortened(op.name, 18), f"capacity {capacity:,}")]
    else:
        rows = _weight_rows(op, weights) + [
            (shortened(role, 20), counted(len(inner.ops), "op")) for role, inner in list(op.blocks.items())[:_MAX_ROWS]
        ]
    return Node(f"o{index}", "op", shortened(op.type, 28), op.name, rows, family_of(op))


def _weight_rows(op: Op, weights: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    held = [(slot, name) for slot, name in enumerate(op.inputs) if name in weights]
    rows = [(_weight_label(op, slot), _weight_text(weights[name])) for slot, name in held[:_MAX_ROWS]]
    return rows if len(held) <= _MAX_ROWS else [*rows[:-1], (f"and {len(held) - _MAX_ROWS + 1:,} more", "")]


def _weight_label(op: Op, slot: int) -> str:
    """The last word of a name such as "layer.0.bias", or the weight's role. An exporter's own names say less."""
    role, (path, _, word) = roles_of(op).inputs[slot], op.inputs[slot].rpartition(".")
    telling = len(word) <= 12 and word.replace("_", "").isalpha() and (path or len(role) < 2)
    return word if telling else shortened(role, 12) or f"in {slot}"


def _weight_text(weight: Tensor) -> str:
    if not 0 < weight.size <= 4 or len(weight.shape) > 1 or weight.dtype.kind not in "biuf":
        return dimensions(weight.shape)
    try:
        values = ", ".join(number(value, 4) for value in weight.numpy().ravel().tolist())
    except ModelError:  # The weight is missing, which the notes say.
        return dimensions(weight.shape)
    return shortened(f"= [{values}]" if weight.shape else f"= {values}", 24)


def _group_node(tree: Tree, group: Group) -> Node:
    kinds = shortened(", ".join(tree.commonest_types(group)), 20) if group.is_slice else ""
    name = "/".join(member.label for member in group.path()[1:])
    return Node(f"g{group.id}", "group", shortened(group.label, 28), name, [(counted(len(group.ops), "op"), kinds)])
