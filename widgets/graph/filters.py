"""Which of a block's ops the graph leaves out."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import OWN_DOMAIN, Block, Op
from opstep.widgets.graph.links import OUTSIDE, Mask, links_of

_MEASURING = frozenset(["shape", "shape64", "size", "numel"])
_MADE_FROM_SIZES = frozenset(["constantofshape", "range", "arange", "fill_constant", "full", "full_with_tensor"])
_TAKING_SIZES = (
    "reshape",
    "expand",
    "slice",
    "tile",
    "pad",
    "resize",
    "upsample",
    "interp",
    "split",
    "squeeze",
    "topk",
    "reduce",
)


class Cone(NamedTuple):
    """An op with all that feeds it, or with all that follows it."""

    block: Block
    op: int
    side: Literal["feeds", "follows"]


class Lens(NamedTuple):
    without_shapes: bool = False
    cone: Cone | None = None

    def on(self, block: Block) -> "Lens":
        return self if self.cone and self.cone.block is block else Lens(self.without_shapes)

    def shown(self, block: Block) -> Mask:
        shown = ~_shape_arithmetic(block) if self.without_shapes else np.ones(len(block.ops), bool)
        if self.cone is not None:
            shown &= _reached(self.cone)
            shown[self.cone.op] = True
        return shown


def _neighbours(block: Block, forwards: bool) -> list[list[int]]:
    """Values cross between channel ops without an edge, so their order counts as one."""
    links = links_of(block)
    neighbours: list[list[int]] = [[] for _ in block.ops]
    edges = zip(links.sources.tolist(), links.targets.tolist(), strict=True)
    for source, target in (*edges, *pairwise(plan_of(block).effects)):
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
    plan = plan_of(block)
    found = np.zeros(len(block.ops), bool)
    sizes = set(block.weights)
    for index, op in enumerate(block.ops):
        derived = op.type.lower() in _MEASURING or all(name in sizes for name in op.inputs if name)
        found[index] = derived = derived and op.domain != OWN_DOMAIN and not op.blocks
        (sizes.update if derived else sizes.difference_update)(op.outputs)
    readers = _neighbours(block, forwards=True)
    for index in np.flatnonzero(found)[::-1].tolist():
        op = block.ops[index]
        found[index] = op.type.lower() in _MEASURING or (
            bool(readers[index])
            and set(plan.writes[index]).isdisjoint(block.outputs)
            and all(found[reader] or _takes_as_size(block.ops[reader], op.outputs) for reader in readers[index])
        )
    return found


def _takes_as_size(op: Op, names: tuple[str, ...]) -> bool:
    op_type = op.type.lower()
    if op_type in _MADE_FROM_SIZES:
        return True
    data = (
        [name for name, slot in zip(op.inputs, op.slots.inputs, strict=True) if slot.lower() in ("x", "input")]
        if op.slots
        else []
    )
    return any(word in op_type for word in _TAKING_SIZES) and set(names).isdisjoint(data or op.inputs[:1])
