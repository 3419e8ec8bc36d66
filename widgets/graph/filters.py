"""Which of a block's ops the graph leaves out."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from opstep.inspection.links import OUTSIDE, Mask
from opstep.inspection.own_ops import is_own
from opstep.inspection.structure import structure_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.ops.semantics import semantics_of


class Cone(NamedTuple):
    """An op with all that feeds it, or with all that follows it."""

    block: Block
    op: int
    side: Literal["feeds", "follows"]


class Filter(NamedTuple):
    without_shapes: bool = False
    cone: Cone | None = None

    def on(self, block: Block) -> "Filter":
        return self if self.cone and self.cone.block is block else Filter(self.without_shapes)

    def shown(self, block: Block) -> Mask:
        shown = ~_shape_arithmetic(block) if self.without_shapes else np.ones(len(block.ops), bool)
        if self.cone is not None:
            shown &= _reached(self.cone)
            shown[self.cone.op] = True
        return shown


def _neighbours(block: Block, forwards: bool) -> list[list[int]]:
    """Values cross between channel ops without an edge, so their order counts as one."""
    links = structure_of(block).links
    neighbours: list[list[int]] = [[] for _ in block.ops]
    edges = zip(links.sources.tolist(), links.targets.tolist(), strict=True)
    for source, target in (*edges, *pairwise(structure_of(block).channel_ops)):
        if OUTSIDE not in (source, target):
            neighbours[source if forwards else target].append(target if forwards else source)
    return neighbours


def _reached(cone: Cone) -> Mask:
    neighbours = _neighbours(cone.block, cone.side == "follows")
    reached, pending = {cone.op}, [cone.op]
    while pending:
        new = set(neighbours[pending.pop()]) - reached
        reached |= new
        pending += new
    mask = np.zeros(len(neighbours), bool)
    mask[list(reached)] = True
    return mask


def _shape_arithmetic(block: Block) -> Mask:
    """The ops that compute from shapes and constants alone, and whose results serve only as sizes, axes or bounds."""
    structure = structure_of(block)
    measures = [semantics_of(op).measures is not None for op in block.ops]
    found = np.zeros(len(block.ops), bool)
    sizes = set(block.weights)
    for index, op in enumerate(block.ops):
        from_sizes = measures[index] or all(name in sizes for name in op.inputs if name)
        if from_sizes and not is_own(op) and not op.blocks:
            found[index] = True
            sizes.update(op.outputs)
        else:
            sizes.difference_update(op.outputs)
    readers = _neighbours(block, forwards=True)
    for index in np.flatnonzero(found)[::-1].tolist():
        op = block.ops[index]
        found[index] = measures[index] or (
            bool(readers[index])
            and set(structure.writes[index]).isdisjoint(block.outputs)
            and all(found[reader] or _takes_as_size(block.ops[reader], op.outputs) for reader in readers[index])
        )
    return found


def _takes_as_size(op: Op, names: tuple[str, ...]) -> bool:
    positions = {position for position, name in enumerate(op.inputs) if name in names}
    return bool(positions) and positions <= semantics_of(op).operands(op).steering()
