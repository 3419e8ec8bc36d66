"""The fused ops that ONNX Runtime's optimisers and quantizers leave in a model."""

import functools
from collections.abc import Callable

import numpy as np

from opstep.runtime.dialects.onnx.kernels.activations import gelu
from opstep.runtime.dialects.onnx.kernels.matmul import MATMUL, matmul
from opstep.runtime.dialects.onnx.kernels.normalization import (
    EPSILON,
    LAYER_NORM,
    RMS_NORM,
    layer_norm,
    rms_norm_with_scale,
)
from opstep.runtime.ops.declarations import (
    ACTIVATION,
    NORM,
    PRODUCT,
    Axes,
    Semantics,
    one_axis,
    squared_deviations,
    squares,
)
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import astype, choose, dtype_of, full, namespace, normal_axis, size, to_host
from opstep.runtime.primitives.conversion import widened
from opstep.runtime.values.device import Array, HostArray

contrib = functools.partial(kernel, domain="com.microsoft")


def _arranged(x: Array, transposed: int, batch_transposed: int) -> Array:
    if batch_transposed:
        x = namespace(x).moveaxis(x, 0, -2)
    return x.mT if transposed and x.ndim > 1 else x


@contrib("FusedMatMul", MATMUL.but(source_axis=None))
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = matmul(_arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


@contrib("Gelu", ACTIVATION)
@contrib("BiasGelu", ACTIVATION)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(x if bias is None else x + bias)


@contrib("FastGelu", ACTIVATION)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@contrib("QuickGelu", ACTIVATION)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x / (1 + namespace(x).exp(-alpha * x))


# The optimiser writes these two into the default domain, at any opset.
kernel("LayerNormalization", LAYER_NORM, raw=True)(layer_norm)


@kernel("SimplifiedLayerNormalization", RMS_NORM, raw=True)
def simplified_layer_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> tuple[Array, Array]:
    return rms_norm_with_scale(x, scale, normal_axis(axis, x.ndim), epsilon, stash_type)


def _skip_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    total = widened(x) + widened(skip)
    return total if bias is None else total + widened(bias)


def _skip_norm(terms: Callable[[HostArray, Axes], HostArray], bias: int) -> Semantics:
    """For a norm of the sum of its first two inputs and the one at `bias`."""

    def sums(operands: Operands, result: HostArray) -> HostArray:
        given = [*operands.inputs[:2], *operands.inputs[bias : bias + 1]]
        total = np.asarray(sum(np.asarray(value, np.float64) for value in given if value is not None))
        return np.asarray(terms(total, (total.ndim - 1,)).sum(-1))

    return NORM.but(roles={"weights": 2}, defaults={"axis": -1}, axes=one_axis, accumulates=sums)


@contrib("SkipLayerNormalization", _skip_norm(squared_deviations, bias=4), raw=True)
def skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias)
    y, mean, inverse = layer_norm(total, gamma, beta, epsilon=epsilon)
    return astype(y, dtype_of(x)), mean, inverse, astype(total, dtype_of(x))


@contrib("SkipSimplifiedLayerNormalization", _skip_norm(squares, bias=3), raw=True)
def skip_simplified_layer_norm(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y, full(inverse, inverse.shape, 0), inverse, astype(total, dtype_of(x))


def _unpacked(packed: Array, rows: int, bits: int, like: Array) -> Array:
    """Rows of bytes to rows of the numbers in them, lowest bits first."""
    packed = packed.reshape(rows, -1)
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return astype(namespace(packed).stack(fields, axis=-1).reshape(rows, -1), dtype_of(like))


@contrib("MatMulNBits", PRODUCT.but(roles={"weights": 1, "bias": 5}))
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    # accuracy_level only permits a runtime to lose precision.
    choose("bits", bits, (2, 4, 8))
    choose("weight_prepacked", weight_prepacked, (0,))
    if size(b):
        y = matmul(a, _dequantized(b, scales, zero_points, g_idx, (N, K), block_size, bits).mT)
    else:
        y = full(a, (*a.shape[:-1], N), 0)
    return y if bias is None else y + bias


def _dequantized(
    b: Array, scales: Array, zeros: Array | None, groups: Array | None, shape: tuple[int, int], block: int, bits: int
) -> Array:
    xp, (rows, depth) = namespace(b), shape
    blocks = -(-depth // block)
    if size(b) * 8 != rows * blocks * block * bits or size(scales) != rows * blocks:
        raise ValueError(f"N, K and block_size call for {rows * blocks} blocks of {block} weights, each with a scale")
    weights, scales = _unpacked(b, rows, bits, scales), scales.reshape(rows, blocks)
    if zeros is None:
        zeros = full(scales, scales.shape, 2 ** (bits - 1))
    elif dtype_of(zeros) == np.uint8:
        zeros = _unpacked(zeros, rows, bits, scales)[:, :blocks]
    zeros = zeros.reshape(rows, blocks)
    if groups is not None:
        if not to_host(xp.all((groups >= 0) & (groups < blocks))):
            raise ValueError(f"g_idx must be from 0 to {blocks - 1}")
        groups = astype(groups[:depth], np.int64)
        return (weights[:, :depth] - zeros[:, groups]) * scales[:, groups]
    weights = weights.reshape(rows, blocks, block)
    weights -= zeros[..., None]
    weights *= scales[..., None]
    return weights.reshape(rows, -1)[:, :depth]
