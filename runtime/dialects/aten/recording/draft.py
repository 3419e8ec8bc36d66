"""A program while it is being recorded. Names are given at the end, when all of the user's modules are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from opstep.runtime.dialects.aten.overloads import DOMAIN, NUMPY_DTYPES
from opstep.runtime.ir.program import Names, Op, Slots, Source, Variable


@dataclass(slots=True, eq=False)
class Value:
    """One value that a tensor had. It becomes a variable."""

    dtype: torch.dtype
    shape: Sequence[int] | None
    device: torch.device
    name: str = ""

    def another(self) -> "Value":
        """A new value of the same type."""
        return Value(self.dtype, self.shape, self.device)

    def variable(self) -> Variable:
        if self.shape is None:
            return Variable(self.name)
        return Variable(self.name, NUMPY_DTYPES[self.dtype], tuple(self.shape))


def value_like(tensor: torch.Tensor) -> Value:
    return Value(tensor.dtype, tensor.shape, tensor.device)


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
    slots: Sequence[str]
    inputs: Sequence[Value | None]
    attrs: dict[str, Any]
    outputs: Sequence[tuple[str, Value | None]]
    origin: Origin
    name: str = ""


class Draft:
    def __init__(self, origin: Callable[[], Origin]) -> None:
        self.entries: list[Entry] = []
        self._origin = origin

    def add(
        self,
        op_type: str,
        slots: Sequence[str],
        inputs: Sequence[Value | None],
        attrs: dict[str, Any],
        outputs: Sequence[tuple[str, Value | None]] = (),
    ) -> Entry:
        if any(value is not None and value.device.type != "cpu" for value in inputs):
            attrs["devices"] = tuple("cpu" if value is None else str(value.device) for value in inputs)
        elif attrs.get("device") == "cpu":
            del attrs["device"]
        entry = Entry(op_type, slots, inputs, attrs, outputs, self._origin())
        self.entries.append(entry)
        return entry

    def derive(self, op_type: str, inputs: dict[str, Value], attrs: dict[str, Any], result: Value) -> Value:
        """Add an op with one output."""
        self.add(op_type, list(inputs), list(inputs.values()), attrs, [("result", result)])
        return result

    def finish(self, names: Names, path_of: Callable[[torch.nn.Module], tuple[str, ...]]) -> tuple[Op, ...]:
        """Name each op after its type, as torch.fx does, and each value that has no name yet after its op."""
        ops = []
        for entry in self.entries:
            entry.name = names.claim(entry.type.partition(".")[0].rpartition("::")[2].strip("_"))
            for position, (_, value) in enumerate(entry.outputs):
                if value is not None and not value.name:
                    value.name = names.claim(f"{entry.name}.{position}") if position else entry.name
            origin = entry.origin
            path = origin.module if isinstance(origin.module, tuple) else path_of(origin.module)
            op = Op(
                entry.name,
                entry.type,
                tuple("" if value is None else value.name for value in entry.inputs),
                tuple("" if value is None else value.name for _, value in entry.outputs),
                MappingProxyType(entry.attrs),
                DOMAIN,
                module=("backward", *path) if origin.in_backward else path,
                source=origin.source,
                slots=Slots(tuple(entry.slots), tuple(slot for slot, _ in entry.outputs)),
                forward=None if origin.forward is None else origin.forward.name,
            )
            ops.append(op)
        return tuple(ops)
