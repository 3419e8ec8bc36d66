"""A program while it is being recorded. Names are given at the end, when all of the user's modules are known."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from opstep.runtime.dialects.aten.overloads import DOMAIN, NUMPY_DTYPES
from opstep.runtime.ir.program import EMPTY, Names, Op, Slots, Source, Variable


@dataclass(slots=True, eq=False)
class Value:
    """One value that a tensor had. It becomes a variable."""

    dtype: torch.dtype
    shape: Sequence[int] | None
    device: str
    name: str = ""

    def another(self) -> "Value":
        """A new value of the same type."""
        return Value(self.dtype, self.shape, self.device)

    def variable(self) -> Variable:
        if self.shape is None:
            return Variable(self.name)
        return Variable(self.name, NUMPY_DTYPES[self.dtype], tuple(self.shape))


def value_like(tensor: torch.Tensor) -> Value:
    return Value(tensor.dtype, tuple(tensor.shape), device_name(tensor))


def device_name(tensor: torch.Tensor) -> str:
    return "cpu" if tensor.is_cpu else str(tensor.device)


class Origin(NamedTuple):
    """Where in the user's code an op comes from."""

    source: Source | None = None
    module: torch.nn.Module | tuple[str, ...] = ()
    """The innermost one, or its path where that is known already."""
    in_backward: bool = False
    forward: "Entry | None" = None


@dataclass(slots=True, eq=False)
class Entry:
    """An op whose variables have no names yet."""

    type: str
    slots: Slots
    inputs: Sequence[Value | None]
    attrs: dict[str, Any]
    outputs: Sequence[Value | None]
    origin: Origin
    name: str = ""


class Draft:
    def __init__(self, origin: Callable[[], Origin]) -> None:
        self.entries: list[Entry] = []
        self._origin = origin

    def add(
        self,
        op_type: str,
        slots: Slots,
        inputs: Sequence[Value | None],
        attrs: dict[str, Any],
        outputs: Sequence[Value | None],
    ) -> Entry:
        entry = Entry(op_type, slots, inputs, attrs, outputs, self._origin())
        self.entries.append(entry)
        return entry

    def derive(self, op_type: str, inputs: dict[str, Value], attrs: dict[str, Any], result: Value) -> Value:
        """Add an op with one output."""
        self.add(op_type, slots_of(tuple(inputs), ("result",)), list(inputs.values()), attrs, [result])
        return result

    def check(self, op_type: str, value: Value, expected: Any) -> None:
        """Add a guard."""
        self.add(op_type, slots_of(("self",), ()), [value], {"expected": expected}, [])

    def finish(self, names: Names, path_of: Callable[[torch.nn.Module], tuple[str, ...]]) -> tuple[Op, ...]:
        """Name each op after its type, as torch.fx does, and each value that has no name yet after its op."""
        ops = []
        for entry in self.entries:
            entry.name = names.claim(_plain_name(entry.type))
            for position, value in enumerate(entry.outputs):
                if value is not None and not value.name:
                    value.name = names.claim(f"{entry.name}.{position}") if position else entry.name
            source, module, in_backward, forward = entry.origin
            path = module if isinstance(module, tuple) else path_of(module)
            op = Op(
                entry.name,
                entry.type,
                tuple(["" if value is None else value.name for value in entry.inputs]),
                tuple(["" if value is None else value.name for value in entry.outputs]),
                _attributes(entry),
                DOMAIN,
                module=("backward", *path) if in_backward else path,
                source=source,
                slots=entry.slots,
                forward=None if forward is None else forward.name,
            )
            ops.append(op)
        return tuple(ops)


slots_of = functools.lru_cache(maxsize=4096)(Slots)
"""Ops of a kind share their slots."""


@functools.cache
def _plain_name(op_type: str) -> str:
    return op_type.partition(".")[0].rpartition("::")[2].strip("_")


def _attributes(entry: Entry) -> Mapping[str, Any]:
    """An op that involves no device but the CPU says nothing of devices."""
    attrs, devices = entry.attrs, ["cpu" if value is None else value.device for value in entry.inputs]
    if devices.count("cpu") < len(devices):
        attrs["devices"] = tuple(devices)
    elif attrs.get("device") == "cpu":
        del attrs["device"]
    return MappingProxyType(attrs) if attrs else EMPTY
