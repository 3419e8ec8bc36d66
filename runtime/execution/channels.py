"""Channels, with Go's meaning, as pure functions from one state of the channels to the next.

The ops are in `OWN_DOMAIN`:

    type     inputs                          outputs                          attributes
    channel                                  channel                          element, capacity
    send     channel, value
    recv     channel                         value, ok
    close    channel
    select   for each case its channel,      the index of the case (int64),   cases: "send" or "recv" for each
             and for a send then its value   then for each recv: value, ok    default: 1 if there is one
    go                                                                        the block "body"
    pack     items                           tuple
    unpack   tuple                           items

`element` is a `Variable` of the kind "tensor", "tuple" or "channel". The default case has the index `len(cases)`.
A receive that takes nothing gives its type's zero value, and for a channel that is None, on which ops block for ever.
The body of `go` takes the values that it uses from the blocks around it, as they are when it starts.

An op that cannot finish takes a step to block its task. Once another task has woken it, it takes a second to finish.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.ops.calling import Occurrence, generator_for
from opstep.runtime.values.ref import INDEX_BITS, Ref
from opstep.runtime.values.tensor import Handle, Tensor, Value, describe, wrap


@dataclass(frozen=True, repr=False)
class Channel(Handle):
    """What a variable holds. The channel's contents are in `Traffic`."""

    position: int
    """That of the step that made it, which tells apart the channels that one op makes in a loop."""
    name: str
    element: Variable = field(compare=False)
    capacity: int

    def __repr__(self) -> str:
        return str(Variable(self.name, kind="channel", items=(self.element,), capacity=self.capacity))


class Case(NamedTuple):
    channel: Channel | None
    message: Ref | None
    """What to send, or None for a receive."""


class Blocked(NamedTuple):
    op: Op
    cases: tuple[Case, ...]

    def __str__(self) -> str:
        wants = [
            ("send on " if message else "receive from ") + (f'"{channel.name}"' if channel else "no channel")
            for channel, message in self.cases
        ]
        return f"{self.op} waits " + (f"to {' or '.join(wants)}" if wants else "for ever")


class Outcome(NamedTuple):
    case: int
    received: Ref | None = None
    closed: bool = False


@dataclass(frozen=True)
class Traffic:
    """The state of all channels, and of the tasks that wait on them."""

    buffers: Mapping[Channel, tuple[Ref, ...]] = field(default_factory=dict)
    closed: frozenset[Channel] = frozenset()
    blocked: Mapping[int, Blocked] = field(default_factory=dict)
    """By task, the longest waiting first."""
    woken: Mapping[int, tuple[Op, Outcome]] = field(default_factory=dict)

    def messages(self) -> set[int]:
        """The keys of the values that are on their way."""
        refs = [
            *(ref for buffer in self.buffers.values() for ref in buffer),
            *(case.message for blocked in self.blocked.values() for case in blocked.cases),
            *(outcome.received for _, outcome in self.woken.values()),
        ]
        return {ref.key for ref in refs if ref is not None}

    def waiter(self, channel: Channel, sending: bool) -> tuple[int, int] | None:
        """The task that has waited longest to send on, or receive from, `channel`, and which of its cases that is."""
        for task, blocked in self.blocked.items():
            for index, case in enumerate(blocked.cases):
                if case.channel == channel and (case.message is not None) == sending:
                    return task, index
        return None

    def waking(self, task: int, outcome: Outcome) -> "Traffic":
        blocked = {other: waiting for other, waiting in self.blocked.items() if other != task}
        return replace(self, blocked=blocked, woken={**self.woken, task: (self.blocked[task].op, outcome)})

    def holding(self, channel: Channel, buffer: tuple[Ref, ...]) -> "Traffic":
        return replace(self, buffers={**self.buffers, channel: buffer})


class Effect(NamedTuple):
    """What a step did to the channels. Its outputs are the op's own, unless it blocked, and then what it offered."""

    before: Traffic
    after: Traffic
    outcome: Outcome | None
    """None when the task blocked."""
    offered: bool = False


def take_effect(
    traffic: Traffic, task: int, op: Op, inputs: Sequence[Value], position: int, occurrence: Occurrence
) -> Effect:
    """Carry out a channel op as far as it can go."""
    if op.type == "channel":
        return Effect(traffic, traffic.holding(_new_channel(op, position), ()), Outcome(0))
    if op.type == "close":
        return Effect(traffic, _close(traffic, _channel(inputs[0])), Outcome(0))
    if task in traffic.woken:
        _, outcome = traffic.woken[task]
        kind, channel, _ = _operands(op, inputs)[outcome.case]
        if outcome.closed and kind == "send" and channel is not None:
            raise ValueError(f'"{channel.name}" was closed while this op waited to send on it')
        woken = {other: result for other, result in traffic.woken.items() if other != task}
        return Effect(traffic, replace(traffic, woken=woken), outcome)

    operands = _operands(op, inputs)
    ready = [index for index, (kind, channel, _) in enumerate(operands) if _can(traffic, channel, kind == "send")]
    finishes = bool(ready or op.attrs.get("default"))
    # The values that the step offers are numbered after its outputs, which it has only if it finishes.
    keys = itertools.count((position << INDEX_BITS) + (len(op.outputs) if finishes else 0))
    cases = tuple(
        Case(channel, _message(channel, value, next(keys)) if kind == "send" else None)
        for kind, channel, value in operands
    )
    if not ready:
        if finishes:
            return Effect(traffic, traffic, Outcome(len(cases)), offered=True)
        return Effect(traffic, replace(traffic, blocked={**traffic.blocked, task: Blocked(op, cases)}), None, True)
    # Go picks among the ready cases at random. Here the seed does, so a replay picks the same one.
    chosen = ready[generator_for(op, occurrence).integers(len(ready))] if len(ready) > 1 else ready[0]
    after, outcome = _transfer(traffic, chosen, cases[chosen])
    return Effect(traffic, after, outcome, offered=True)


def values_of(op: Op, effect: Effect, inputs: Sequence[Value], position: int) -> list[tuple[str, Value]]:
    """What the step writes, by name. A value that it received comes last in `inputs`."""
    if op.type in ("channel", "close"):
        return [(name, _new_channel(op, position)) for name in op.outputs]
    operands, outcome = _operands(op, inputs[: len(op.inputs)]), effect.outcome
    results: list[Value] = []
    if outcome is not None:
        if op.type == "select":
            results.append(wrap(np.array(outcome.case, np.int64)))
        for index, (kind, channel, _) in enumerate(operands):
            if kind == "recv":
                ok = index == outcome.case and outcome.received is not None
                results += [inputs[-1] if ok else channel and _zero(channel.element), wrap(np.array(ok))]
        if len(results) != len(op.outputs):
            raise ValueError(f"the op has {len(op.outputs)} outputs, but needs {len(results)}")
    offers = [(_label(channel), value) for kind, channel, value in operands if kind == "send" and effect.offered]
    return [*zip(op.outputs, results, strict=False), *offers]


def regroup(op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
    """Run "pack" or "unpack"."""
    if op.type == "pack":
        return [tuple(inputs)]
    if op.type != "unpack":
        raise NotImplementedError("there is no such op")
    if not isinstance(inputs[0], tuple):
        raise ValueError(f"a tuple is needed, got {describe(inputs[0])}")
    return inputs[0]


def _operands(op: Op, inputs: Sequence[Value]) -> list[tuple[str, Channel | None, Value]]:
    kinds: Sequence[str] = op.attrs["cases"] if op.type == "select" else (op.type,)
    if len(inputs) != sum(2 if kind == "send" else 1 for kind in kinds) or set(kinds) - {"send", "recv"}:
        raise ValueError("each case takes a channel, and a send takes a value too")
    rest = iter(inputs)
    return [(kind, _channel(next(rest)), next(rest) if kind == "send" else None) for kind in kinds]


def _can(traffic: Traffic, channel: Channel | None, sending: bool) -> bool:
    if channel is None:
        return False
    held = len(traffic.buffers[channel])
    has_room = held < channel.capacity if sending else held > 0
    return has_room or channel in traffic.closed or traffic.waiter(channel, not sending) is not None


def _transfer(traffic: Traffic, index: int, case: Case) -> tuple[Traffic, Outcome]:
    channel, message = case
    assert channel is not None
    buffer = traffic.buffers[channel]
    if message is not None:
        if channel in traffic.closed:
            raise ValueError(f'"{channel.name}" is closed, so nothing can be sent on it')
        if receiver := traffic.waiter(channel, sending=False):
            return traffic.waking(receiver[0], Outcome(receiver[1], message)), Outcome(index)
        return traffic.holding(channel, (*buffer, message)), Outcome(index)
    if sender := traffic.waiter(channel, sending=True):
        offer = traffic.blocked[sender[0]].cases[sender[1]].message
        assert offer is not None
        traffic, buffer = traffic.waking(sender[0], Outcome(sender[1])), (*buffer, offer)
    if not buffer:
        return traffic, Outcome(index, closed=True)
    return traffic.holding(channel, buffer[1:]), Outcome(index, buffer[0])


def _close(traffic: Traffic, channel: Channel | None) -> Traffic:
    if channel is None:
        raise ValueError("there is no channel to close")
    if channel in traffic.closed:
        raise ValueError(f'"{channel.name}" is already closed')
    while waiter := traffic.waiter(channel, sending=True) or traffic.waiter(channel, sending=False):
        traffic = traffic.waking(waiter[0], Outcome(waiter[1], closed=True))
    return replace(traffic, closed=traffic.closed | {channel})


def _new_channel(op: Op, position: int) -> Channel:
    element, capacity = op.attrs["element"], op.attrs.get("capacity", 0)
    if not isinstance(element, Variable) or not isinstance(capacity, int) or capacity < 0:
        raise ValueError("a channel needs an element type, and a capacity of 0 or more")
    return Channel(position, op.outputs[0], element, capacity)


def _channel(value: Value) -> Channel | None:
    if value is not None and not isinstance(value, Channel):
        raise ValueError(f"a channel is needed, got {describe(value)}")
    return value


def _label(channel: Channel | None) -> str:
    return f"sent on {channel.name if channel else 'no channel'}"


def _message(channel: Channel | None, value: Value, key: int) -> Ref:
    if channel is not None and not _conforms(value, channel.element):
        raise ValueError(f'"{channel.name}" carries {channel.element}, not {describe(value)}')
    return Ref(_label(channel), key, value)


def _conforms(value: Value, element: Variable) -> bool:
    if element.kind == "channel":
        return value is None or (
            isinstance(value, Channel)
            and (str(value.element), value.capacity) == (str(element.items[0]), element.capacity)
        )
    if element.kind == "tuple":
        return (
            isinstance(value, tuple) and len(value) == len(element.items) and all(map(_conforms, value, element.items))
        )
    if not isinstance(value, Tensor) or (element.dtype is not None and value.dtype != element.dtype):
        return False
    return element.admits(value.shape)


def _zero(element: Variable) -> Value:
    if element.kind != "tensor":
        return tuple(map(_zero, element.items)) if element.kind == "tuple" else None
    shape, dtype = [size if isinstance(size, int) else 0 for size in element.shape or ()], element.dtype or np.float32
    return wrap(np.full(shape, "", object) if np.dtype(dtype).kind == "O" else np.zeros(shape, dtype))
