"""Channel ops, with each send checked against the channel's type as it is written."""

from collections.abc import Sequence
from typing import Any

from opstep.runtime.building.control import BOOL, INT64
from opstep.runtime.building.graph import Graph
from opstep.runtime.building.literals import as_dtype, as_int, as_shape
from opstep.runtime.building.symbol import Symbol, variable_of
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import OWN_DOMAIN, Variable

Received = tuple[Any, Symbol]
"""A value and `ok`. The value is a symbol, or a tuple of values."""


def element_type(element: Any) -> Variable:
    if isinstance(element, Symbol):
        if variable_of(element).kind not in ("tensor", "channel"):
            raise UsageError(f'A channel cannot carry "{element.name}", which is {variable_of(element)}.')
        known = variable_of(element)
        return Variable("", known.dtype, known.shape, known.kind, items=known.items, capacity=known.capacity)
    if not isinstance(element, tuple | list):
        return Variable("", as_dtype(element))
    if len(element) == 2 and _is_shape(element[1]):
        return Variable("", as_dtype(element[0]), as_shape(element[1]))
    if not element:
        raise UsageError("A tuple that a channel carries must have at least one item.")
    return Variable("", kind="tuple", items=tuple(map(element_type, element)))


def _is_shape(sizes: Any) -> bool:
    """A list is always a shape. A tuple that holds only names is one of dtypes."""
    if isinstance(sizes, tuple):
        return not sizes or any(size is None or isinstance(size, int) for size in sizes)
    return sizes is None or isinstance(sizes, list)


def create(graph: Graph, element: Any, capacity: Any, name: str | None) -> Symbol:
    if (capacity := as_int(capacity, "capacity")) < 0:
        raise UsageError(f"capacity must not be negative, got {capacity}.")
    carried = element_type(element)
    channel = Variable("", kind="channel", items=(carried,), capacity=capacity)
    attrs = {"element": carried, "capacity": capacity}
    return graph.add("channel", [], attrs, [channel], name=name, domain=OWN_DOMAIN)[0]


def send(graph: Graph, channel: Any, value: Any, name: str | None) -> None:
    graph.add("send", [channel, _payload(graph, channel, value)], outputs=[], name=name, domain=OWN_DOMAIN)


def receive(graph: Graph, channel: Any, name: str | None) -> Received:
    value, ok = graph.add("recv", [channel], outputs=[_element(graph, channel), BOOL], name=name, domain=OWN_DOMAIN)
    return _unpacked(graph, value), ok


def close(graph: Graph, channel: Any, name: str | None) -> None:
    _element(graph, channel)
    graph.add("close", [channel], outputs=[], name=name, domain=OWN_DOMAIN)


def select(graph: Graph, cases: Any, default: bool, name: str | None) -> tuple[Symbol, list[Received | None]]:
    if not isinstance(cases, Sequence) or not isinstance(default, bool):
        raise UsageError("select takes a list of cases, and default=True or False.")
    inputs, outputs = [], [INT64]
    for case in cases:
        match case:
            case (str("recv"), channel):
                inputs.append(channel)
                outputs += [_element(graph, channel), BOOL]
            case (str("send"), channel, value):
                inputs += [channel, _payload(graph, channel, value)]
            case _:
                raise UsageError(f'A case is ("recv", channel) or ("send", channel, value), not {case!r}.')
    attrs = {"cases": [case[0] for case in cases], "default": default}
    index, *rest = graph.add("select", inputs, attrs, outputs, name=name, domain=OWN_DOMAIN)
    received = iter(rest)
    return index, [(_unpacked(graph, next(received)), next(received)) if c[0] == "recv" else None for c in cases]


def _element(graph: Graph, channel: Any) -> Variable:
    if not isinstance(channel, Symbol) or variable_of(channel).kind != "channel":
        raise UsageError(f"A channel is needed, not {channel!r}.")
    return variable_of(graph.operand(channel)).items[0]


def _payload(graph: Graph, channel: Any, value: Any) -> Symbol:
    element = _element(graph, channel)

    def packed(value: Any, wanted: Variable) -> Symbol:
        if wanted.kind != "tuple":
            symbol = graph.operand(value, wanted.dtype)
            if _may_be(variable_of(symbol), wanted):
                return symbol
            given = f'"{symbol.name}" is {variable_of(symbol)}'
        elif isinstance(value, tuple | list) and len(value) == len(wanted.items):
            items = list(map(packed, value, wanted.items))
            return graph.add("pack", items, outputs=[wanted], domain=OWN_DOMAIN)[0]
        else:
            given = f"{value!r} is not a tuple of {len(wanted.items)}"
        raise UsageError(f'The channel "{channel.name}" carries {element}, but {given}.')

    return packed(value, element)


def _may_be(given: Variable, wanted: Variable) -> bool:
    """Whatever is still open is checked when the send runs."""
    if "channel" in (given.kind, wanted.kind):
        return str(given) == str(wanted)
    if given.kind != "tensor" or given.optional or (given.dtype is not None and given.dtype != wanted.dtype):
        return False
    if given.shape is None or wanted.shape is None:
        return True
    pairs = zip(given.shape, wanted.shape, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(given.shape) == len(wanted.shape) and not differ


def _unpacked(graph: Graph, value: Symbol) -> Any:
    if variable_of(value).kind != "tuple":
        return value
    items = graph.add("unpack", [value], outputs=variable_of(value).items, domain=OWN_DOMAIN)
    return tuple(_unpacked(graph, item) for item in items)
