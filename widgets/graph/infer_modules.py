"""A module for the ops that have lost theirs, as those do that an exporter's optimiser makes."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from opstep.inspection.links import OUTSIDE
from opstep.inspection.structure import structure_of
from opstep.runtime.ir.program import Block


def modules_of(block: Block) -> list[tuple[str, ...]]:
    """Each op's module. Ops that say nothing of where they come from get the one that holds all their neighbours."""
    modules = [op.module for op in block.ops]
    if not any(modules):
        return modules
    homeless = [not (op.module or op.source or "/" in op.name) for op in block.ops]
    for index in structure_of(block).own_ops:
        homeless[index] = False
    if not any(homeless):
        return modules
    links, is_homeless = structure_of(block).links, np.array([*homeless, False])  # The last is OUTSIDE.
    near, far = np.append(links.sources, links.targets), np.append(links.targets, links.sources)
    neighbours = defaultdict(list)
    for index, other in zip(near[is_homeless[near]].tolist(), far[is_homeless[near]].tolist(), strict=True):
        neighbours[index].append(other)
    while neighbours:
        cluster, around = [], set()
        pending = [neighbours.popitem()]
        for index, others in pending:
            cluster.append(index)
            for other in others:
                if other == OUTSIDE or not homeless[other]:
                    around.add(() if other == OUTSIDE else modules[other])
                elif other in neighbours:
                    pending.append((other, neighbours.pop(other)))
        home = shared_module(around)
        for index in cluster:
            modules[index] = home
    return modules


def shared_module(modules: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """The innermost module that holds all of these."""
    ordered = sorted(modules) or [()]
    first, last = ordered[0], ordered[-1]
    return first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
