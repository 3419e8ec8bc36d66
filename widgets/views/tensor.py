"""One value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from opstep.inspection import Inspector
from opstep.inspection.binding import Binding
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.primitives import statistics
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, Value, describe
from opstep.widgets.tensor import export
from opstep.widgets.tensor.difference import Difference, difference
from opstep.widgets.tensor.slicing import Slicing, heatmap, page, parse, sequence_text
from opstep.widgets.tensor.summary import Summary
from opstep.widgets.text import byte_size, shortened, stored_bytes, type_text
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.channels import message_text
from opstep.widgets.views.loop_plot import loop_plot
from opstep.widgets.workspace import Named, Pin, Selection

_REPLOTTED_UNASKED = 20_000
"""Up to this many steps, a plot across iterations grows with the run."""
_MAX_PINS = 8


@dataclass
class _Drawn:
    """What has been worked out for the value on show. It holds none of the session's tensors."""

    source: Binding | Pin | None = None
    item: int = 0
    base: Pin | None = None
    summary: Summary | None = None
    difference: Difference | None = None
    finite: bool = True
    remark: str = ""
    heat_key: object = None
    stable: Data = field(default_factory=lambda: {"heat": None})


class TensorView(View):
    name = "tensor"
    _slicing = Slicing.of(())
    _item = 0
    _drawn = _Drawn()
    _subject: Binding | None = None
    """The value that the last drawing followed, even if that showed a pin."""
    _plotted: Named | None = None
    _course: Data | None = None
    _course_at: object = None
    _stored = False
    _viewed: Pin | None = None
    """The pin that is on show in place of the selection, until that changes."""
    _base: Pin | None = None
    """The pin that is subtracted from whatever is on show."""
    _followed: tuple[object, ...] = (None, None)
    _target: tuple[int, ...] | None = None
    """An element to go to, in the logical order."""
    _target_item: int | None = None
    """The tensor of a sequence that has it."""
    _saved: tuple[_Drawn, str] | None = None

    def render(self) -> Data:
        if self.seen.running:
            return {"empty": "Values show when the run stops."}
        subject = self.workspace.subject(self.seen)
        self._follow(subject)
        self._subject = self._binding(subject)
        return self._describe(self.seen.viewing(subject.viewpoint), subject.variable)

    def is_slow(self) -> bool:
        """Another value has to be read, and perhaps computed again."""
        binding = self._binding(self.workspace.subject(self.seen))
        return binding is not None and binding != self._subject and not self.seen.running

    def awaits_work(self) -> bool:
        return self._drawn.summary is not None and self._drawn.summary.measuring

    def _binding(self, subject: Selection) -> Binding | None:
        if subject.variable is None:
            return None
        return self.seen.viewing(subject.viewpoint).values.in_block(*subject.variable)

    def _describe(self, seen: Inspector, variable: Named | None) -> Data:
        data: Data = {"pins": [self._chip(pin) for pin in self.workspace.pins]}
        if pin := self._viewed:
            heading = {"name": pin.name, "type": describe(pin.tensor), "about": f"pinned: {pin.origin}"}
            return data | {"heading": heading} | self._value(pin.name, pin, pin.tensor, 0, ())
        if variable is None:
            return data | {"empty": "Select an op or a variable."}
        binding = seen.values.in_block(*variable)
        data |= {"heading": self._heading(seen, variable, binding), "course": self._plot(variable)}
        if binding is None:
            return data
        leaves = list(_leaves(binding.read()))
        if self._target_item is not None:
            tensors = [place for place, (_, leaf) in enumerate(leaves) if isinstance(leaf, Tensor)]
            self._item = next(iter(tensors[self._target_item :]), 0)
        item, self._target_item = min(self._item, len(leaves) - 1), None
        path, value = leaves[item]
        if path:
            kind = "".join(f"[{i}]" for i in path) * (len(path) > 1) + f" {shortened(describe(value), 60)}"
            data["heading"] |= {"items": len(leaves), "item": item, "itemType": kind.strip()}
        return data | self._value(variable.name, binding, value, item, path)

    def on_move(self, cursor: list[int]) -> None:
        if len(cursor) == len(self._slicing.shape):
            self._slicing = self._slicing.at(cursor)

    def on_jump(self, index: list[int]) -> None:
        self._target = tuple(index)

    def on_order(self, stored: bool) -> None:
        self._stored = stored

    def on_pin(self) -> None:
        pins = self.workspace.pins
        if len(pins) >= _MAX_PINS:
            raise UsageError(f"At most {_MAX_PINS} tensors can be pinned. Unpin one first.")
        with self.seen.reading():
            name, tensor = self._on_show()
            binding = self._drawn.source
            wrote = binding.written_at if isinstance(binding, Binding) else None
            origin = f"step {self.seen.position if wrote is None else wrote:,}"
        if not any(pin.tensor is tensor for pin in pins):
            pins.append(Pin(name, origin, tensor))

    def on_use_pin(self, key: str, use: str) -> None:
        """ "view" and "subtract" are switches."""
        pin = next((pin for pin in self.workspace.pins if str(id(pin)) == key), None)
        if use == "view":
            self._viewed = None if pin is self._viewed else pin
        elif use == "subtract":
            self._base = None if pin is self._base else pin
        elif pin is not None:
            self.workspace.pins.remove(pin)

    def on_save(self) -> None:
        with self.seen.reading():
            name, tensor = self._on_show()
        self._saved = self._drawn, export.save(tensor.stored() if self._stored else tensor, name)

    def on_use_axis(self, axis: int, role: str) -> None:
        if axis < len(self._slicing.shape):
            self._slicing = self._slicing.using(axis, role)

    def on_item(self, item: int) -> None:
        self._item = max(int(item), 0)

    def on_edit(self, name: str, index: list[int], text: str) -> None:
        with self.seen.reading():
            binding = self._drawn.source
            if not isinstance(binding, Binding) or binding.dtype is None or not self.seen.values.can_set(name, binding):
                raise UsageError(f'The run has moved on since "{name}" was drawn, so it was not edited.')
        self.session.set(name, parse(text, binding.dtype), index=tuple(index))

    def on_go_to_writer(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
            binding = self._binding(subject)
        if binding and binding.written_at is not None:
            self.on_seek(binding.written_at)

    def on_run_until_written(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
        if subject.variable is None:
            return
        block, name = subject.variable
        writer = block.ops[structure_of(block).writers(name)[0]]

        def move() -> None:
            is_next = self.seen.ops.next() is writer
            if is_next or self.session.run_to(writer).reason == "step":
                self.session.step_over()

        self.in_background(move)

    def on_plot(self) -> None:
        with self.seen.reading():
            subject = self.workspace.selection = self.workspace.subject(self.seen)
        self._plotted = None if self._plotted == subject.variable else subject.variable
        self._course_at = None

    def _follow(self, subject: Selection) -> None:
        """A new selection or a step ends the look at a pin."""
        workspace = self.workspace
        now = workspace.selection or self.seen.stop, self.seen.position
        if now != self._followed:
            self._viewed = None
            self._target = subject.index if now[0] is not self._followed[0] else None
            self._target_item = None if self._target is None else subject.item
            self._base = self._base if self._target is None else None
        self._followed = now
        self._viewed, self._base = (pin if pin in workspace.pins else None for pin in (self._viewed, self._base))
        if any(isinstance(pin, Pin) and pin not in workspace.pins for pin in (self._drawn.source, self._drawn.base)):
            self._drawn = _Drawn()

    def _chip(self, pin: Pin) -> Data:
        uses = {"viewed": pin is self._viewed, "subtracted": pin is self._base}
        return {"key": str(id(pin)), "name": pin.name, "origin": pin.origin, **uses}

    def _on_show(self) -> tuple[str, Tensor]:
        drawn = self._drawn
        source = drawn.source
        if source is None:
            raise UsageError("No tensor is on show.")
        if drawn.difference:
            return f"{source.name} diff", drawn.difference.tensor
        if isinstance(source, Pin):
            return source.name, source.tensor
        path, tensor = list(_leaves(source.read()))[drawn.item]
        assert isinstance(tensor, Tensor)
        return source.name + "".join(f"[{i}]" for i in path), tensor

    def _heading(self, seen: Inspector, variable: Named, binding: Binding | None) -> Data:
        block, name = variable
        heading = {"name": name, "iterable": self.seen.blocks.repeats(block), "plotted": variable == self._plotted}
        if binding is None:
            declared = shortened(str(block.variables.get(name, "")), 100)
            closed = seen.blocks.standing(block) == "closed"
            may_come = seen.blocks.may_yet_run(block) if closed else not self.session.done
            awaited = may_come and bool(structure_of(block).writers(name))
            about = "Its block is not running" if closed else "Not written yet"
            return heading | {"type": declared, "about": about, "awaited": awaited}
        origin = "weight" if name in block.weights else ""
        if any(edit.value == binding for edit in self.seen.steps.edits()):
            origin = "edited"
        about = " · ".join(
            filter(None, [binding.place, byte_size(stored_bytes(block.variables.get(name), binding)), origin])
        )
        wrote = None if binding.written_at == self.seen.position else binding.written_at
        return heading | {
            "type": shortened(type_text(block.variables.get(name), binding), 100),
            "about": about,
            "wrote": wrote,
        }

    def _plot(self, variable: Named) -> Data | None:
        if variable != self._plotted:
            return None
        moment = self.seen.revision, min(self.seen.steps.horizon, _REPLOTTED_UNASKED)
        if moment != self._course_at:
            self._course, self._course_at = loop_plot(self.session, variable.name), moment
        return self._course

    def _value(self, name: str, source: Binding | Pin, value: Value, item: int, path: tuple[int, ...]) -> Data:
        if not isinstance(value, Tensor) or not value.size:
            return {"text": self._words(value)}
        drawn = self._measure(source, item, value)
        tensor = drawn.difference.tensor if drawn.difference else value
        if self._target is not None:
            self._stored = False
        stored = self._stored and tensor.layout != PLAIN
        layout = None if tensor.layout == PLAIN else {"name": tensor.layout, "stored": stored}
        tensor = tensor.stored() if stored else tensor
        if self._slicing.shape != tensor.shape:
            self._slicing = Slicing.of(tensor.shape)
        if self._target is not None:
            self.on_move(list(self._target))
        slicing, roles, self._target = self._slicing, self._slicing.roles(), None
        fixed = [place for place, role in zip(slicing.cursor, roles, strict=True) if role == "index"]
        if (key := (slicing.heat_parts(), fixed, roles, stored)) != drawn.heat_key:
            drawn.heat_key, drawn.stable = key, {"heat": heatmap(tensor, slicing, finite=drawn.finite)}
        own = source if isinstance(source, Binding) and not drawn.difference else None
        in_scope = own is not None and self.seen.values.in_scope(name) == own
        part = {
            "name": name,
            "shape": list(tensor.shape),
            "cursor": list(slicing.cursor),
            "roles": roles,
            "page": page(tensor, slicing),
            "editable": own is not None
            and own.shape is not None
            and not stored
            and self.seen.values.can_set(name, own),
            "layout": layout,
            "sequences": sequence_text(tensor, slicing.cursor[0]) if tensor.shape else "",
            "expression": export.expression(self.session, name, path, stored, slicing) if in_scope else "",
            "pinnable": isinstance(source, Binding) or drawn.difference is not None,
        }
        saved = self._saved[1] if self._saved and self._saved[0] is drawn else ""
        remarks = list(filter(None, [drawn.remark, saved]))
        return {
            "summary": drawn.summary and drawn.summary.data(),
            "slice": part,
            "remarks": remarks,
            "stable": drawn.stable,
        }

    def _measure(self, source: Binding | Pin, item: int, tensor: Tensor) -> _Drawn:
        base = None if self._base is source else self._base
        if (self._drawn.source, self._drawn.item, self._drawn.base) == (source, item, base):
            return self._drawn
        drawn, self._saved = _Drawn(source, item, base), None
        if base is not None:
            try:
                drawn.difference = difference(tensor, base.tensor)
                tensor, pinned = drawn.difference.tensor, f"{shortened(base.name, 40, 'end')} of {base.origin}"
                drawn.remark = f"Showing this minus {pinned}. {drawn.difference.remark}."
            except UsageError as error:
                drawn.remark = str(error)
        own = source if isinstance(source, Binding) and source.shape is not None and not drawn.difference else None
        drawn.finite = bool(own and own.is_finite()) or statistics.all_finite(tensor)
        drawn.summary = Summary(tensor, own, self.draw_soon)
        before, self._drawn = self._drawn, drawn
        if before.summary is not None:
            before.summary.abandon()
        return drawn

    def _words(self, value: Value) -> str:
        if isinstance(value, Mapping):
            return "\n".join(shortened(f"{key}: {each}", 200) for key, each in islice(value.items(), 100))
        if channel := self.seen.tasks.channel(value):
            state = "Closed." if channel.closed else "Open."
            fill = f"It holds {len(channel.held):,} of {channel.capacity:,}" + (
                ", oldest first:" if channel.held else "."
            )
            lines = map(message_text, channel.held[:100])
            return "\n".join([f"{state} {fill if channel.capacity else 'It is unbuffered.'}", *lines])
        return "It has no value." if value is None else "It has no elements."


def _leaves(value: Value, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Value]]:
    """The items of a sequence or a tuple, however nested, each with its way there. Any other value is its own."""
    if isinstance(value, tuple) and value:
        for i, item in enumerate(value):
            yield from _leaves(item, (*path, i))
    else:
        yield path, value
