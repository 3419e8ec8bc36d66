"""What the run has made of each node and edge of a picture. This is all that a step changes in the graph."""

from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from opstep.analysis.findings import Finding
from opstep.control.breakpoints import BreakRule
from opstep.history.edits import Edit, OpEdit
from opstep.inspection import Inspector
from opstep.runtime.execution.state import Frame
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block, Op
from opstep.runtime.values.ref import Ref
from opstep.widgets.graph.findings import marks_of, path_of
from opstep.widgets.graph.links import Indices
from opstep.widgets.graph.picture import Edge, Picture
from opstep.widgets.graph.tally import Tally
from opstep.widgets.text import dimensions, shortened
from opstep.widgets.views.base import Data
from opstep.widgets.workspace import Selection, Workspace


class Look:
    def __init__(self, picture: Picture) -> None:
        self._picture, self._block, self._plan = picture, picture.block, plan_of(picture.block)
        size = len(picture.members)
        self._sizes: list[int] = np.bincount(picture.owners, minlength=size)[:size].tolist()
        self._tally = Tally(picture)
        self._names = [next(iter(edge.variables)) for edge in picture.edges]
        self._foreign = [name not in self._block.variables or name in self._block.weights for name in self._names]
        self._refs: list[Ref | None] | None = None
        self._labels, self._written = [""] * len(self._names), [False] * len(self._names)
        self._breakpoint_nodes: dict[BreakRule, list[str]] = {}
        self._marks: tuple[Sequence[Finding], Data] = (), {}
        self._trail: tuple[Finding | None, Data | None] = None, None

    def of(self, seen: Inspector, workspace: Workspace, finding: Finding | None) -> Data:
        """`finding` is the one whose path is lit."""
        subject, chosen = workspace.subject(seen), workspace.chosen(seen)
        frame = seen.frame_of(self._block)
        self._relabel(seen, frame)
        if self._marks[0] is not seen.findings:
            self._marks = seen.findings, marks_of(seen, self._picture)
        if self._trail[0] is not finding:
            self._trail = finding, path_of(seen, self._picture, finding) if finding else None
        marks = {} if workspace.findings_are_stale(seen) else self._marks[1]
        return {
            **self._states(seen, frame),
            "labels": self._labels.copy(),
            "written": self._written.copy(),
            "selected": next(self._nodes_of([subject.op.name]), None) if chosen and subject.op else None,
            "selectedEdges": self._carrying(subject.variable.name) if subject.variable else [],
            "paired": sorted(set(self._nodes(partners(self._block, subject.op)))),
            "lit": self._path(chosen) or self._trail[1],
            "findings": marks,
            "breakpoints": self._breakpoints(seen),
            "badges": self._badges(seen, workspace, marks),
        }

    def _nodes(self, indices: Iterable[int]) -> Iterator[str]:
        return filter(None, map(self._picture.node_of, indices))

    def _nodes_of(self, names: Iterable[str]) -> Iterator[str]:
        return self._nodes(self._plan.indices[name] for name in names if name in self._plan.indices)

    def _states(self, seen: Inspector, frame: Frame | None) -> Data:
        nodes = self._picture.nodes[: len(self._sizes)]
        if frame is None:
            return {"states": ["waiting"] * len(nodes), "progress": {}}
        self._tally.update(seen, frame)
        done, ready = self._tally.done[:-1].tolist(), self._tally.ready[:-1].tolist()
        notable = [seen.next_op(), *(frame.opener.op for frame in seen.frames if frame.opener), *seen.failed_ops()]
        special = {
            node: status
            for status in ("running", "next", "failed")
            for node in self._nodes_of(op.name for op in notable if op and seen.status(op) == status)
        }
        around = (seen.index_around(blocked.op, self._block) for blocked in seen.traffic.blocked.values())
        blocked = self._nodes(index for index in around if index is not None)
        special = dict.fromkeys(blocked, "blocked") | special
        states = [
            special.get(node.id) or ("done" if finished == size else "ready" if able else "waiting")
            for node, finished, able, size in zip(nodes, done, ready, self._sizes, strict=True)
        ]
        progress = {node.id: round(done[i] / self._sizes[i], 3) for i, node in enumerate(nodes) if node.kind == "group"}
        return {"states": states, "progress": progress}

    def _relabel(self, seen: Inspector, frame: Frame | None) -> None:
        """Only the edges whose value has changed, and those whose value the frame does not hold."""
        before, self._refs = self._refs, list(map((frame.refs if frame else {}).get, self._names))
        for index, ref in enumerate(self._refs):
            if before is None or ref is not before[index] or self._foreign[index]:
                self._labels[index], self._written[index] = self._label(seen, self._picture.edges[index])

    def _label(self, seen: Inspector, edge: Edge) -> tuple[str, bool]:
        name = next(iter(edge.variables))
        owner = seen.owner(self._block, name)
        ref, declared = seen.ref_in(owner, name), owner.variables.get(name)
        if len(edge.variables) > 1:
            text = f"{len(edge.variables):,} values"
        elif declared is not None and declared.kind == "channel":
            text = name
        elif declared is not None and declared.kind == "tuple":
            text = f"tuple of {len(declared.items):,}"
        elif ref is not None:
            text = str(ref) if ref.shape is None else dimensions(ref.shape)
        else:
            known = declared is not None and declared.kind == "tensor" and declared.shape is not None
            text = dimensions(declared.shape or ()) if declared and known else ""
            text = text if text.strip("?×") else ""
        return shortened(text, 28), ref is not None

    def _carrying(self, name: str) -> list[int]:
        return [index for index, edge in enumerate(self._picture.edges) if name in edge.variables]

    def _path(self, chosen: Selection | None) -> Data | None:
        """From a feed op to the ops that read its variable, or to a fetch op from the op that writes it."""
        if chosen is None or chosen.port is None or chosen.op is None or chosen.op.name not in self._plan.indices:
            return None
        (own,) = [*self._nodes_of([chosen.op.name])] or [""]
        name = chosen.op.outputs[0] if chosen.port[0] == "feed" else chosen.op.inputs[0]
        edges = {i: self._picture.edges[i] for i in self._carrying(name)}
        edges = {i: edge for i, edge in edges.items() if own in (edge.source, edge.target)}
        ends = {end for edge in edges.values() for end in (edge.source, edge.target)}
        return {"nodes": sorted({own, *ends}), "edges": list(edges)}

    def _breakpoints(self, seen: Inspector) -> dict[str, str]:
        known, marked = self._breakpoint_nodes, {}
        self._breakpoint_nodes = {
            each: known[each] if each in known else self._nodes_selected(seen, each) for each in seen.breakpoints
        }
        for each in sorted(self._breakpoint_nodes, key=lambda each: each.enabled):
            marked.update(dict.fromkeys(self._breakpoint_nodes[each], "on" if each.enabled else "off"))
        return marked

    def _nodes_selected(self, seen: Inspector, breakpoint: BreakRule) -> list[str]:
        selected: WeakKeyDictionary[BreakRule, Indices] = vars(self._block).setdefault("selected", WeakKeyDictionary())
        if breakpoint not in selected:
            selected[breakpoint] = np.array(seen.selected_by(breakpoint, self._block), np.intp)
        owners = np.unique(self._picture.owners[selected[breakpoint]]).tolist()
        return [self._picture.nodes[owner].id for owner in owners if owner < len(self._sizes)]

    def _badges(self, seen: Inspector, workspace: Workspace, marks: Data) -> dict[str, str]:
        origins = self._nodes_of(op.name for op in workspace.marks.non_finite_origins(seen))
        badges = {node: "NaN/Inf" for node in origins if node not in marks}
        for edit in seen.edits:
            if edit.position > seen.position:
                continue
            for node in self._edited_nodes(seen, edit):
                badges[node] = "NaN/Inf, edited" if badges.get(node, "").startswith("NaN") else "edited"
        return badges

    def _edited_nodes(self, seen: Inspector, edit: Edit) -> Iterable[str]:
        """An edited variable shows where it comes from, and an edited weight on the ops that hold it."""
        if isinstance(edit, OpEdit):
            return self._nodes_of([edit.name])
        name = edit.after.name
        if seen.ref_in(seen.owner(self._block, name), name) is not edit.after:  # As in a later iteration.
            return ()
        if writers := self._plan.writers.get(edit.name):
            return self._nodes(writers)
        ports = [node.id for node in self._picture.nodes if node.kind == "port" and node.name == name]
        return ports or self._nodes(self._plan.readers.get(name, ()))


def partners(block: Block, op: Op | None) -> list[int]:
    """A gradient op's forward op, or a forward op's gradient ops."""
    if op is None:
        return []
    if op.forward is not None:
        index = plan_of(block).indices.get(op.forward)
        return [] if index is None else [index]
    gradients: dict[str, list[int]] | None = vars(block).get("gradients")
    if gradients is None:
        gradients = vars(block)["gradients"] = {}
        for index, other in enumerate(block.ops):
            if other.forward is not None:
                gradients.setdefault(other.forward, []).append(index)
    return gradients.get(op.name, [])
