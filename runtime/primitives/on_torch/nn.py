"""Torch's convolution, pooling, normalisation and activation functions."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from opstep.runtime.primitives import activations, convolve, gaussian, pooling, products, reductions
from opstep.runtime.primitives.arrays import NeedsHost
from opstep.runtime.primitives.buffers import room
from opstep.runtime.primitives.on_torch.arrays import in_host_memory, packed
from opstep.runtime.primitives.sliding import Sizes, Window, fold, unfold
from opstep.runtime.values.device import Array

CONVOLVE = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
CONVOLVE_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}
MAX_POOL = {2: torch.max_pool2d, 3: torch.max_pool3d}
AVERAGE_POOL = {2: functional.avg_pool2d, 3: functional.avg_pool3d}
SHORT_SUM = 64
"""In a pool, and in a softmax along any axis but the last, torch keeps one running sum. A longer one loses digits."""


def _within(y: Array, sizes: Sizes) -> Array:
    return y if y.shape[2:] == sizes else y[(..., *map(slice, sizes))]


def _pooled(y: torch.Tensor) -> Array:
    """For a function that takes no `out`. The copy costs less than fresh pages for every result would."""
    out = room(y)
    return y if out is None else out.copy_(y)


def _padded(x: torch.Tensor, window: Window, fill: float, most: Sizes | None) -> tuple[torch.Tensor, Sizes]:
    """The input and the padding left for torch, which pads both ends alike and pools with at most half a kernel."""
    enough = all(r <= n + 2 * b for r, n, b in zip(window.reach, window.size, window.before, strict=True))
    if enough and (most is None or all(b <= k // 2 for b, k in zip(window.before, most, strict=True))):
        return x, window.before
    return window.pad(x, fill), (0,) * len(window.size)


@convolve.convolve.register
def _convolve(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, window: Window, group: int) -> Array:
    if len(window.size) not in CONVOLVE:
        weights = w.reshape(group, w.shape[0] // group, -1)
        y = weights @ unfold(x, window).reshape(x.shape[0], group, weights.shape[2], -1)
        y = y.reshape(x.shape[0], w.shape[0], -1)
        return (y if bias is None else y + bias[:, None]).reshape(*y.shape[:2], *window.output)
    if window.pointwise and group == len(x) == 1 and in_host_memory(x):
        weights, columns = w.flatten(1), x.reshape(x.shape[1], -1)
        y = torch.mm(weights, columns, out=room(x, (len(w), columns.shape[1])))
        return (y if bias is None else y.add_(bias.unsqueeze(1))).view(1, -1, *window.output)
    x, padding = _padded(x, window, 0, None)
    bias = None if bias is None else packed(bias)
    y = CONVOLVE[len(window.size)](packed(x), packed(w), bias, window.strides, padding, window.dilations, group)
    return _pooled(_within(y, window.output))


@convolve.convolve_transposed.register
def _convolve_transposed(x: torch.Tensor, w: torch.Tensor, window: Window, group: int) -> Array:
    # On the CPU, torch is slow at windows that do not overlap, which only need putting in place.
    if len(window.size) not in CONVOLVE_TRANSPOSED or (window.kernel == window.strides and in_host_memory(x)):
        return fold(convolve.spread(x, w, window, group), window)
    y = CONVOLVE_TRANSPOSED[len(window.size)](packed(x), packed(w), None, window.strides, 0, 0, group, window.dilations)
    if window.extent != window.reach:
        ends = zip(window.extent[::-1], window.reach[::-1], strict=True)
        y = functional.pad(y, [n for extent, reach in ends for n in (0, extent - reach)])
    return _pooled(y[window.interior])


@pooling.window_max.register
def _window_max(x: torch.Tensor, window: Window) -> Array:
    if len(window.size) not in MAX_POOL or not x.is_floating_point() or not x.numel() or in_host_memory(x):
        return pooling.window_max.dispatch(object)(x, window)
    x, padding = _padded(x, window, -torch.inf, window.kernel)
    return _within(MAX_POOL[len(padding)](x, window.kernel, window.strides, padding, window.dilations), window.output)


@pooling.window_sum.register
def _window_sum(x: torch.Tensor, window: Window) -> Array:
    large = math.prod(window.kernel) > SHORT_SUM
    if len(window.size) not in AVERAGE_POOL or max(window.dilations) > 1 or large or not x.numel():
        return pooling.window_sum.dispatch(object)(x, window)
    y = AVERAGE_POOL[len(window.size)](window.pad(x), window.kernel, window.strides, divisor_override=1)
    return _within(y, window.output)


def _floats_only(x: torch.Tensor) -> None:
    if not x.is_floating_point():
        raise NeedsHost("a GPU has no integer matrix product")


@products.product.register
def _product(a: torch.Tensor, b: torch.Tensor) -> Array:
    _floats_only(a)
    return torch.matmul(a, b, out=room(a, products.product_shape(a, b)) if a.ndim > 1 and b.ndim > 1 else None)


@products.contract.register
def _contract(first: torch.Tensor, others: Sequence[torch.Tensor], equation: str) -> Array:
    if others:
        _floats_only(first)
    return torch.einsum(equation, first, *others).to(first.dtype)


@reductions.standardize.register
def _standardize(rows: torch.Tensor, epsilon: float) -> Array:
    # MPS's own layer norm loses a variance that is small beside the mean (pytorch issue 190491).
    if not rows.numel() or not in_host_memory(rows):
        return reductions.standardize.dispatch(object)(rows, epsilon)
    return torch.native_layer_norm(rows, rows.shape[1:], None, None, epsilon)


@reductions.normalize_channels.register
def _normalize_channels(
    x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, mean: torch.Tensor, var: torch.Tensor, epsilon: float
) -> Array:
    return _pooled(torch.batch_norm(x, scale, bias, mean, var, False, 0.0, epsilon, False))


@gaussian.error_function.register
def _error_function(x: torch.Tensor) -> Array:
    return torch.erf(x, out=room(x)) if x.is_floating_point() else torch.erf(x).to(x.dtype)


@activations.softmax.register
def _softmax(x: torch.Tensor, axis: int) -> Array:
    if axis < x.ndim - 1 and x.shape[axis] > SHORT_SUM:
        return torch.softmax(x.movedim(axis, -1), -1).movedim(-1, axis)
    return torch.softmax(x, axis, out=room(x))
