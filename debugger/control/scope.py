"""Names to values, as a user sees them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opstep.control import lookup
from opstep.control.stepper import Stepper
from opstep.runtime.execution.state import Frame
from opstep.runtime.ir.plan import column
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import to_python

ROOT = -1
"""The depth of the scope that holds the main block's weights."""


class Scope(Mapping[str, Any]):
    """The variables that have a value, in this scope or its parents. It follows the session as that moves.

    A value is a `Tensor`, a list for a sequence, a dict for a map, or None for an empty optional.
    """

    def __init__(self, stepper: Stepper, depth: int | None = None) -> None:
        self._stepper, self._fixed_depth = stepper, depth

    @property
    def parent(self) -> Scope | None:
        """The scope around this one. The last of the chain holds the weights."""
        return None if self._depth == ROOT else Scope(self._stepper, self._depth - 1)

    def __getitem__(self, name: str) -> Any:
        with self._stepper.reading():
            refs = self._columns(name)
            values = self._stepper.recaller.values([self._ref(name)] if refs is None else refs)
        shown = [to_python(value, lambda tensor: tensor) for value in values]
        return shown[0] if refs is None else shown

    def __contains__(self, name: object) -> bool:
        with self._stepper.gate:
            return isinstance(name, str) and self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        with self._stepper.gate:
            frames = self._frames()[::-1]
            names = dict.fromkeys(name for frame in frames for name in (*frame.refs, *frame.plan.weights))
            return iter([name for name in names if self._find(name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        with self._stepper.gate:
            names = list(self)
            lines = [f"\n  {name}: {self._ref(name)}" for name in names[:30]]
        return f"<Scope of {len(names):,} variables" + "".join(lines) + ("\n  ...>" if len(names) > 30 else ">")

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    @property
    def _depth(self) -> int:
        top = len(self._stepper.frames) - 1
        return top if self._fixed_depth is None else min(self._fixed_depth, top)

    def _frames(self) -> Sequence[Frame]:
        return self._stepper.frames[: max(self._depth, 0) + 1]

    def _find(self, name: str) -> Ref | None:
        return ref_at_depth(self._stepper, name, self._depth)

    def _ref(self, name: str) -> Ref:
        if ref := self._find(name):
            return ref
        raise lookup.no_value(self._frames(), name)

    def _columns(self, holder: str) -> list[Ref] | None:
        """A feed or fetch holder reads as the list of its columns that are filled."""
        block = self._stepper.program.block
        for names in (block.inputs, block.outputs):
            if names[:1] == (column(holder, 0),) and holder not in self:
                return [ref for name in names if (ref := self._find(name))]
        return None


def ref_at_depth(stepper: Stepper, name: str, depth: int | None = None) -> Ref | None:
    """What a name means in one of the open frames, by default the innermost, or in `ROOT`."""
    frames = stepper.frames if depth is None else stepper.frames[: max(depth, 0) + 1]
    if depth == ROOT and name not in frames[0].plan.weights:
        return None
    return lookup.find_ref(stepper.state, frames, name)
