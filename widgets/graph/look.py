"""What the run has made of each node and edge of a picture. This is all that a step changes in the graph."""

from collections.abc import Iterable, Iterator

import numpy as np

from opstep import Breakpoint
from opstep.analysis.findings import Finding
from opstep.inspection import Inspector
from opstep.inspection.binding import Binding
from opstep.inspection.frames import Viewpoint
from opstep.inspection.links import Indices
from opstep.inspection.results import Stored
from opstep.inspection.steps import EditRecord
from opstep.inspection.structure import structure_of
from opstep.inspection.tally import Tally
from opstep.widgets.graph.findings import comparison_marks, marks_of, path_of
from opstep.widgets.graph.picture import Edge, Picture
from opstep.widgets.text import dimensions, shortened
from opstep.widgets.views.base import Data
from opstep.widgets.workspace import Selection, Workspace, last_exit


class Look:
    def __init__(self, picture: Picture) -> None:
        self._picture, self._block, self._structure = picture, picture.block, structure_of(picture.block)
        size = len(picture.members)
        self._sizes: list[int] = np.bincount(picture.owners, minlength=size)[:size].tolist()
        self._tally = Tally(picture.owners, size + 1)
        self._names = [next(iter(edge.variables)) for edge in picture.edges]
        self._foreign = [name not in self._block.variables or name in self._block.weights for name in self._names]
        self._bindings: list[Binding | None] | None = None
        self._labels, self._written = [""] * len(self._names), [False] * len(self._names)
        self._breakpoint_nodes: dict[Breakpoint, list[str]] = {}
        self._marks: tuple[Stored | None, Data] = None, {}
        self._compared: tuple[Stored | None, dict[str, str]] = None, {}
        self.exit: int | None = None
        """That of the finished run of the block that was drawn last, if one was."""
        self._trail: tuple[Finding | None, Data | None] = None, None

    def of(self, seen: Inspector, workspace: Workspace, finding: Finding | None) -> Data:
        """`finding` is the one whose path is lit."""
        subject, chosen = workspace.subject(seen), workspace.chosen(seen)
        result = workspace.result(seen)
        self.exit = self._exit_to_show(seen, subject)
        seen = seen.viewing(Viewpoint(exit=self.exit))
        self._relabel(seen)
        if self._marks[0] is not result:
            self._marks = result, marks_of(seen, self._picture, result.findings if result else ())
        if self._trail[0] is not finding:
            self._trail = finding, path_of(seen, self._picture, finding) if finding else None
        marks = self._marks[1] if result and seen.is_current(result) else {}
        return {
            **self._states(seen),
            "labels": self._labels.copy(),
            "written": self._written.copy(),
            "selected": next(self._nodes_of([subject.op.name]), None) if chosen and subject.op else None,
            "selectedEdges": self._carrying(subject.variable.name) if subject.variable else [],
            "paired": sorted(set(self._nodes(self._structure.partners(subject.op)))) if subject.op else [],
            "lit": self._path(chosen) or self._trail[1],
            "findings": marks,
            "compared": self._comparison_marks(seen),
            "breakpoints": self._breakpoints(seen),
            "badges": self._badges(seen, workspace, marks),
        }

    def _comparison_marks(self, seen: Inspector) -> dict[str, str]:
        stored = seen.comparison
        if stored is None or not seen.is_current(stored):
            return {}
        if self._compared[0] is not stored:
            self._compared = stored, comparison_marks(seen, self._picture, stored)
        return self._compared[1]

    def _exit_to_show(self, seen: Inspector, subject: Selection) -> int | None:
        """The run that the inspector shows if that is one of this block, else the open one, else the last."""
        if subject.exit is not None and (run := seen.blocks.left_at(subject.exit)) and run.block is self._block:
            return subject.exit
        return last_exit(seen, self._block)

    def _nodes(self, indices: Iterable[int]) -> Iterator[str]:
        return filter(None, map(self._picture.node_of, indices))

    def _nodes_of(self, names: Iterable[str]) -> Iterator[str]:
        return self._nodes(self._structure.indices[name] for name in names if name in self._structure.indices)

    def _states(self, seen: Inspector) -> Data:
        nodes = self._picture.nodes[: len(self._sizes)]
        if not seen.blocks.count_into(self._tally, self._block):
            return {"states": ["waiting"] * len(nodes), "progress": {}}
        done, ready = self._tally.done[:-1].tolist(), self._tally.ready[:-1].tolist()
        notable = [seen.ops.next(), *(block.opener for block in seen.blocks.open()), *seen.ops.failed()]
        special = {
            node: status
            for status in ("running", "next", "failed")
            for node in self._nodes_of(op.name for op in notable if op and seen.ops.status(op) == status)
        }
        around = (seen.blocks.index_around(op, self._block) for op in seen.tasks.blocked_ops())
        blocked = self._nodes(index for index in around if index is not None)
        special = dict.fromkeys(blocked, "blocked") | special
        states = [
            special.get(node.id) or ("done" if finished == size else "ready" if able else "waiting")
            for node, finished, able, size in zip(nodes, done, ready, self._sizes, strict=True)
        ]
        progress = {node.id: round(done[i] / self._sizes[i], 3) for i, node in enumerate(nodes) if node.kind == "group"}
        return {"states": states, "progress": progress}

    def _relabel(self, seen: Inspector) -> None:
        """Only the edges whose value has changed, and those whose value comes from outside the block."""
        before, self._bindings = self._bindings, seen.values.written_in(self._block, self._names)
        for index, binding in enumerate(self._bindings):
            if before is None or binding != before[index] or self._foreign[index]:
                self._labels[index], self._written[index] = self._label(seen, self._picture.edges[index])

    def _label(self, seen: Inspector, edge: Edge) -> tuple[str, bool]:
        name = next(iter(edge.variables))
        owner = seen.blocks.owner(self._block, name)
        binding, declared = seen.values.in_block(owner, name), owner.variables.get(name)
        if len(edge.variables) > 1:
            text = f"{len(edge.variables):,} values"
        elif declared is not None and declared.kind == "channel":
            text = name
        elif declared is not None and declared.kind == "tuple":
            text = f"tuple of {len(declared.items):,}"
        elif binding is not None:
            text = str(binding) if binding.shape is None else dimensions(binding.shape)
        else:
            known = declared is not None and declared.kind == "tensor" and declared.shape is not None
            text = dimensions(declared.shape or ()) if declared and known else ""
            text = text if text.strip("?×") else ""
        return shortened(text, 28), binding is not None

    def _carrying(self, name: str) -> list[int]:
        return [index for index, edge in enumerate(self._picture.edges) if name in edge.variables]

    def _path(self, chosen: Selection | None) -> Data | None:
        """From a feed op to the ops that read its variable, or to a fetch op from the op that writes it."""
        if chosen is None or chosen.port is None or chosen.op is None or chosen.op.name not in self._structure.indices:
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
            each: known[each] if each in known else self._nodes_holding(ops)
            for each, ops in seen.breakpoints.in_block(self._block)
        }
        for each in sorted(self._breakpoint_nodes, key=lambda each: each.enabled):
            marked.update(dict.fromkeys(self._breakpoint_nodes[each], "on" if each.enabled else "off"))
        return marked

    def _nodes_holding(self, ops: Indices) -> list[str]:
        owners = np.unique(self._picture.owners[ops]).tolist()
        return [self._picture.nodes[owner].id for owner in owners if owner < len(self._sizes)]

    def _badges(self, seen: Inspector, workspace: Workspace, marks: Data) -> dict[str, str]:
        origins = self._nodes_of(op.name for op in workspace.marks.non_finite_origins(seen))
        badges = {node: "NaN/Inf" for node in origins if node not in marks}
        for edit in seen.steps.edits():
            if edit.position > seen.position:
                continue
            for node in self._edited_nodes(seen, edit):
                badges[node] = "NaN/Inf, edited" if badges.get(node, "").startswith("NaN") else "edited"
        return badges

    def _edited_nodes(self, seen: Inspector, edit: EditRecord) -> Iterable[str]:
        """An edited variable shows where it comes from, and an edited weight on the ops that hold it."""
        if edit.value is None:
            return self._nodes_of([edit.name])
        name = edit.value.name
        if seen.values.in_block(seen.blocks.owner(self._block, name), name) != edit.value:  # As in a later iteration.
            return ()
        if writers := self._structure.writers(edit.name):
            return self._nodes(writers)
        ports = [node.id for node in self._picture.nodes if node.kind == "port" and node.name == name]
        return ports or self._nodes(self._structure.readers(name))
