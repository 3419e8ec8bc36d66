"""A group for each call of a module that Python called many times, as it does a decoder for every token.

As one group, the module would have an edge to and from everything that lies between its calls.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import groupby
from operator import attrgetter

from opstep.runtime.ir.program import Block


def with_calls_apart(block: Block, modules: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Each op's module, in which a later call has its number, as in "decoder (2)".

    A module is called again if it was left, and is entered with an op of a type and a line that entered it before.
    Anything less may be an exporter's or autograd's order of the ops of one call.
    """
    ops = block.ops
    if not any(map(attrgetter("source"), ops)):
        return modules
    result: list[tuple[str, ...]] = []
    entries: defaultdict[tuple[str, ...], set[Hashable]] = defaultdict(set)
    repeats: Counter[tuple[str, ...]] = Counter()
    before: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    for module, run in groupby(modules):
        first, depth = ops[len(result)], _shared_depth(before, module)
        entry = module, first.type, first.source
        before, path = module, path[:depth]
        for name in module[depth:]:
            called = (*path, name)
            if first.source is not None and first.forward is None:
                repeats[called] += entry in entries[called]
                entries[called].add(entry)
            path = (*path, f"{name} ({repeats[called] + 1:,})") if repeats[called] else called
        result += [path for _ in run]
    return result


def _shared_depth(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    depth = min(len(first), len(second))
    while first[:depth] != second[:depth]:
        depth -= 1
    return depth
