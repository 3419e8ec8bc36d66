"""A module for the ops that have lost theirs, as those do that an exporter's optimiser makes."""

from collections import defaultdict

import numpy as np

from opstep.runtime.program import OWN_DOMAIN, Block
from opstep.widgets.graph.links import OUTSIDE, links_of


def modules_of(block: Block) -> list[tuple[str, ...]]:
    """Each op's module. Ops that say nothing of where they come from get the one that holds all their neighbours."""
    modules = [op.module for op in block.ops]
    if not any(modules):
        return modules
    strays = [not (op.module or op.source or "/" in op.name or op.domain == OWN_DOMAIN) for op in block.ops]
    if not any(strays):
        return modules
    from scipy.sparse import coo_array, csgraph  # It is slow to import, and most models do without.

    links, is_stray = links_of(block), np.array([*strays, False])  # The last is OUTSIDE.
    near, far = np.append(links.sources, links.targets), np.append(links.targets, links.sources)
    joined, border = is_stray[near] & is_stray[far], is_stray[near] & ~is_stray[far]
    edges = coo_array((np.ones(joined.sum()), (near[joined], far[joined])), shape=(len(strays), len(strays)))
    clusters = csgraph.connected_components(edges)[1].tolist()
    around = defaultdict(set)
    for stray, neighbour in zip(near[border].tolist(), far[border].tolist(), strict=True):
        around[clusters[stray]].add(() if neighbour == OUTSIDE else modules[neighbour])
    homes = {cluster: _shared_start(min(paths), max(paths)) for cluster, paths in around.items()}
    return [homes.get(cluster, module) for cluster, module in zip(clusters, modules, strict=True)]


def _shared_start(first: tuple[str, ...], last: tuple[str, ...]) -> tuple[str, ...]:
    return first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
