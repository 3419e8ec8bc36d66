"""Gradients of matrix products, convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opstep.runtime.building.inference import fixed
from opstep.runtime.building.symbol import Symbol
from opstep.runtime.gradients.movement import scatter
from opstep.runtime.gradients.rule import Backward, rule


def _swapped(g: Backward, x: Symbol, rank: int, first: int = 0) -> Symbol:
    """With the axis `first` and the one after it exchanged."""
    return g.op("Transpose", x, perm=[*range(first), first + 1, first, *range(first + 2, rank)])


@rule("MatMul")
def matmul(g: Backward, dy: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
    if g.rank(b) == 2:  # One product over all rows, rather than one for each item and then their sum.
        rows = [v if len(a.shape or ()) == 2 else g.op("Flatten", v, axis=-1) for v in (a, dy)]
        return [dy @ g.op("Transpose", b), g.op("Gemm", *rows, transA=1)]
    left, right = a, b
    if g.rank(b) == 1:
        right, dy = g.op("Unsqueeze", b, [1]), g.op("Unsqueeze", dy, [-1])
    if g.rank(a) == 1:
        left, dy = g.op("Unsqueeze", a, [0]), g.op("Unsqueeze", dy, [-2])
    ranks = g.rank(left), g.rank(right)
    batch = (g.y.shape or (None,) * max(ranks))[: max(ranks) - 2]
    products = dy @ _swapped(g, right, ranks[1], ranks[1] - 2), _swapped(g, left, ranks[0], ranks[0] - 2) @ dy
    gradients = []
    for product, matrix, operand in zip(products, (left, right), (a, b), strict=True):
        gradient = g.unbroadcast(product, matrix, batch + (matrix.shape or ())[-2:])
        gradients.append(gradient if matrix is operand else g.reshape(gradient, operand))
    return gradients


@rule("Gemm")
def gemm(
    g: Backward,
    dy: Symbol,
    a: Symbol,
    b: Symbol,
    c: Symbol | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> list[Symbol | None]:
    def product(left: Symbol, flip_left: int, right: Symbol, flip_right: int) -> Symbol:
        return g.op("Gemm", left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    return [
        product(b, transB, dy, 1) if transA else product(dy, 0, b, not transB),
        product(dy, 1, a, transA) if transB else product(a, not transA, dy, 0),
        None if c is None else g.unbroadcast(dy if beta == 1 else dy * beta, c),
    ]


@dataclass
class _Sliding:
    """A window that slides over `image` and gives `maps`. The sizes of both may be open until run time."""

    g: Backward
    image: Symbol
    maps: Symbol
    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    group: int = 1

    def __post_init__(self) -> None:
        self.rank = rank = len(self.kernel_shape)
        self.axes = range(2, rank + 2)
        self.strides, self.dilations = self.strides or [1] * rank, self.dilations or [1] * rank
        self.pads = self.pads if self.pads and self.auto_pad != "VALID" else [0] * 2 * rank
        self.same = self.auto_pad.startswith("SAME")

    def spread(self, maps: Symbol, w: Symbol) -> Symbol:
        """The transpose of the convolution with `w`: from the gradient of the maps to that of the image."""
        geometry = {"strides": self.strides, "dilations": self.dilations, "group": self.group}
        size, reach = self._size(self.image), self._reach()
        if not self.same and max(self.strides) == 1:
            return self.g.op("ConvTranspose", maps, w, pads=self.pads, **geometry)
        if not self.same and isinstance(size, np.ndarray) and isinstance(reach, np.ndarray):
            unseen = size + self.pads[: self.rank] + self.pads[self.rank :] - reach
            if unseen.min() >= 0:
                return self.g.op("ConvTranspose", maps, w, pads=self.pads, output_padding=unseen, **geometry)
        whole = self.g.op("ConvTranspose", maps, w, output_padding=np.subtract(self.strides, 1), **geometry)
        before = self._padding()[0]
        return self.g.op("Slice", whole, before, before + size, self.axes)

    def correlate(self, image: Symbol, maps: Symbol) -> Symbol:
        """The gradient of the weights: a convolution of the image with the maps, with the batch as its channels."""
        g, rank, pads = self.g, self.rank + 2, self.pads
        if self.same:
            image = g.op("Pad", image, g.op("Concat", *self._padding(), axis=0), None, self.axes)
            pads = [0] * len(pads)
        if self.group == 1:
            image = _swapped(g, image, rank)
        else:
            grouped = g.op("Reshape", image, g.op("Concat", [0, self.group, -1], g.sizes(image, 2), axis=0))
            grouped = g.op("Transpose", grouped, perm=[2, 1, 0, *range(3, rank + 1)])
            image = g.op("Reshape", grouped, g.op("Concat", [0, -1], g.sizes(image, 2), axis=0))
        geometry = {"strides": self.dilations, "dilations": self.strides, "pads": pads, "group": self.group}
        sums = g.op("Conv", image, _swapped(g, maps, rank), **geometry)
        if (sums.shape or ())[2:] != tuple(self.kernel_shape):
            sums = g.op("Slice", sums, [0] * self.rank, self.kernel_shape, self.axes)
        return _swapped(g, sums, rank)

    def _size(self, x: Symbol) -> Any:
        known = fixed(x.shape and x.shape[2:])
        return self.g.sizes(x, 2) if known is None else np.array(known, np.int64)

    def _reach(self) -> Any:
        """How far the windows extend into the padded image."""
        spans = np.subtract(self.kernel_shape, 1) * self.dilations + 1
        return self._size(self.maps) * np.array(self.strides) + (spans - self.strides)

    def _padding(self) -> tuple[Any, Any]:
        if not self.same:
            return np.array(self.pads[: self.rank]), np.array(self.pads[self.rank :])
        total = self.g.op("Max", self._reach() - self._size(self.image), 0)
        less = total / 2
        return (less, total - less) if self.auto_pad == "SAME_UPPER" else (total - less, less)


def _kernel_shape(w: Symbol, declared: Sequence[int]) -> Sequence[int]:
    if sizes := declared or fixed(w.shape and w.shape[2:]):
        return sizes
    raise NotImplementedError(f'the size of the kernel "{w.name}" is not known')


@rule("Conv")
def conv(
    g: Backward,
    dy: Symbol,
    x: Symbol,
    w: Symbol,
    bias: Any = None,
    *,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> list[Symbol]:
    window = _Sliding(g, x, g.y, _kernel_shape(w, kernel_shape), **geometry)
    return [window.spread(dy, w), window.correlate(x, dy), g.sum(dy, [0, *window.axes], keepdims=0)]


@rule("ConvTranspose")
def conv_transpose(
    g: Backward,
    dy: Symbol,
    x: Symbol,
    w: Symbol,
    bias: Any = None,
    *,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> list[Symbol]:
    window = _Sliding(g, g.y, x, _kernel_shape(w, kernel_shape), **geometry)
    if window.same or output_shape:
        raise NotImplementedError("its padding must be given as pads")
    dx = g.op("Conv", dy, w, **geometry)
    if any(extra >= stride for extra, stride in zip(output_padding, window.strides, strict=False)):
        dx = g.op("Slice", dx, [0] * window.rank, g.sizes(x, 2), window.axes)
    return [dx, window.correlate(dy, x), g.sum(dy, [0, *window.axes], keepdims=0)]


@rule("MaxPool")
def max_pool(g: Backward, dy: Symbol, x: Symbol, *, storage_order: int = 0, **geometry: Any) -> Symbol:
    return scatter(g, dy, x, g.add("MaxPool", [x], geometry, 2)[1])


@rule("AveragePool")
def average_pool(
    g: Backward, dy: Symbol, x: Symbol, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Symbol:
    window = _Sliding(g, x, g.y, **geometry)
    weight = 1 / math.prod(window.kernel_shape)
    if ceil_mode or (not count_include_pad and (window.same or any(window.pads))):
        # Windows at the edge have their own divisors. The mean of ones, over their sum, gives the reciprocal of each.
        ones = g.op("Expand", g.constant(1, x.dtype), g.op("Concat", [1, 1], g.sizes(x, 2), axis=0))
        dy, weight = dy * (g.again(ones)[0] / g.op("LpPool", ones, p=1, ceil_mode=ceil_mode, **geometry)), 1
    planes = g.op("Reshape", dy, g.op("Concat", [-1, 1], g.sizes(g.y, 2), axis=0))
    return g.reshape(window.spread(planes, g.constant(np.full((1, 1, *window.kernel_shape), weight), x.dtype)), x)
