"""Split, by a number of equal parts or by sections."""

from dataclasses import replace
from typing import Any

import numpy as np

from opstep.runtime.building.graph import Graph
from opstep.runtime.building.literals import as_int
from opstep.runtime.building.symbol import Symbol, variable_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import MAX_OPS


def split(graph: Graph, x: Symbol, num: Any, sections: Any, axis: int, name: str | None) -> list[Symbol]:
    if (num is None) == (sections is None):
        problem = "but got neither" if num is None else "not both"
        raise UsageError(f"split needs either num, for equal parts, or sections, for their sizes, {problem}.")
    if variable_of(x).kind != "tensor" or (x.shape is not None and not -len(x.shape) <= axis < len(x.shape)):
        raise UsageError(f'"{x.name}" is {variable_of(x)}, so it has no axis {axis} to split.')
    if x.shape is not None:
        axis %= len(x.shape)
    size = None if x.shape is None else x.shape[axis]
    length = size if isinstance(size, int) else None
    where = f'axis {axis} of "{x.name}", of size {length}'
    sizes = _sections(sections, length, where) if num is None else _equal_parts(as_int(num, "num"), length, where)
    types = [
        variable_of(x) if x.shape is None else replace(variable_of(x), shape=(*x.shape[:axis], n, *x.shape[axis + 1 :]))
        for n in sizes
    ]
    if graph.opset >= 13:
        given = sizes if None not in sizes else _at_run_time(graph, x, axis, sizes, equal=num is not None)
        return graph.add("Split", [x, given], {"axis": axis}, types, name=name)
    if None in sizes and num is None:
        raise UsageError(f"A section of -1 on an axis of open size needs opset 13, and this Builder has {graph.opset}.")
    return graph.add("Split", [x], {"axis": axis, "split": None if None in sizes else sizes}, types, name=name)


def _equal_parts(num: int, length: int | None, where: str) -> list[int | None]:
    if not 1 <= num <= MAX_OPS:
        raise UsageError(f"num must be at least 1 and at most {MAX_OPS:,}, not {num}.")
    if length is not None and length % num:
        raise UsageError(f"There are no {num} equal parts of {where}. Give their sizes as sections.")
    return [None if length is None else length // num] * num


def _sections(sections: Any, length: int | None, where: str) -> list[int | None]:
    sections = sections.tolist() if isinstance(sections, np.ndarray) else sections
    if not isinstance(sections, list | tuple) or not sections:
        raise UsageError(f"sections must be a list of sizes, not {sections!r}. For equal parts, give num.")
    sizes = [as_int(size, "A section") for size in sections]
    if min(sizes) < -1 or sizes.count(-1) > 1:
        raise UsageError(f"Sections must not be negative, but for one -1 that takes the rest, got {sizes}.")
    fixed = sum(size for size in sizes if size > 0)
    if length is not None and (fixed > length or (fixed < length and -1 not in sizes)):
        raise UsageError(f"The sections {sizes} add up to {fixed}, which does not fit {where}.")
    rest = None if length is None else length - fixed
    return [rest if size < 0 else size for size in sizes]


def _at_run_time(graph: Graph, x: Symbol, axis: int, sizes: list[int | None], *, equal: bool) -> Symbol:
    """Sizes are always given, because Split's own `num_outputs` would accept a last part that is shorter."""
    length = graph.op("Gather", graph.op("Shape", x), axis)
    if equal:
        return length / ([len(sizes)] * len(sizes))
    fixed = sum(size or 0 for size in sizes)
    return graph.op("Where", [size is None for size in sizes], length - fixed, [size or 0 for size in sizes])
