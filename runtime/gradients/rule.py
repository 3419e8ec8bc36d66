"""The table of gradient rules, and what a rule has to work with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from opstep.runtime.building.graph import Graph, types_of
from opstep.runtime.building.inference import Shape, fixed
from opstep.runtime.building.literals import as_tensor
from opstep.runtime.building.symbol import Symbol, state_of
from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.values.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By the type of a standard op.

A rule takes a `Backward`, the gradient of the op's first output, the op's inputs by position and its attributes by
keyword. It returns the gradient of the first input, or a list that goes by input, where None stands for zeros. The
ops that only serve gradients that nobody asked for are dropped afterwards. It raises NotImplementedError, with the
reason, for a form of the op that it does not cover.
"""

FLAT = {
    *("Ceil", "Floor", "Round", "Sign", "Hardmax", "Shape", "Size"),
    *("EyeLike", "Bernoulli", "RandomNormalLike", "RandomUniformLike"),
}
"""Ops whose gradient is zero wherever it exists."""


def rule(*op_types: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


class Backward(Graph):
    """The ops of a backward pass."""

    forward: Op
    """The op whose rule is at work."""
    inputs: Sequence[Symbol | None]
    outputs: Sequence[Symbol | None]
    gradients: Sequence[Symbol | None]
    """Those of `outputs`, with None for one that the loss does not depend on."""

    def __init__(self, opset: int) -> None:
        super().__init__("backward", opset)
        self.module = ("backward",)
        self._constants: dict[tuple[Any, ...], Symbol] = {}

    @property
    def y(self) -> Symbol:
        """The forward op's first output."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def again(self, *inputs: Any, outputs: int = 1, **attrs: Any) -> list[Symbol]:
        """The forward op, on other inputs."""
        return self.add(
            self.forward.type, inputs, {**self.forward.attrs, **attrs}, outputs, version=self.forward.version
        )

    def constant(self, value: Any, dtype: DType | None = None) -> Symbol:
        array = as_tensor(value, dtype).numpy()
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = super().constant(array)
        return self._constants[key]

    def ints(self, values: Any) -> Symbol:
        """A list of axes or sizes, whether an op had it as an attribute or as an input."""
        return values if isinstance(values, Symbol) else self.constant(list(values), np.dtype(np.int64))

    def sizes(self, x: Symbol, start: int = 0, end: int | None = None) -> Symbol:
        """`x.shape[start:end]`, as a constant where that is known."""
        known = fixed(x.shape and x.shape[start:end])
        return self.op("Shape", x, start=start or None, end=end) if known is None else self.ints(known)

    def rank(self, x: Symbol) -> int:
        if x.shape is None:
            raise NotImplementedError(f'the rank of "{x.name}" is not known')
        return len(x.shape)

    def full(self, like: Symbol, value: float) -> Symbol:
        return self.op("Expand", self.constant(value, like.dtype), self.sizes(like))

    def reshape(self, x: Symbol, like: Symbol) -> Symbol:
        return self.op("Reshape", x, self.sizes(like), allowzero=1)

    def sum(self, x: Symbol, axes: Any, keepdims: int = 1) -> Symbol:
        if isinstance(axes, Symbol):
            return self.op("ReduceSum", x, axes, keepdims=keepdims, noop_with_empty_axes=1)
        return self.op("ReduceSum", x, self.ints(axes), keepdims=keepdims) if axes else x

    def unbroadcast(self, gradient: Symbol, x: Symbol, shape: Shape = None) -> Symbol:
        """Sum over the axes along which `x` was repeated to make `shape`, by default that of the forward output."""
        shape = self.y.shape if shape is None else shape
        if x.shape == ():
            return gradient if shape == () else self.op("ReduceSum", gradient, keepdims=0)
        if x.shape is None or shape is None:
            sizes = self.sizes(x)
            missing = self.op("Shape", self.op("Shape", gradient)) - self.op("Shape", sizes)
            aligned = self.op("Concat", self.op("Expand", 1, missing), sizes, axis=0)
            axes = self.op("Squeeze", self.op("NonZero", aligned == 1), [0])
            return self.op("Reshape", self.sum(gradient, axes), sizes, allowzero=1)
        lead = len(shape) - len(x.shape)
        gradient = self.sum(gradient, range(lead), keepdims=0)
        differing = {axis: n for axis, n in enumerate(x.shape) if n != shape[lead + axis]}
        if fixed(tuple(differing.values())) is None:
            return self.sum(gradient, self.op("Compress", range(len(x.shape)), self.sizes(x) == 1))
        return self.sum(gradient, [axis for axis, n in differing.items() if n == 1])

    def _stamp(self, op: Op) -> Op:
        return replace(op, source=self.forward.source, forward=self.forward.name)

    def _infer(self, op: Op, operands: Sequence[Symbol | None]) -> list[Variable]:
        """A model with a fault still gets its backward pass, so that the fault can be stepped to."""
        try:
            return types_of(op, operands)
        except ValueError:
            return [Variable("", self.y.dtype)] * len(op.outputs)


def value_of(symbol: Any) -> Any:
    """An attribute or a constant input as an array, or None if it is computed at run time."""
    if isinstance(symbol, Symbol):
        constant = state_of(symbol).constant
        return None if constant is None else constant.numpy()
    return np.asarray(symbol)
