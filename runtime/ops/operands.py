"""Finding an op's operands by their roles, whether its format has them by position, by slot or as attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal, TypeAlias

import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, tensors_in

Role: TypeAlias = Literal[
    "data",  # What the op works on. It is the left factor of a product.
    "table",  # What "indices" point into. Unless an op says otherwise, that is "data".
    "weights",  # The right factor of a product, the filter of a convolution, the scale of a norm.
    "bias",
    "like",  # The op reads only its shape or its dtype.
    "condition",
    "if_true",
    "if_false",
    "divisor",
    "indices",
    "updates",
    "mask",  # It says which keys an attention may look at.
    "heads",  # Into how many equal parts an attention cuts the last axis of its result.
    "value",  # The number that a fill repeats.
    "dtype",
    "scale",
    "zero_point",
    "block_size",
    "epsilon",
    "broadcast_axis",  # The operand of lower rank lines up from this axis of the other. -1 means at the end.
    "sizes",  # The shape of the result.
    "axis",
    "axes",
    "starts",
    "ends",
    "steps",
    "amounts",  # Other numbers that set the result's size, such as pads, repeats or TopK's k.
]

STEERING: tuple[Role, ...] = ("sizes", "axis", "axes", "starts", "ends", "steps", "amounts")
"""The roles of operands that serve as sizes, axes or bounds, and not as data."""

Place: TypeAlias = int | str | EllipsisType
"""The position of an input, the name of a slot or else of an attribute, or `...` for all inputs."""

Roles: TypeAlias = Mapping[Role, Place | tuple[Place, ...]]
"""Of several places, the first that the op has counts. A role that is not listed is looked for under its own name."""


@dataclass(frozen=True)
class Operands:
    """An op with what is known of its inputs. Each method answers None, or (), where it cannot tell."""

    op: Op
    roles: Roles
    defaults: Mapping[str, Any]
    inputs: Sequence[Any] = ()
    """One for each of the op's inputs, or none. For questions about shapes, anything with a `shape` will do."""

    def positions(self, role: Role) -> tuple[int, ...]:
        """Where the role's variables are among the op's inputs. A slot may hold several."""
        names, slots = self.op.inputs, self.op.slots
        for place in self._places(role):
            found: Sequence[int]
            if isinstance(place, str):
                found = [position for position, slot in enumerate(slots.inputs if slots else ()) if slot == place]
            elif isinstance(place, int):
                found = [place] if place < len(names) else []
            else:
                found = range(len(names))
            if given := tuple(position for position in found if names[position]):
                return given
        return ()

    def position(self, role: Role) -> int | None:
        return next(iter(self.positions(role)), None)

    def steering(self) -> frozenset[int]:
        """The positions of the inputs that serve as sizes, axes or bounds."""
        return frozenset(position for role in STEERING for position in self.positions(role))

    def input(self, role: Role) -> Any:
        position = self.position(role)
        return self.inputs[position] if position is not None and self.inputs else None

    def shape(self, role: Role) -> tuple[int, ...] | None:
        return getattr(self.input(role), "shape", None)

    def attribute(self, name: str) -> Any:
        """The attribute's value, or the kernel's default for it."""
        return self.op.attrs.get(name, self.defaults.get(name))

    def array(self, role: Role) -> HostArray | None:
        """The role's numbers, from its input or else from its attribute. A list of tensors is joined to a vector."""
        if positions := self.positions(role):
            values = [self.inputs[position] for position in positions] if self.inputs else [None]
            if not all(isinstance(value, Tensor | tuple) for value in values):
                return None
            arrays = [tensor.numpy() for value in values for tensor in tensors_in(value)]
            if len(values) == 1 and isinstance(values[0], Tensor):
                return arrays[0]
            return np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0, np.int64)
        given = (self.attribute(place) for place in self._places(role) if isinstance(place, str))
        return next((np.asarray(value) for value in given if value is not None), None)

    def numbers(self, role: Role) -> list[Any] | None:
        array = self.array(role)
        return None if array is None else list(array.ravel().tolist())

    def number(self, role: Role) -> Any:
        numbers = self.numbers(role)
        return numbers[0] if numbers is not None and len(numbers) == 1 else None

    def broadcast_axes(self, position: int, rank: int) -> tuple[int | None, ...]:
        """For each axis of an elementwise op's input, the axis of the result that it runs along. None is for size 1."""
        shape = self.inputs[position].shape
        first = self.number("broadcast_axis")
        if first is None or first == -1 or len(shape) == rank:
            first = rank - len(shape)
        return tuple(None if size == 1 else first + axis for axis, size in enumerate(shape))

    def broadcast_index(self, position: int, index: Sequence[int]) -> tuple[int, ...]:
        """The element of an elementwise op's input that went into the result's element at `index`."""
        return tuple(0 if axis is None else index[axis] for axis in self.broadcast_axes(position, len(index)))

    def _places(self, role: Role) -> tuple[Place, ...]:
        if role == "table" and role not in self.roles:
            role = "data"
        places = self.roles.get(role, 0 if role == "data" and self.op.slots is None else role)
        return places if isinstance(places, tuple) else (places,)
