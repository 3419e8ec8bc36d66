"""Every edge of a block, as arrays, so that folding a large one takes no loop over its ops."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, count, repeat
from typing import TypeAlias

import numpy as np

from opstep.inspection.own_ops import port_of
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Op

Indices: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.intp]]
Mask: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.bool]]

OUTSIDE = -1
"""In place of an op's index: the block's inputs and outputs, and the blocks around it."""


class Links:
    """Link i carries `names[variables[i]]` from the op `sources[i]` to the op `targets[i]`."""

    def __init__(self, block: Block) -> None:
        plan = plan_of(block)
        self.names, writers = _flat(plan.writes)
        used, targets = _flat(plan.uses)
        numbers = dict(zip(self.names, count()))
        variables = np.fromiter(map(numbers.get, used, repeat(-1)), np.intp, len(used))
        sources = np.append(writers, OUTSIDE)[variables]
        wanted = np.ones(len(used), bool)

        # Most names are written once, and are settled by now. These are the others.
        given = {*block.inputs, *block.weights}
        unusual = np.zeros(len(self.names) + 1, bool)
        unusual[[-1, *(numbers[name] for name in (*given, "") if name in numbers)]] = True
        if len(numbers) < len(self.names):
            unusual[[numbers[name] for number, name in enumerate(self.names) if numbers[name] != number]] = True
        for link in np.flatnonzero(unusual[variables]).tolist():
            name = used[link]
            if not name or (name in block.weights and name not in numbers):
                wanted[link] = False
                continue
            index = int(targets[link])
            own = plan.writers[name] if variables[link] >= 0 else ()
            earlier = bisect_left(own, index)
            inner = earlier or (own and name not in given)  # In an unsorted file the writer may come later.
            sources[link] = own[max(earlier - 1, 0)] if inner else OUTSIDE
            wanted[link] = not _is_port(block.ops[index], "feed") and (inner or name not in block.weights)
            if name not in numbers:
                numbers[name] = len(self.names)
                self.names.append(name)
            variables[link] = numbers[name]

        results = [numbers[name] for name in block.outputs if numbers.get(name, len(writers)) < len(writers)]
        leaving = np.array([n for n in results if not _is_port(block.ops[writers[n]], "fetch")], np.intp)
        self.sources = np.append(sources[wanted], writers[leaving])
        self.targets = np.append(targets[wanted], np.full(len(leaving), OUTSIDE))
        self.variables = np.append(variables[wanted], leaving)


def _flat(names_by_op: Sequence[tuple[str, ...]]) -> tuple[list[str], Indices]:
    """All the names in a row, and the op of each."""
    counts = np.fromiter(map(len, names_by_op), np.intp, len(names_by_op))
    return list(chain.from_iterable(names_by_op)), np.repeat(np.arange(len(counts)), counts)


def _is_port(op: Op, side: str) -> bool:
    port = port_of(op)
    return port is not None and port.side == side
