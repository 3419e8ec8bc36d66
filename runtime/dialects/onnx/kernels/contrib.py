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
from opstep.runtime.ops.declarations import ACTIVATION, NORM, Axes, Semantics, one_axis, squared_deviations, squares
from opstep.runtime.ops.operands import Operands
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import astype, dtype_of, full, namespace, normal_axis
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
