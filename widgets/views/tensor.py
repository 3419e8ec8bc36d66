"""One value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from opstep import statistics
from opstep.runtime.errors import UsageError
from opstep.runtime.plan import plan_of
from opstep.runtime.ref import Ref
from opstep.runtime.tensor import Tensor, Value
from opstep.widgets.slicing import Slicing, heatmap, page, parse
from opstep.widgets.text import byte_size, number, shortened
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.course import course_of
from opstep.widgets.workspace import Named

_REPLOTTED_UNASKED = 20_000
"""Up to this many steps, a plot across iterations grows with the run."""


@dataclass
class _Drawn:
    """What has been worked out for the value on show. It holds no tensor."""

    ref: Ref | None = None
    item: int = 0
    summary: Data | None = None
    heat_key: object = None
    stable: Data = field(default_factory=lambda: {"heat": None})


class TensorView(View):
    name = "tensor"
    _slicing = Slicing.of(())
    _item = 0
    _drawn = _Drawn()
    _plotted: Named | None = None
    _course: Data | None = None
    _course_at: object = None

    def render(self) -> Data:
        variable = self.workspace.subject(self.seen).variable
        if variable is None or self.seen.running:
            return {"empty": "Values show when the run stops." if self.seen.running else "Select an op or a variable."}
        ref = self.seen.ref_in(*variable)
        data: Data = {"heading": self._heading(variable, ref), "course": self._plot(variable)}
        if ref is None:
            return data
        value = self.seen.value(ref)
        if isinstance(value, tuple) and value:
            item = min(self._item, len(value) - 1)
            data["heading"] |= {"items": len(value), "item": item}
            return data | self._value(variable, ref, value[item], item)
        return data | self._value(variable, ref, value, 0)

    def on_move(self, cursor: list[int]) -> None:
        if len(cursor) == len(self._slicing.shape):
            self._slicing = self._slicing.at(cursor)

    def on_use_axis(self, axis: int, role: str) -> None:
        if axis < len(self._slicing.shape):
            self._slicing = self._slicing.using(axis, role)

    def on_item(self, item: int) -> None:
        self._item = max(int(item), 0)

    def on_edit(self, name: str, index: list[int], text: str) -> None:
        with self.seen.reading():
            ref = self._drawn.ref
            if ref is None or ref.dtype is None or not self.seen.can_set(name, ref):
                raise UsageError(f'The run has moved on since "{name}" was drawn, so it was not edited.')
        self.session.set(name, parse(text, ref.dtype), index=tuple(index))

    def on_go_to_writer(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
            ref = subject.variable and self.seen.ref_in(*subject.variable)
        if ref and ref.position is not None:
            self.on_seek(ref.position + 1)

    def on_run_until_written(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
        if subject.variable is None:
            return
        block, name = subject.variable
        writer = block.ops[plan_of(block).writers[name][0]]

        def move() -> None:
            is_next = self.seen.next_op() is writer
            if is_next or self.session.run_to(writer).reason == "step":
                self.session.step_over()

        self.in_background(move)

    def on_plot(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
        self._plotted = None if self._plotted == subject.variable else subject.variable
        self._course_at = None

    def _heading(self, variable: Named, ref: Ref | None) -> Data:
        block, name = variable
        heading = {"name": name, "iterable": self.seen.repeats(block), "plotted": variable == self._plotted}
        if ref is None:
            declared = shortened(str(block.variables.get(name, "")), 100)
            awaited = name in plan_of(block).writers and not self.session.done
            about = "Not written yet" if self.seen.depth_of(block) is not None else "Its block is not running"
            return heading | {"type": declared, "about": about, "awaited": awaited}
        origin = "edited" if self.seen.is_edit(ref) else "weight" if name in block.weights else ""
        about = " · ".join(filter(None, [ref.place, byte_size(ref.nbytes), origin]))
        wrote = None if ref.position in (None, self.seen.position - 1) else (ref.position or 0) + 1
        return heading | {"type": str(ref), "about": about, "wrote": wrote}

    def _plot(self, variable: Named) -> Data | None:
        if variable != self._plotted:
            return None
        moment = self.seen.revision, min(self.seen.horizon, _REPLOTTED_UNASKED)
        if moment != self._course_at:
            self._course, self._course_at = course_of(self.session, variable.name), moment
        return self._course

    def _value(self, variable: Named, ref: Ref, value: Value, item: int) -> Data:
        if isinstance(value, Mapping):
            return {"text": "\n".join(shortened(f"{key}: {each}", 200) for key, each in islice(value.items(), 100))}
        if not isinstance(value, Tensor) or not value.size:
            return {"text": "It has no elements."}
        if self._drawn.ref is not ref or self._drawn.item != item:
            measured = self.seen.statistics(ref) or statistics.statistics(value)
            self._drawn = _Drawn(ref, item, _summary(value, measured))
        if self._slicing.shape != value.shape:
            self._slicing = Slicing.of(value.shape)
        drawn, slicing = self._drawn, self._slicing
        roles = {slicing.rows: "rows", slicing.columns: "columns", slicing.tiles: "tiles"}
        key = slicing.heat_parts(), [place for axis, place in enumerate(slicing.cursor) if axis not in roles]
        if key != drawn.heat_key:
            drawn.heat_key, drawn.stable = key, {"heat": heatmap(value, slicing)}
        part = {
            "name": variable.name,
            "shape": list(value.shape),
            "cursor": list(slicing.cursor),
            "roles": [roles.get(axis, "index") for axis in range(len(value.shape))],
            "page": page(value, slicing),
            "editable": ref.shape is not None and self.seen.can_set(variable.name, ref),
        }
        return {"summary": drawn.summary, "slice": part, "stable": drawn.stable}


def _summary(tensor: Tensor, measured: statistics.Statistics) -> Data | None:
    if tensor.size == 1 or tensor.dtype == object:
        return None
    infinities = measured.pos_infs + measured.neg_infs
    figures = [
        ["min", number(measured.min, 4), False],
        ["max", number(measured.max, 4), False],
        ["mean", number(measured.mean, 4), False],
        ["std", number(measured.std, 4), False],
        ["NaN", f"{measured.nans:,}", measured.nans > 0],
        ["Inf", f"{infinities:,}", infinities > 0],
        ["zeros", f"{measured.zeros:,}", False],
        ["size", f"{measured.size:,}", False],
    ]
    bins = statistics.histogram(tensor, 40)
    ends = [number(measured.min, 3), number(measured.max, 3)]
    return {
        "figures": figures,
        "bins": {"edges": bins.edges.tolist(), "counts": bins.counts.tolist(), "ends": ends}
        if len(bins.counts) > 1
        else None,
        "firstBad": None if measured.first_non_finite is None else list(measured.first_non_finite),
    }
