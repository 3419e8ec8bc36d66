"""What the run has made of each node and edge of a picture. This is all that a step changes in the graph."""

from collections.abc import Iterable, Iterator

import numpy as np

from opstep.breakpoints import Breakpoint
from opstep.edits import Edit, OpEdit
from opstep.inspection import Inspector
from opstep.runtime.plan import plan_of
from opstep.runtime.state import DONE
from opstep.widgets.graph.picture import Edge, Picture
from opstep.widgets.text import dimensions, shortened
from opstep.widgets.views.base import Data
from opstep.widgets.workspace import Selection


class Look:
    def __init__(self, picture: Picture) -> None:
        self._picture, self._block, self._plan = picture, picture.block, plan_of(picture.block)
        self._sizes = self._count(np.ones(len(picture.owners), bool))
        self._breakpoint_nodes: dict[Breakpoint, list[str]] = {}

    def of(self, seen: Inspector, subject: Selection, chosen: Selection | None) -> Data:
        edges = self._picture.edges
        labels, written = zip(*(self._label(seen, edge) for edge in edges), strict=True) if edges else ((), ())
        return {
            **self._states(seen),
            "labels": list(labels),
            "written": list(written),
            "selected": next(self._nodes_of([subject.op.name]), None) if chosen and subject.op else None,
            "selectedEdges": self._carrying(subject.variable.name) if subject.variable else [],
            "lit": self._path(chosen),
            "breakpoints": self._breakpoints(seen),
            "badges": self._badges(seen),
        }

    def _count(self, ops: np.ndarray[tuple[int], np.dtype[np.bool]]) -> list[int]:
        """For each node, how many of these ops it shows."""
        size = len(self._picture.members)
        counts: list[int] = np.bincount(self._picture.owners[ops], minlength=size)[:size].tolist()
        return counts

    def _nodes(self, indices: Iterable[int]) -> Iterator[str]:
        return filter(None, map(self._picture.node_of, indices))

    def _nodes_of(self, names: Iterable[str]) -> Iterator[str]:
        return self._nodes(self._plan.indices[name] for name in names if name in self._plan.indices)

    def _states(self, seen: Inspector) -> Data:
        nodes, depth = self._picture.nodes[: len(self._sizes)], seen.depth_of(self._block)
        if depth is None:
            return {"states": ["waiting"] * len(nodes), "progress": {}}
        waiting = np.array(seen.frames[depth].waiting, int)
        done, ready = self._count(waiting == DONE), self._count(waiting == 0)
        notable = [seen.next_op(), *(frame.opener.op for frame in seen.frames if frame.opener), *seen.failed_ops()]
        special = {
            node: status
            for status in ("running", "next", "failed")
            for node in self._nodes_of(op.name for op in notable if op and seen.status(op) == status)
        }
        states = [
            special.get(node.id) or ("done" if finished == size else "ready" if able else "waiting")
            for node, finished, able, size in zip(nodes, done, ready, self._sizes, strict=True)
        ]
        progress = {node.id: round(done[i] / self._sizes[i], 3) for i, node in enumerate(nodes) if node.kind == "group"}
        return {"states": states, "progress": progress}

    def _label(self, seen: Inspector, edge: Edge) -> tuple[str, bool]:
        name = next(iter(edge.variables))
        owner = seen.owner(self._block, name)
        ref, declared = seen.ref_in(owner, name), owner.variables.get(name)
        if len(edge.variables) > 1:
            text = f"{len(edge.variables):,} values"
        elif ref is not None:
            text = str(ref) if ref.shape is None else dimensions(ref.shape)
        else:
            known = declared is not None and declared.kind == "tensor" and declared.shape is not None
            text = dimensions(declared.shape or ()) if declared and known else ""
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
            each: known[each] if each in known else list(set(self._nodes(seen.selected_by(each, self._block))))
            for each in seen.breakpoints
        }
        for each in sorted(self._breakpoint_nodes, key=lambda each: each.enabled):
            marked.update(dict.fromkeys(self._breakpoint_nodes[each], "on" if each.enabled else "off"))
        return marked

    def _badges(self, seen: Inspector) -> dict[str, str]:
        badges = dict.fromkeys(self._nodes_of(op.name for op in seen.non_finite_origins()), "NaN/Inf")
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
