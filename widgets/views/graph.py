"""Which part of the program the graph shows, and getting that part laid out."""

from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from weakref import ref

from opstep.runtime.plan import plan_of
from opstep.runtime.program import Block, Op
from opstep.session import Session
from opstep.widgets.graph.drawing import drawing_of
from opstep.widgets.graph.folding import Folding, Group, tree_of
from opstep.widgets.graph.layout import Layout, column_layout, request_layout
from opstep.widgets.graph.picture import Picture
from opstep.widgets.graph.svg import to_svg
from opstep.widgets.text import shortened
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.look import Look
from opstep.widgets.workspace import Selection

_PATIENCE = 0.3
"""A layout that takes longer than this is drawn when it comes, and holds nothing else up."""

_GROUP_CRUMBS = 5
_serials = count(1)


@dataclass(eq=False)
class _Sheet:
    """One folding of one block, on its way to the page."""

    key: object
    picture: Picture
    layout: Future[Layout]

    @cached_property
    def drawing(self) -> Data:
        return {**drawing_of(self.picture, self.layout.result()), "serial": next(_serials)}

    @cached_property
    def look(self) -> Look:
        return Look(self.picture)


class GraphView(View):
    name = "graph"
    _block: Block | None = None
    _wanted: _Sheet | None = None
    _shown: _Sheet | None = None
    _moment: object = None
    _revealed: Selection | None = None
    _focus: int | None = None
    """The op to keep in sight."""
    _anchors: tuple[str, ...] = ()
    """Nodes or clusters that should stay where they are on the screen when the layout changes."""
    _attention = 0
    """Goes up to bring the focus back into sight."""

    def render(self) -> Data:
        vars(self.session)["_graph_view"] = ref(self)
        self._keep_up()
        sheet = self._sheet()
        if sheet is None:
            return {"crumbs": self._crumbs(), "remark": "Laying out…"}
        return {
            **self._look(sheet),
            "drawing": sheet.drawing["serial"],
            "crumbs": self._crumbs(),
            "remark": self._remark(sheet),
            "anchors": list(self._anchors),
            "attention": self._attention,
            "stable": sheet.drawing,
        }

    def svg(self, most: tuple[int, int] | None = None) -> str:
        self._keep_up()
        self._sheet()
        sheet = self._wanted
        assert sheet is not None
        late = wait([sheet.layout], 1).not_done
        drawing = drawing_of(sheet.picture, column_layout(sheet.picture)) if late else sheet.drawing
        caption = " › ".join(crumb["label"] for crumb in self._crumbs())
        return to_svg(drawing, self._look(sheet), f"{caption} · step {self.seen.position:,}", most)

    def on_pick(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                if id.startswith("o"):
                    self.workspace.selection = Selection(picture.block.ops[int(id[1:])])
                elif name := next(node.name for node in picture.nodes if node.id == id):
                    self.select_variable(picture.block, name, reveal=False)

    def on_pick_edge(self, id: int, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                self.select_variable(picture.block, next(iter(picture.edges[id].variables)), reveal=False)

    def on_toggle_breakpoint(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                self.toggle_breakpoint(picture.block.ops[int(id[1:])])

    def on_unfold(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if group := self._group(id, drawing):
                self._folding.unfold(group)
                self._focus, self._anchors = group.ops[0], (id,)

    def on_fold(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if group := self._group(id, drawing):
                self._folding.fold(group)
                self._focus, self._anchors = group.ops[0], (id,)

    def on_go(self, level: int, group: int) -> None:
        """Follow a breadcrumb: to a block around this one, or to one of this block's groups."""
        with self.seen.reading():
            chain = self.seen.chain(self._block or self.session.program.block)
            if level + 1 < len(chain) and (opener := chain[level + 1][0]):
                self._go_to(opener)
            elif group < len(groups := self._folding.tree.groups):
                self._folding.show_only(groups[group])
                self._anchors = ()
                self._attention += 1

    def on_overview(self) -> None:
        with self.seen.reading():
            self._folding.overview()
            self._anchors = ()
            self._attention += 1

    def on_follow(self) -> None:
        self._moment = None

    @cached_property
    def _foldings(self) -> dict[Block, Folding]:
        return {}

    @property
    def _folding(self) -> Folding:
        assert self._block is not None
        if self._block not in self._foldings:
            if len(self._foldings) >= 64:  # The blocks of ops that are defined by functions are made anew each time.
                self._foldings.clear()
            self._foldings[self._block] = Folding(tree_of(self._block))
        return self._foldings[self._block]

    def _look(self, sheet: _Sheet) -> Data:
        here = sheet.picture.block is self._block and self._focus is not None
        return {
            **sheet.look.of(self.seen, self.workspace.subject(self.seen), self.workspace.chosen(self.seen)),
            "focus": sheet.picture.node_of(self._focus or 0) if here else None,
        }

    def _picture(self, drawing: int) -> Picture | None:
        """A click on a drawing that has since been replaced means nothing."""
        return self._shown.picture if self._shown and self._shown.drawing["serial"] == drawing else None

    def _group(self, id: str, drawing: int) -> Group | None:
        picture = self._picture(drawing)
        return tree_of(picture.block).groups[int(id[1:])] if picture and picture.block is self._block else None

    def _keep_up(self) -> None:
        """Go to where the run has stopped, or to what was selected elsewhere. A run in progress unfolds nothing."""
        seen = self.seen
        if seen.running and self._block is not None:
            return
        frame, stop = seen.frames[-1], seen.stop
        op = next(iter(seen.failed_ops()), None) or stop.op or seen.last_op()
        if (moment := (seen.position, frame.block, op)) != self._moment:
            self._moment = moment
            if op is not None and (op.name in frame.plan.indices or stop.reason in ("watch", "error")):
                self._go_to(op)
            elif frame.block is not self._block:
                self._block, self._focus = frame.block, None
        chosen = self.workspace.chosen(seen)
        if chosen is not self._revealed and chosen is not None and chosen.reveal and chosen.op is not None:
            self._go_to(chosen.op)
        self._revealed = chosen

    def _go_to(self, op: Op) -> None:
        if (block := self.seen.block_of(op)) is None:
            return
        before = [f"o{self._focus}"] if block is self._block else []
        self._block, self._focus = block, plan_of(block).indices[op.name]
        groups = self._folding.tree.home[self._focus].path()
        self._anchors = (*before, *(f"g{group.id}" for group in reversed(groups)))
        self._folding.reveal(self._focus)
        self._attention += 1

    def _sheet(self) -> _Sheet | None:
        """The latest sheet that has its layout."""
        assert self._block is not None
        folding = self._folding
        key = self._block, folding.root, frozenset(folding.unfolded)
        if self._wanted is None or self._wanted.key != key:
            if self._wanted is not None:
                self._wanted.layout.cancel()
            picture = Picture(self._block, folding, [block for _, block in self.seen.chain(self._block)[:-1]])
            self._wanted = _Sheet(key, picture, request_layout(picture))
            if wait([self._wanted.layout], _PATIENCE).not_done:
                self._wanted.layout.add_done_callback(lambda _: self.draw_soon())
        if self._wanted.layout.done():
            self._shown = self._wanted
        return self._shown

    def _crumbs(self) -> list[Data]:
        """The blocks down to this one, then its groups down to the focus."""
        assert self._block is not None
        crumbs = []
        for level, (opener, block) in enumerate(self.seen.chain(self._block)):
            role = next((role for role, inner in opener.blocks.items() if inner is block), "") if opener else ""
            label = f"{opener.type} {role}".strip() if opener else self.session.program.name
            crumbs.append({"label": shortened(label, 60), "to": {"level": level, "group": 0}})
        folding = self._folding
        path = folding.root.path() if self._focus is None else folding.tree.home[self._focus].path()
        around = folding.root.path()
        groups = [group for group in path if group in folding.unfolded or group in around]
        groups = (groups if folding.root in groups else around)[1:]
        for group in groups[-_GROUP_CRUMBS:]:
            label = "…" if len(groups) > _GROUP_CRUMBS and group is groups[-_GROUP_CRUMBS] else group.label
            crumbs.append({"label": shortened(label, 60), "to": {"level": level, "group": group.id}})
        return crumbs

    def _remark(self, sheet: _Sheet) -> str:
        depth = self.seen.depth_of(sheet.picture.block)
        frame = None if depth is None else self.seen.frames[depth]
        remarks = {
            "Laying out…": sheet is not self._wanted,
            "This block is not running.": frame is None,
            "This block has finished.": frame is self.seen.frames[-1] and bool(depth) and not (frame and frame.ready),
            "Graphviz gave no layout, so this is a plain column.": "plain" in sheet.layout.result(),
            f"The {sheet.picture.omitted_edges:,} longest edges are not drawn.": sheet.picture.omitted_edges > 0,
        }
        return " ".join(remark for remark, holds in remarks.items() if holds)


def latest_view(session: Session) -> GraphView | None:
    """Of the session's graphs, the one that was drawn last."""
    view: GraphView | None = vars(session).get("_graph_view", lambda: None)()
    return view
