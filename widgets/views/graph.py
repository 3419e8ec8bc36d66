"""Which part of the program the graph shows, and getting that part laid out."""

from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Literal
from weakref import ref

from opstep.analysis.findings import Finding
from opstep.inspection.blocks import BlockRun
from opstep.inspection.structure import structure_of
from opstep.runtime.collector import collector_paused
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Block, Op
from opstep.session import Session
from opstep.widgets.graph.dot import to_labelled_dot
from opstep.widgets.graph.drawing import drawing_of
from opstep.widgets.graph.filters import Cone, Filter
from opstep.widgets.graph.folding import Folding, Group, Tree, tree_of
from opstep.widgets.graph.heat import MEASURES, Heat
from opstep.widgets.graph.layout import Layout, column_layout, request_layout
from opstep.widgets.graph.look import Look
from opstep.widgets.graph.picture import Picture
from opstep.widgets.graph.svg import to_svg
from opstep.widgets.text import block_label, shortened
from opstep.widgets.views.base import Data, View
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
    _held: int | None = None
    """The attention at the last fold or unfold. Until that goes up, what the user clicked stays under the pointer."""
    _filter = Filter()
    _measure = ""
    _heat: Heat | None = None
    _lit: Finding | None = None
    _dimmed: Finding | None = None
    """A finding whose path the user has put out."""
    _file: Data | None = None
    """An export that the browser has yet to save."""

    @collector_paused()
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
            "held": self._held == self._attention,
            "offers": self._offers(),
            "filters": self._filters(),
            "options": {"withoutShapes": self._filter.without_shapes, "measure": self._measure},
            "file": self._file,
            "stable": sheet.drawing,
        }

    def awaits_work(self) -> bool:
        return self._wanted is not self._shown or bool(self._measure and self._heat and self._heat.unfinished)

    def svg(self, most: tuple[int, int] | None = None) -> str:
        self._keep_up()
        self._sheet()
        sheet = self._wanted
        assert sheet is not None
        late = wait([sheet.layout], 1).not_done
        drawing = drawing_of(sheet.picture, column_layout(sheet.picture)) if late else sheet.drawing
        caption = " › ".join(crumb["label"] for crumb in self._crumbs())
        return to_svg(drawing, self._look(sheet), f"{caption} · step {self.seen.position:,}", most)

    def on_export(self, format: str, ticket: float) -> None:
        """The browser makes a PNG from the SVG."""
        with self.seen.reading():
            if (sheet := self._shown) is not None:
                text = to_labelled_dot(sheet.picture, self._look(sheet)["labels"]) if format == "dot" else self.svg()
                self._file = {"text": text, "ticket": ticket}

    def on_saved(self) -> None:
        self._file = None

    def on_colour_by(self, measure: str) -> None:
        if measure and measure not in MEASURES:
            raise UsageError(f"The graph cannot be coloured by {measure!r}.")
        self._measure = measure

    def on_hide_shapes(self, hidden: bool) -> None:
        with self.seen.reading():
            self._set_filter(self._filter._replace(without_shapes=hidden))

    def on_only(self, side: Literal["feeds", "follows"]) -> None:
        with self.seen.reading():
            op = self.workspace.subject(self.seen).op
            if op is not None and (block := self.seen.blocks.of(op)):
                self._go_to(op, insist=True)
                self._set_filter(self._filter._replace(cone=Cone(block, structure_of(block).indices[op.name], side)))

    def on_show_all(self) -> None:
        with self.seen.reading():
            self._set_filter(self._filter._replace(cone=None))

    def on_put_out(self) -> None:
        self._dimmed = self._lit

    def on_go_to_partner(self) -> None:
        with self.seen.reading():
            if found := self._partners():
                self.workspace.selection = Selection(found[0], reveal=True)

    def on_pick(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                if id.startswith("o"):
                    self.workspace.selection = Selection(picture.block.ops[int(id[1:])], exit=self._chosen_exit())
                elif name := next(node.name for node in picture.nodes if node.id == id):
                    self.select_variable(picture.block, name, reveal=False, exit=self._chosen_exit())

    def on_pick_edge(self, id: int, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                self.select_variable(
                    picture.block, next(iter(picture.edges[id].variables)), reveal=False, exit=self._chosen_exit()
                )

    def on_toggle_breakpoint(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if picture := self._picture(drawing):
                self.toggle_breakpoint(picture.block.ops[int(id[1:])])

    def on_unfold(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if group := self._group(id, drawing):
                self._folding.unfold(group)
                self._focus, self._anchors, self._held = group.ops[0], (id,), self._attention

    def on_fold(self, id: str, drawing: int) -> None:
        with self.seen.reading():
            if group := self._group(id, drawing):
                self._folding.fold(group)
                self._focus, self._anchors, self._held = group.ops[0], (id,), self._attention

    def on_go(self, level: int, group: int) -> None:
        """Follow a breadcrumb: to a block around this one, or to one of this block's groups."""
        with self.seen.reading():
            chain = self.seen.blocks.chain(self._block or self.session.program.block)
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
        """Show the next op, even if that ends a filter."""
        with self.seen.reading():
            self._moment = None
            if op := self._op_at_stop():
                self._go_to(op, insist=True)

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
        folding, wanted = self._foldings[self._block], self._filter.on(self._block)
        if folding.tree.filter != wanted:
            self._foldings[self._block] = Folding(
                tree_of(self._block) if wanted == Filter() else Tree(self._block, wanted)
            )
            self._foldings[self._block].imitate(folding)
        return self._foldings[self._block]

    def _set_filter(self, wanted: Filter) -> None:
        """Keep the place: the op in focus stays where it is, or else the nearest op that is shown."""
        self._filter, self._anchors = wanted, ()
        shown = self._folding.tree.top.indices
        if self._focus is not None and len(shown):
            self._focus = int(shown[abs(shown - self._focus).argmin()])
            self._anchors = (f"o{self._focus}",)
            self._folding.reveal(self._focus)
        self._attention += 1

    def _partners(self) -> list[Op]:
        op = self.workspace.subject(self.seen).op
        block = op and self.seen.blocks.of(op)
        return [block.ops[index] for index in structure_of(block).partners(op)] if op and block else []

    def _offers(self) -> list[Data]:
        """What can be done with the op that the inspector shows."""
        offers: list[Data] = []
        if (chosen := self.workspace.chosen(self.seen)) and chosen.op:
            offers += [
                {"label": f"Only what {side} it", "action": "only", "args": {"side": side}}
                for side in ("feeds", "follows")
            ]
        if found := self._partners():
            label = f"{'Gradient' if found[0].forward else 'Forward'}: {shortened(found[0].type, 28)}"
            offers.append({"label": label + (f" +{len(found) - 1}" if found[1:] else ""), "action": "go_to_partner"})
        return offers

    def _filters(self) -> list[Data]:
        """What narrows the view, each with the action that ends it."""
        filters: list[Data] = []
        if cone := self._filter.cone:
            op = cone.block.ops[cone.op]
            filters.append({"label": f"What {cone.side} {shortened(op.name, 24, 'end')}", "action": "show_all"})
        if self._filter.without_shapes:
            filters.append({"label": "No shape arithmetic", "action": "hide_shapes", "args": {"hidden": False}})
        if self._lit is not None:
            filters.append({"label": f"Path: {self._lit.kind}", "action": "put_out"})
        return filters

    def _look(self, sheet: _Sheet) -> Data:
        here = sheet.picture.block is self._block and self._focus is not None
        return {
            **sheet.look.of(self.seen, self.workspace, self._lit),
            **self._colours(sheet.picture),
            "focus": sheet.picture.node_of(self._focus or 0) if here else None,
        }

    def _colours(self, picture: Picture) -> Data:
        if not self._measure:
            return {"heat": {}, "legend": None}
        if self._heat is None or (self._heat.block, self._heat.measure) != (picture.block, self._measure):
            self._heat = Heat(picture.block, self._measure)
        colours = self._heat.of(self.seen, picture)
        if self._heat.unfinished:
            self.draw_soon()
        return colours

    def _picture(self, drawing: int) -> Picture | None:
        """A click on a drawing that has since been replaced means nothing."""
        return self._shown.picture if self._shown and self._shown.drawing["serial"] == drawing else None

    def _chosen_exit(self) -> int | None:
        """A click in the graph stays in the run of its block that the user has chosen."""
        chosen = self.workspace.chosen(self.seen)
        return chosen.exit if chosen and self._shown and chosen.exit == self._shown.look.exit else None

    def _group(self, id: str, drawing: int) -> Group | None:
        picture = self._picture(drawing)
        return picture.tree.groups[int(id[1:])] if picture and picture.tree is self._folding.tree else None

    def _keep_up(self) -> None:
        """Go to where the run has stopped, or to what was selected elsewhere. A run in progress unfolds nothing."""
        seen = self.seen
        if seen.running and self._block is not None:
            return
        block, stop = seen.blocks.open()[-1].block, seen.stop
        op = self._op_at_stop()
        if (moment := (seen.position, block, op)) != self._moment:
            self._moment = moment
            if op is not None and (
                op.name in structure_of(block).indices or stop.reason in ("watch", "error", "deadlock")
            ):
                self._go_to(op)
            elif block is not self._block:
                self._block, self._focus = block, None
        before, self._lit = self._lit, self._finding_to_light()
        if self._lit is not None and self._lit is not before:
            self._go_to(self._lit.op or self._lit.path[0], insist=True)
        chosen = self.workspace.chosen(seen)
        if chosen is not self._revealed and chosen is not None and chosen.reveal and chosen.op is not None:
            self._go_to(chosen.op, insist=True)
        self._revealed = chosen

    def _op_at_stop(self) -> Op | None:
        return next(iter(self.seen.ops.failed()), None) or self.seen.stop.op or self.seen.ops.last()

    def _finding_to_light(self) -> Finding | None:
        result, finding = self.workspace.result(self.seen), None
        if result and self.seen.is_current(result):
            finding = self.workspace.finding or (result.findings[0] if result.analysis == "explain" else None)
        if finding is not self._dimmed:
            self._dimmed = None
        return finding if finding and finding.path and self._dimmed is None else None

    def _go_to(self, op: Op, insist: bool = False) -> None:
        """To insist is to end a filter that hides the op. Otherwise hidden shape arithmetic leads to the nearest op."""
        if (block := self.seen.blocks.of(op)) is None:
            return
        before = [f"o{self._focus}"] if block is self._block else []
        self._block, self._focus = block, self._focus if before else None
        index = structure_of(block).indices[op.name]
        for wider in (self._filter._replace(cone=None), Filter()) if insist else ():
            if not self._folding.tree.shown[index]:
                self._filter = wider
        shown = self._folding.tree.top.indices
        if not self._folding.tree.shown[index]:
            if self._folding.tree.filter.cone or not len(shown):
                return
            index = int(shown[abs(shown - index).argmin()])
        self._focus = index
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
            picture = Picture(self._block, folding, [block for _, block in self.seen.blocks.chain(self._block)[:-1]])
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
        for level, (opener, block) in enumerate(self.seen.blocks.chain(self._block)):
            label = f"{opener.type} {block_label(opener, block)}".strip() if opener else self.session.program.name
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
        seen, picture = self.seen, sheet.picture
        standing, following = seen.blocks.standing(picture.block), seen.ops.next()
        past = None if sheet.look.exit is None else seen.blocks.left_at(sheet.look.exit)
        index = structure_of(picture.block).indices.get(following.name) if following else None
        remarks = {
            "Laying out…": sheet is not self._wanted,
            "This block is not running.": standing == "closed" and past is None,
            _past_text(past): past is not None,
            "This block has finished.": standing == "finished" and past is None,
            "The next op is hidden.": index is not None and not picture.tree.shown[index],
            "Graphviz gave no layout, so this is a plain column.": "plain" in sheet.layout.result(),
            f"The {sheet.picture.omitted_edges:,} longest edges are not drawn.": sheet.picture.omitted_edges > 0,
        }
        return " ".join(remark for remark, holds in remarks.items() if holds)


def _past_text(run: BlockRun | None) -> str:
    if run is None or run.exit is None:
        return ""
    which = "This block" if run.iteration is None else f"Iteration {run.iteration:,}"
    return f"{which} finished at step {run.exit:,}."


def latest_view(session: Session) -> GraphView | None:
    """Of the session's graphs, the one that was drawn last."""
    view: GraphView | None = vars(session).get("_graph_view", lambda: None)()
    return view
