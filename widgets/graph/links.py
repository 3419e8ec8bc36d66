"""Every edge of a block, as arrays, so that folding a large one takes no loop over its ops."""

from bisect import bisect_left
from typing import TypeAlias

import numpy as np

from opstep.runtime.plan import plan_of
from opstep.runtime.program import OWN_DOMAIN, Block, Op

Indices: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.intp]]
Mask: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.bool]]

OUTSIDE = -1
"""In place of an op's index: the block's inputs and outputs, and the blocks around it."""


class Links:
    """Link i carries `names[variables[i]]` from the op `sources[i]` to the op `targets[i]`."""

    def __init__(self, block: Block) -> None:
        plan = plan_of(block)
        given = {*block.inputs, *block.weights}
        numbers: dict[str, int] = {}
        table: list[int] = []
        for index, uses in enumerate(plan.uses):
            for name in () if is_port(block.ops[index], "feed") else uses:
                writers = plan.writers.get(name, ())
                earlier = bisect_left(writers, index)
                if earlier or (writers and name not in given):  # In an unsorted file the writer may come later.
                    source = writers[max(earlier - 1, 0)]
                    table += source, index, numbers.setdefault(name, len(numbers))
                elif name and name not in block.weights:
                    table += OUTSIDE, index, numbers.setdefault(name, len(numbers))
        for name in block.outputs:
            for source in plan.writers.get(name, ())[-1:]:
                if not is_port(block.ops[source], "fetch"):
                    table += source, OUTSIDE, numbers.setdefault(name, len(numbers))
        self.names = list(numbers)
        self.sources, self.targets, self.variables = np.array(table, np.intp).reshape(-1, 3).T.copy()


def links_of(block: Block) -> Links:
    links: Links | None = vars(block).get("links")
    if links is None:
        links = vars(block)["links"] = Links(block)
    return links


def is_port(op: Op, op_type: str) -> bool:
    return op.type == op_type and op.domain == OWN_DOMAIN
