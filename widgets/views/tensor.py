"""One value: alone, or side by side with its counterpart in a comparison or with a pinned tensor."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from opstep.analysis.compare.counterparts import Counterpart
from opstep.inspection import Inspector
from opstep.inspection.binding import Binding
from opstep.inspection.structure import structure_of
from opstep.runtime.errors import UsageError
from opstep.runtime.values.layouts import PLAIN
from opstep.runtime.values.tensor import Tensor, Value, describe
from opstep.widgets.tensor import export
from opstep.widgets.tensor.search import Wanted, find
from opstep.widgets.tensor.shown import Pairing, Shown
from opstep.widgets.tensor.slicing import Slicing, page, parse, sequence_text, text_at
from opstep.widgets.text import byte_size, shortened, stored_bytes, type_text
from opstep.widgets.views.base import Data, View
from opstep.widgets.views.channels import message_text
from opstep.widgets.views.loop_plot import loop_plot
from opstep.widgets.workspace import Named, Pin, Selection

_REPLOTTED_UNASKED = 20_000
"""Up to this many steps, a plot across iterations grows with the run."""
_MAX_PINS = 8
_DIFFERENCE = 2
"""The last of three panes."""


class _Source(NamedTuple):
    """All that decides what is on show."""

    name: str
    value: Binding | Pin
    path: tuple[int, ...]
    """The way to the tensor, in a sequence or a tuple."""
    against: Pin | Counterpart | None


class TensorView(View):
    name = "tensor"
    _slicing = Slicing.of(())
    _item = 0
    _source: _Source | None = None
    _shown: Shown | None = None
    _pane = 0
    """Of three, the one whose numbers are in the grid and the statistics."""
    _side_by_side = True
    _subject: Binding | None = None
    """The value that the last drawing followed, even if that showed a pin."""
    _plotted: Named | None = None
    _loop_plot: tuple[object, Data | None] = None, None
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
    _jumps = 0
    """Goes up to bring the chosen element into sight."""
    _found: tuple[Wanted, tuple[int, ...]] | None = None
    """What was last searched for in the tensor on show, and where it is."""
    _notice = ""
    """What the last click on the tensor on show came to."""

    def render(self) -> Data:
        if self.seen.running:
            self._show(None)
            return {"empty": "Values show when the run stops."}
        subject = self.workspace.subject(self.seen)
        self._follow(subject)
        self._subject = self._binding(subject)
        data = self._describe(self.seen.viewing(subject.viewpoint), subject.variable)
        if "tools" not in data:
            self._show(None)
        return {"pins": [self._chip(pin) for pin in self.workspace.pins], **data}

    def is_slow(self) -> bool:
        """Another value has to be read, and perhaps computed again."""
        binding = self._binding(self.workspace.subject(self.seen))
        return binding is not None and binding != self._subject and not self.seen.running

    def awaits_work(self) -> bool:
        return self._shown is not None and self._shown.measuring

    def on_refresh(self) -> None:
        """Any click draws the view again, with the name that the session has now."""

    def on_move(self, cursor: list[int]) -> None:
        if len(cursor) == len(self._slicing.shape):
            self._slicing = self._slicing.at(cursor)

    def on_find(self, wanted: Wanted) -> None:
        """The first such element or, if the cursor is on the one last found, the next."""
        with self.seen.reading():
            tensor = self._on_show(_DIFFERENCE if wanted == "difference" else self._pane)[1]
        after = self._slicing.cursor if self._found == (wanted, self._slicing.cursor) else None
        index = find(tensor, wanted, after)
        self._notice = ""
        if index is None and after is not None:
            index = find(tensor, wanted)
            self._notice = "That is the only one." if index == after else "That was the last, so this is the first."
        if index is None:
            raise UsageError("No element differs." if wanted == "difference" else "There is no such element.")
        self._target, self._found = index, (wanted, index)

    def on_pane(self, pane: int) -> None:
        self._pane, self._found = pane, None

    def on_side_by_side(self, wanted: bool) -> None:
        self._side_by_side = wanted

    def on_order(self, stored: bool) -> None:
        self._stored = stored

    def on_pin(self) -> None:
        pins = self.workspace.pins
        if len(pins) >= _MAX_PINS:
            raise UsageError(f"At most {_MAX_PINS} tensors can be pinned. Unpin one first.")
        with self.seen.reading():
            name, tensor = self._on_show(self._pane)
            value = self._source and self._source.value
            wrote = value.written_at if isinstance(value, Binding) else None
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
            self._pane = 0 if self._base is None else _DIFFERENCE
        elif pin is not None:
            self.workspace.pins.remove(pin)

    def on_save(self) -> None:
        with self.seen.reading():
            name, tensor = self._on_show(self._pane)
            stored = self._shows_stored()
        self._notice = export.save(tensor.stored() if stored else tensor, name)

    def on_use_axis(self, axis: int, role: str) -> None:
        if axis < len(self._slicing.shape):
            self._slicing = self._slicing.using(axis, role)

    def on_item(self, item: int) -> None:
        self._item = max(int(item), 0)

    def on_edit(self, name: str, index: list[int], text: str) -> None:
        with self.seen.reading():
            binding = self._shown and self._shown.binding_of(0)
            if not binding or binding.dtype is None or not self.seen.values.can_set(name, binding):
                raise UsageError(f'The run has moved on since "{name}" was drawn, so it was not edited.')
        self.session.set(name, parse(text, binding.dtype), index=tuple(index))

    def on_go_to_writer(self) -> None:
        with self.seen.reading():
            binding = self._binding(self._hold_subject())
        if binding and binding.written_at is not None:
            self.on_seek(binding.written_at)

    def on_run_until_written(self) -> None:
        with self.seen.reading():
            subject = self._hold_subject()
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
            variable = self._hold_subject().variable
        self._plotted = None if self._plotted == variable else variable
        self._loop_plot = None, None

    def _hold_subject(self) -> Selection:
        """Keep the op and the variable on show selected through a move."""
        subject = self.workspace.subject(self.seen)
        chosen = self.workspace.chosen(self.seen) or Selection()
        self.workspace.selection = Selection(subject.op, subject.variable, task=subject.task, exit=chosen.exit)
        return subject

    def _binding(self, subject: Selection) -> Binding | None:
        if subject.variable is None:
            return None
        return self.seen.viewing(subject.viewpoint).values.in_block(*subject.variable)

    def _follow(self, subject: Selection) -> None:
        """A new selection or a step ends the look at a pin."""
        workspace = self.workspace
        now = workspace.selection or self.seen.stop, self.seen.position
        if now != self._followed:
            self._viewed = None
            self._target = subject.index if now[0] is not self._followed[0] else None
            self._target_item = None if self._target is None else subject.item
            if self._target is not None:
                self._base, self._pane = None, 0
        self._followed = now
        self._viewed, self._base = (pin if pin in workspace.pins else None for pin in (self._viewed, self._base))

    def _describe(self, seen: Inspector, variable: Named | None) -> Data:
        if pin := self._viewed:
            heading = {"name": pin.name, "type": describe(pin.tensor), "about": f"pinned: {pin.origin}"}
            source = _Source(pin.name, pin, (), None if self._base is pin else self._base)
            return {"heading": heading, **self._tensor(source, pin.tensor)}
        if variable is None:
            return {"empty": "Select an op or a variable."}
        binding = seen.values.in_block(*variable)
        data: Data = {"heading": self._heading(seen, variable, binding), "course": self._plot(variable)}
        if binding is None:
            return data
        leaves = list(_leaves(binding.read()))
        if self._target_item is not None:
            tensors = [place for place, (_, leaf) in enumerate(leaves) if isinstance(leaf, Tensor)]
            self._item = next(iter(tensors[self._target_item :]), 0)
        item, self._target_item = min(self._item, len(leaves) - 1), None
        path, value = leaves[item]
        if path:
            kind = shortened(describe(value), 60)
            data["heading"] |= {"items": len(leaves), "item": item, "itemType": kind}
            if len(path) > 1:
                data["heading"]["itemType"] = f"{export.subscripts(path)} {kind}"
        if not isinstance(value, Tensor):
            return data | {"text": self._words(value)}
        counterpart = seen.counterpart(binding)
        data["heading"]["sideBySide"] = None if counterpart is None else self._side_by_side
        against = self._base or (counterpart if self._side_by_side else None)
        return data | self._tensor(_Source(variable.name, binding, path, against), value)

    def _chip(self, pin: Pin) -> Data:
        uses = {"viewed": pin is self._viewed, "subtracted": pin is self._base}
        return {"key": str(id(pin)), "name": pin.name, "origin": pin.origin, **uses}

    def _on_show(self, pane: int) -> tuple[str, Tensor]:
        if self._source is None or self._shown is None:
            raise UsageError("No tensor is on show.")
        name = self._source.name + export.subscripts(self._source.path)
        pane = pane if self._shown.is_paired else 0
        return name + ("", " reference", " diff")[pane], self._shown.panes[pane]

    def _heading(self, seen: Inspector, variable: Named, binding: Binding | None) -> Data:
        block, name = variable
        declared = block.variables.get(name)
        heading = {"name": name, "iterable": seen.blocks.repeats(block), "plotted": variable == self._plotted}
        if binding is None:
            closed = seen.blocks.standing(block) == "closed"
            may_come = seen.blocks.may_yet_run(block) if closed else not self.session.done
            return heading | {
                "type": shortened(str(declared or ""), 100),
                "about": "Its block is not running" if closed else "Not written yet",
                "awaited": may_come and bool(structure_of(block).writers(name)),
            }
        origin = "weight" if name in block.weights else ""
        if any(edit.value == binding for edit in seen.steps.edits()):
            origin = "edited"
        return heading | {
            "type": shortened(type_text(declared, binding), 100),
            "about": " · ".join(filter(None, [binding.place, byte_size(stored_bytes(declared, binding)), origin])),
            "wrote": None if binding.written_at == seen.position else binding.written_at,
        }

    def _plot(self, variable: Named) -> Data | None:
        if variable != self._plotted:
            return None
        moment = self.seen.revision, len(self.seen.steps.edits()), min(self.seen.steps.horizon, _REPLOTTED_UNASKED)
        if moment != self._loop_plot[0]:
            self._loop_plot = moment, loop_plot(self.session, variable.name)
        return self._loop_plot[1]

    def _tensor(self, source: _Source, tensor: Tensor) -> Data:
        shown = self._shown
        if shown is None or source != self._source:
            binding = source.value if isinstance(source.value, Binding) and not source.path else None
            shown = Shown(tensor, binding, _pairing(source), self.draw_soon)
            self._show(shown, source)
        pane = self._pane if shown.is_paired else 0
        part = self._slice(shown, pane, source.name) if tensor.size else None
        is_own = isinstance(source.value, Binding) and pane == 0
        layout = {"name": tensor.layout, "stored": self._stored}
        data: Data = {
            "tools": {
                "layout": None if tensor.layout == PLAIN or shown.is_paired else layout,
                "expression": self._expression(source, tensor) if is_own else "",
                "pinnable": isinstance(source.value, Binding) or pane > 0,
            },
            "remarks": list(filter(None, [shown.remark, self._notice])),
        }
        if part is None:
            return data | {"text": "It has no elements."}
        picture = shown.picture(self._slicing, self._shows_stored())
        return data | {"summary": shown.summary(pane), "slice": part, "stable": picture}

    def _show(self, shown: Shown | None, source: _Source | None = None) -> None:
        if self._shown is not None:
            self._shown.abandon()
        self._shown, self._source, self._found, self._notice = shown, source, None, ""

    def _shows_stored(self) -> bool:
        shown = self._shown
        return self._stored and shown is not None and not shown.is_paired and shown.panes[0].layout != PLAIN

    def _slice(self, shown: Shown, pane: int, name: str) -> Data:
        if self._target is not None:
            self._stored = False
        stored = self._shows_stored()
        tensor = shown.panes[pane].stored() if stored else shown.panes[pane]
        if self._slicing.shape != tensor.shape:
            self._slicing = Slicing.of(tensor.shape)
        if self._target is not None:
            self.on_move(list(self._target))
            self._jumps += 1
        slicing, self._target = self._slicing, None
        binding = shown.binding_of(pane)
        return {
            "name": name,
            "shape": list(tensor.shape),
            "cursor": list(slicing.cursor),
            "roles": slicing.roles(),
            "page": page(tensor, slicing),
            "editable": binding is not None and not stored and self.seen.values.can_set(name, binding),
            "sequences": sequence_text(tensor, slicing.cursor[0]) if tensor.shape else "",
            "panes": [
                {"title": title, "value": text_at(each, slicing.cursor), "chosen": place == pane}
                for place, (title, each) in enumerate(zip(shown.titles, shown.panes, strict=False))
            ],
            "found": self._found[0] if self._found and self._found[1] == slicing.cursor else None,
            "jumps": self._jumps,
        }

    def _expression(self, source: _Source, tensor: Tensor) -> str:
        """A value that the next op cannot see, as in a block that has finished, comes from `writes`."""
        binding, stored = source.value, self._shows_stored()
        assert isinstance(binding, Binding)
        if self.seen.values.in_scope(source.name) == binding:
            value = f"scope[{source.name!r}]"
        elif binding.written_at is not None and not stored and self.seen.values.in_scope(source.name) is None:
            value = f"writes({source.name!r})[{binding.written_at}]"
        else:
            return ""
        return export.expression(self.session, value, source.path, stored, self._slicing if tensor.size else None)

    def _words(self, value: Value) -> str:
        if isinstance(value, Mapping):
            return "\n".join(shortened(f"{key}: {each}", 200) for key, each in islice(value.items(), 100))
        if channel := self.seen.tasks.channel(value):
            state, held = "Closed." if channel.closed else "Open.", channel.held
            fill = f"It holds {len(held):,} of {channel.capacity:,}" + (", oldest first:" if held else ".")
            lines = [*map(message_text, held[:100]), *([f"and {len(held) - 100:,} more"] if held[100:] else [])]
            return "\n".join([f"{state} {fill if channel.capacity else 'It is unbuffered.'}", *lines])
        return "It has no value." if value is None else "It has no elements."


def _pairing(source: _Source) -> Pairing | None:
    against = source.against
    if isinstance(against, Pin):
        pinned = f"{shortened(against.name, 40, 'end')} of {against.origin}"
        return Pairing(against.tensor, ("This", "Pinned"), f"This minus {pinned}.")
    if against is None:
        return None
    theirs = dict(_leaves(against.value())).get(source.path)
    if not isinstance(theirs, Tensor):
        return None
    remark = "" if against.name == source.name else f'The reference calls it "{shortened(against.name, 60, "end")}".'
    return Pairing(theirs, ("This run", "Reference"), remark)


def _leaves(value: Value, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Value]]:
    """The items of a sequence or a tuple, however nested, each with its way there. Any other value is its own."""
    if isinstance(value, tuple) and value:
        for i, item in enumerate(value):
            yield from _leaves(item, (*path, i))
    else:
        yield path, value
