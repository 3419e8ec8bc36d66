"""Single elements of recorded values: finding them, reading them and spelling them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import INDEX_MASK, Ref
from opstep.runtime.values.tensor import Tensor, Value, lod_of, tensors_in, with_lod, wrap


@dataclass(frozen=True)
class Element:
    ref: Ref
    index: tuple[int, ...]
    item: int = 0
    """Which tensor, if the value is a sequence."""

    @property
    def slot(self) -> int:
        """Which output of its step holds the element."""
        return self.ref.key & INDEX_MASK

    def of(self, value: Value) -> Any:
        number = list(tensors_in(value))[self.item][self.index]
        return float(number) if getattr(number, "dtype", None) in FLOATS else np.asarray(number).item()

    def __str__(self) -> str:
        item = "" if self.ref.shape is not None else f"[{self.item}]"
        return f'"{self.ref.name}"{item}' + (str(list(self.index)) if self.index else "")


def mapped(value: Value, change: Callable[[int, HostArray], HostArray]) -> Value:
    """`value` with each tensor changed, given its number in the sequence."""
    items = count()

    def visit(part: Value) -> Value:
        if isinstance(part, Tensor):
            return with_lod(wrap(np.asarray(change(next(items), part.numpy()))), lod_of(part))
        return tuple(map(visit, part)) if isinstance(part, tuple) else part

    return visit(value)


def arrays(value: Value) -> list[HostArray]:
    return [tensor.numpy() for tensor in tensors_in(value)]


def first_element(ref: Ref, masks: Sequence[HostArray]) -> Element | None:
    """The first element that the masks, one for each tensor of the value, select."""
    for item, mask in enumerate(masks):
        if mask.any():
            return Element(ref, tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))), item)
    return None


def is_nan(array: HostArray) -> HostArray:
    return np.asarray(np.isnan(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def is_inf(array: HostArray) -> HostArray:
    return np.asarray(np.isinf(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def non_finite(array: HostArray) -> HostArray:
    return np.asarray(~np.isfinite(array)) if array.dtype in FLOATS else np.zeros(array.shape, bool)


def spelled(number: Any) -> str:
    return f"{number:.6g}".replace("nan", "NaN") if isinstance(number, float) else repr(number)
