"""A module for the ops that have lost theirs, as those do that an exporter's optimiser makes."""

from collections import defaultdict

import numpy as np

from opstep.runtime.ir.program import OWN_DOMAIN, Block
from opstep.widgets.graph.links import OUTSIDE, links_of


def modules_of(block: Block) -> list[tuple[str, ...]]:
    """Each op's module. Ops that say nothing of where they come from get the one that holds all their neighbours."""
    modules = [op.module for op in block.ops]
    if not any(modules):
        return modules
    strays = [not (op.module or op.source or "/" in op.name or op.domain == OWN_DOMAIN) for op in block.ops]
    if not any(strays):
        return modules
    links, is_stray = links_of(block), np.array([*strays, False])  # The last is OUTSIDE.
    near, far = np.append(links.sources, links.targets), np.append(links.targets, links.sources)
    neighbours = defaultdict(list)
    for stray, other in zip(near[is_stray[near]].tolist(), far[is_stray[near]].tolist(), strict=True):
        neighbours[stray].append(other)
    while neighbours:
        cluster, around = [], set()
        pending = [neighbours.popitem()]
        for stray, others in pending:
            cluster.append(stray)
            for other in others:
                if other == OUTSIDE or not strays[other]:
                    around.add(() if other == OUTSIDE else modules[other])
                elif other in neighbours:
                    pending.append((other, neighbours.pop(other)))
        home = _shared_start(min(around, default=()), max(around, default=()))
        for stray in cluster:
            modules[stray] = home
    return modules


def _shared_start(first: tuple[str, ...], last: tuple[str, ...]) -> tuple[str, ...]:
    return first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
