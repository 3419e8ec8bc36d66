"""Changes that a user makes to a run. Each can be applied to the state at its position, and taken back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from opstep.runtime.errors import FeedError, UsageError, did_you_mean
from opstep.runtime.execution.state import Override, State
from opstep.runtime.feeds.checking import Given, converted_to, fit, mismatch
from opstep.runtime.ir.plan import STAND_INS
from opstep.runtime.ir.program import OWN_DOMAIN, Op, Variable
from opstep.runtime.ops.dialect import kernel_of
from opstep.runtime.ops.user_kernels import from_user, user_kernels
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, host_copy, lod_of, tensors_in, with_lod, wrap


@dataclass(frozen=True)
class VariableEdit:
    position: int
    name: str
    frame: tuple[int, int]
    """The task, and which of its frames holds the variable."""
    before: Ref | None
    after: Ref
    feed: tuple[int, Given] | None = None
    """The column and what it now holds, when the edit is to the feed holder."""

    def apply(self, state: State) -> None:
        state.tasks[self.frame[0]][self.frame[1]].refs[self.after.name] = self.after
        if self.before is not None:
            state.live.pop(self.before.key, None)

    def revert(self, state: State) -> None:
        refs = state.tasks[self.frame[0]][self.frame[1]].refs
        if self.before is None:
            del refs[self.after.name]
        else:
            refs[self.after.name] = self.before


@dataclass(frozen=True)
class WeightEdit:
    position: int
    name: str
    before: Mapping[Ref, Ref]
    weight: Ref
    after: Ref

    def apply(self, state: State) -> None:
        STAND_INS.update(tensors_in(self.after.pinned))
        state.weights = {**self.before, self.weight: self.after}

    def revert(self, state: State) -> None:
        state.weights = self.before


@dataclass(frozen=True)
class OpEdit:
    position: int
    name: str
    before: Mapping[str, Override]
    after: Override

    def apply(self, state: State) -> None:
        state.overrides = {**self.before, self.name: self.after}

    def revert(self, state: State) -> None:
        state.overrides = self.before


Edit = VariableEdit | WeightEdit | OpEdit


def replacement(data: Any, like: Variable) -> Given:
    """`data` as a value of the type of `like`. Unlike in a feed, any float may stand for another if it fits."""
    if like.kind == "tensor" and like.dtype in FLOATS and hasattr(data, "dtype"):
        array = host_copy(data)
        if array.dtype in FLOATS and (converted := converted_to(array, like.dtype)) is not None:
            data = with_lod(wrap(converted), lod_of(data))
    given = fit(data, like)
    if given.problem:
        raise FeedError(f"Cannot set {mismatch(given)}")
    return given


def type_of(name: str, value: Value) -> Variable:
    if isinstance(value, Tensor):
        return Variable(name, value.dtype, value.shape)
    if isinstance(value, tuple):
        return Variable(name, value[0].dtype if value and isinstance(value[0], Tensor) else None, kind="sequence")
    return Variable(name, kind="tensor" if value is None else "map", optional=value is None)


def with_part(name: str, value: Value, index: Any, data: Any) -> Tensor:
    """A copy of a tensor with `data` at `index`."""
    if not isinstance(value, Tensor):
        raise UsageError(f'"{name}" is not a tensor, so it cannot be set by index.')
    part = replacement(data, Variable(name, value.dtype)).value
    assert isinstance(part, Tensor)
    array = np.array(value)
    try:
        array[index] = part.numpy()[()]
    except (IndexError, ValueError, TypeError) as error:
        raise UsageError(f'Cannot set "{name}" at {index!r}: {error}.') from error
    return with_lod(wrap(array), lod_of(value))


def override(
    op: Op, before: Override | None, attrs: Mapping[str, Any], function: Callable[..., Any] | None
) -> Override:
    """`op` with `attrs` changed, where None removes one, and with `function` as its kernel."""
    if op.domain == OWN_DOMAIN or (attrs and "function" in op.blocks and function is None):
        raise UsageError(f"{op} has no attributes to change. Edit the values or the ops that it runs.")
    op, kernel = before or (op, None)
    kernel = kernel if function is None else from_user(function)
    runner = kernel or user_kernels().get((op.domain, op.type)) or kernel_of(op)
    accepted = None if runner is None else runner.keywords
    for name in attrs:
        if accepted is not None and name not in accepted and name not in op.attrs:
            raise UsageError(f'{op} takes no attribute "{name}".{did_you_mean(name, accepted)}')
    merged = {name: _attribute(value) for name, value in {**op.attrs, **attrs}.items() if value is not None}
    if kernel is not None and accepted is not None:  # A stand-in takes only the attributes that it cares about.
        merged = {name: value for name, value in merged.items() if name in accepted}
    return Override(replace(op, attrs=MappingProxyType(merged)), kernel)


def _attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_attribute, value))
    if isinstance(value, np.generic):
        return value.item()
    return Tensor(value).numpy() if isinstance(value, np.ndarray) else value
