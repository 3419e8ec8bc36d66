"""What an op can declare about its meaning, and the declarations that many ops share.

    @kernel("Log", Semantics(elementwise=True, pole=True))
    @kernel("Gather", GATHER.but(roles={"indices": 1}))

Analyses and views get a declaration from `semantics.semantics_of`. Whatever an op leaves out is unknown, not denied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from opstep.runtime.ir.program import Op
from opstep.runtime.ops.operands import Operands, Role, Roles
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType

Family: TypeAlias = Literal["layer", "norm", "pool", "activation", "quantize", "data", "shape", "math"]
Axes: TypeAlias = tuple[int, ...]
InputAxis: TypeAlias = tuple[int, int]
"""The position of an input, and one of its axes."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Semantics:
    """What an op means. Words in quotes are roles of its operands, and "the result" is its first output."""

    family: Family = "math"
    """Ops of one family share a colour in the graph. A "layer" does enough arithmetic to be worth threads."""
    roles: Roles = field(default_factory=dict)
    """Where the operands are. Unless the op has slots, "data" is its first input."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For attributes that an op leaves out. The kernel's own defaults need not be repeated."""

    # Arithmetic.
    elementwise: bool = False
    """Each element of the result comes from the elements at its own index, once the operands are broadcast."""
    pole: bool = False
    """The exact result is infinite for some finite operands, so an infinity need not be an overflow."""
    adds: bool = False
    """The result is the sum or the difference of the operands."""
    divides: bool = False
    """The result is a quotient or a remainder, by the "divisor". With integers, a processor may trap."""
    selects: bool = False
    """Each element is that of "if_true" or of "if_false", as the "condition" says."""
    decides: bool = False
    """The result is a choice, such as an index or a truth, which the least change of an operand can flip."""
    tests_finite: bool = False
    """The op asks whether numbers are NaN or infinite, and so is not misled by them."""

    # Combining many elements.
    axes: Callable[[Operands], Axes | None] | None = None
    """The axes of "data" along which elements are combined or compared."""
    softmax: bool = False
    """The op normalises exponentials along `axes`, so a row that is all -inf gives NaN."""
    normalizes: bool = False
    """The op divides "data" by a size that it computes from the squares of "data"."""
    accumulates: Callable[[Operands, HostArray], HostArray] | None = None
    """Given the result too: in float64, the sums that a kernel holds before it divides them or takes their root."""

    # Moving elements.
    copies: bool = False
    """Each element of the result is an element of "data"."""
    rearranges: bool = False
    """The result has every element of "data" once, so that only the layout changes."""
    reshapes: bool = False
    """The elements keep their order too. In "sizes", -1 stands for the rest, and 0 for the size of "data" there."""
    slices: bool = False
    """The op takes from "starts" to "ends" on "axes", by default the first ones, and clamps an end that is too far."""
    indexes: bool = False
    """The op reads or writes "table" at "indices", which run along `axes`."""
    source_axis: Callable[[Operands, int], InputAxis | None] | None = None
    """Given an axis of the result: the input's axis that it has its size from, if one does."""

    # Shapes, constants and dtypes.
    measures: Literal["sizes", "count"] | None = None
    """The op reads only the shape of "data", and gives its sizes from the axis "starts" on, or its element count."""
    fills: bool = False
    """The result is a stored constant, the "value"."""
    casts: bool = False
    """The result has the numbers of "data" in another dtype."""
    reinterprets: bool = False
    """The result has the bits of "data" in another dtype."""
    result_dtype: Callable[[Op], DType] | None = None
    """For an op that is told its result's dtype by the attribute "dtype", as a cast is: that dtype."""
    with_result_dtype: Callable[[Op, DType], Op] | None = None
    """The same op with that attribute changed."""
    quantizes: bool = False
    """The result stands for (result - "zero_point") * "scale", where a vector runs along "axis".

    An op that is given no scale chooses one, and its next outputs are the scale and the zero point.
    """
    dequantizes: bool = False
    """The result is ("data" - "zero_point") * "scale", where a vector runs along "axis"."""

    def but(self, *, roles: Roles | None = None, **changes: Any) -> Semantics:
        """A copy with some fields changed, and with more roles."""
        return replace(self, roles={**self.roles, **(roles or {})}, **changes)

    def operands(self, op: Op, inputs: Sequence[Any] = ()) -> Operands:
        return Operands(op, self.roles, self.defaults, inputs)


# Rules for `axes`.


def one_axis(operands: Operands) -> Axes | None:
    shape, axis = operands.shape("data"), operands.number("axis")
    return (axis % len(shape),) if shape and axis is not None else None


def from_axis_on(operands: Operands) -> Axes | None:
    first = one_axis(operands)
    return first and tuple(range(first[0], len(operands.shape("data") or ())))


def listed_axes(operands: Operands) -> Axes | None:
    """Those in "axes", or all if it names none."""
    shape, axes = operands.shape("data"), operands.numbers("axes")
    if shape is None or (axes is None and operands.positions("axes")):
        return None
    return tuple(sorted({axis % len(shape) for axis in axes})) if axes and shape else tuple(range(len(shape)))


def image_axes(operands: Operands) -> Axes | None:
    shape = operands.shape("data")
    return None if shape is None else tuple(range(2, len(shape)))


# Rules for `accumulates`.


def result_itself(operands: Operands, result: HostArray) -> HostArray:
    return result.astype(np.float64)


def sums_of(
    terms: Callable[[HostArray, Axes], HostArray], axes: Callable[[Operands], Axes | None]
) -> Callable[[Operands, HostArray], HostArray]:
    """The rule for an op that adds up `terms(data, axes)` along the axes."""

    def sums(operands: Operands, result: HostArray) -> HostArray:
        data, chosen = np.asarray(operands.array("data"), np.float64), axes(operands) or ()
        return np.asarray(terms(data, chosen).sum(chosen))

    return sums


def plain_values(data: HostArray, axes: Axes) -> HostArray:
    return data


def squares(data: HostArray, axes: Axes) -> HostArray:
    return data * data


def squared_deviations(data: HostArray, axes: Axes) -> HostArray:
    return squares(data - data.mean(axes, keepdims=True), axes) if data.size else data


# Rules for `source_axis`.


def axis_of(operands: Operands, role: Role, axis: int) -> InputAxis | None:
    position = operands.position(role)
    return None if position is None else (position, axis)


def same_axis(operands: Operands, axis: int) -> InputAxis | None:
    return axis_of(operands, "data", axis)


def broadcast_source(operands: Operands, axis: int) -> InputAxis | None:
    shapes = {i: value.shape for i, value in enumerate(operands.inputs) if getattr(value, "shape", None) is not None}
    rank = max(map(len, shapes.values()), default=0)
    for position in shapes:
        if axis in (axes := operands.broadcast_axes(position, rank)):
            return position, axes.index(axis)
    return None


def permuted_source(operands: Operands, axis: int) -> InputAxis | None:
    """The permutation is "axes", and reverses the axes if it is left out."""
    rank = len(operands.shape("data") or ())
    order = operands.numbers("axes") or range(rank)[::-1]
    return axis_of(operands, "data", order[axis] % rank) if rank else None


def gathered_source(operands: Operands, axis: int) -> InputAxis | None:
    """The axes of "indices" take the place of the one axis that they index."""
    indexed, indices = one_axis(operands), operands.shape("indices")
    if indexed is None or indices is None:
        return None
    if axis < indexed[0]:
        return axis_of(operands, "data", axis)
    if axis < indexed[0] + len(indices):
        return axis_of(operands, "indices", axis - indexed[0])
    return axis_of(operands, "data", axis - len(indices) + 1)


def product_source(left_transposed: str = "", right_transposed: str = "") -> Callable[..., InputAxis | None]:
    """The rule for a matrix product, given the attributes that say whether each factor is transposed."""

    def source(operands: Operands, axis: int) -> InputAxis | None:
        left, right = operands.shape("data") or (), operands.shape("weights") or ()
        if len(left) < 2 or len(right) < 2:
            return None
        back = max(len(left), len(right)) - axis
        if back == 1:
            return axis_of(operands, "weights", len(right) - (2 if operands.attribute(right_transposed) else 1))
        if back == 2:
            return axis_of(operands, "data", len(left) - (1 if operands.attribute(left_transposed) else 2))
        if back <= len(left) and (back > len(right) or left[-back] != 1):
            return axis_of(operands, "data", len(left) - back)
        return axis_of(operands, "weights", len(right) - back)

    return source


def convolved_source(operands: Operands, axis: int) -> InputAxis | None:
    """For channels first. The sizes of the image are the op's own making."""
    return {0: axis_of(operands, "data", 0), 1: axis_of(operands, "weights", 0)}.get(axis)


NEUTRAL = Semantics()
ELEMENTWISE = Semantics(elementwise=True, source_axis=broadcast_source)
ACTIVATION = ELEMENTWISE.but(family="activation")
COMPARISON = ELEMENTWISE.but(decides=True)
CAST = ELEMENTWISE.but(family="shape", casts=True)
COPY = Semantics(family="data", copies=True)
REARRANGE = Semantics(family="shape", copies=True, rearranges=True)
RESHAPE = REARRANGE.but(reshapes=True)
IDENTITY = RESHAPE.but(elementwise=True, source_axis=same_axis)
TRANSPOSE = REARRANGE.but(source_axis=permuted_source)
GATHER = COPY.but(indexes=True, axes=one_axis, source_axis=gathered_source)
PRODUCT = Semantics(family="layer", accumulates=result_itself)
SOFTMAX = Semantics(family="activation", softmax=True, axes=one_axis, source_axis=same_axis)
NORM = Semantics(family="norm", normalizes=True, source_axis=same_axis)
