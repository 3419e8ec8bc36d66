"""Where an analysis's findings lie in a picture."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.results import Stored
from opstep.inspection.structure import structure_of
from opstep.widgets.graph.picture import Picture
from opstep.widgets.text import shortened

_WORST_FIRST = ("fault", "warning", "note")
_SIGNS = {"fault": "✕", "warning": "▲", "note": "●"}


def marks_of(seen: Inspector, picture: Picture, all_findings: Sequence[Finding]) -> dict[str, dict[str, str]]:
    """For each node, the worst finding in it: a module, a loop and a branch stand for the ops inside."""
    found: dict[str, list[Finding]] = defaultdict(list)
    for finding in all_findings:
        index = seen.blocks.index_around(finding.op, picture.block) if finding.op else None
        if index is not None and (node := picture.node_of(index)):
            found[node].append(finding)
    marks = {}
    for node, findings in found.items():
        worst = min(findings, key=lambda finding: _WORST_FIRST.index(finding.severity))
        badge = f"{_SIGNS[worst.severity]} {worst.kind}" + (f" +{len(findings) - 1:,}" if findings[1:] else "")
        marks[node] = {"severity": worst.severity, "badge": badge, "message": shortened(worst.message, 600)}
    return marks


def comparison_marks(seen: Inspector, picture: Picture, stored: Stored) -> dict[str, str]:
    """The nodes that hold a suspect, and the ops that have no counterpart in the reference."""
    ops = (
        (node, member) for node, member in zip(picture.nodes, picture.members, strict=False) if isinstance(member, int)
    )
    marks = {node.id: "unpaired" for node, index in ops if picture.block.ops[index].name in stored.unpaired}
    for suspect in stored.result.suspects:
        index = seen.blocks.index_around(suspect, picture.block)
        if index is not None and (id := picture.node_of(index)):
            marks[id] = "suspect"
    return marks


def path_of(seen: Inspector, picture: Picture, finding: Finding) -> dict[str, Any] | None:
    """The nodes that a finding travels through, and the edges from each to the next. None if it is elsewhere."""
    structure = structure_of(picture.block)
    indices = [index for op in finding.path if (index := seen.blocks.index_around(op, picture.block)) is not None]
    nodes = set(filter(None, map(picture.node_of, indices)))
    if not nodes:
        return None
    carried: dict[tuple[str | None, str | None], set[str]] = defaultdict(set)
    for source, target in pairwise(indices):
        carried[picture.node_of(source), picture.node_of(target)].update(
            {*structure.writes[source]} & {*structure.uses[target]}
        )
    ports = {node.id for node in picture.nodes if node.kind == "port"}
    edges = []
    for index, edge in enumerate(picture.edges):
        start, end = (None if id in ports else id for id in (edge.source, edge.target))
        if not edge.variables.keys().isdisjoint(carried[start, end]):
            edges.append(index)
            nodes |= {edge.source, edge.target}
    return {"nodes": sorted(nodes), "edges": edges}
