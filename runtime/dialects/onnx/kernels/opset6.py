"""The ops whose meaning changed at opset 7, as they were before."""

from typing import Any

import numpy as np
from numpy.random import Generator

from opstep.runtime.dialects.onnx.kernels import (
    activations,
    elementwise,  # noqa: F401  Its kernels are looked up below.
    generators,
    matmul,
    normalization,
    recurrent,  # noqa: F401  So are these.
    resize,
)
from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import Semantics, same_axis
from opstep.runtime.ops.failures import SizeMismatch, differing, not_broadcasting
from opstep.runtime.ops.registry import Kernel, built_in, kernel
from opstep.runtime.primitives.arrays import astype, dtype_of, normal_axis, on_axis, size
from opstep.runtime.values.device import Array


def _at_opset_7(op_type: str) -> Kernel:
    found = built_in("", op_type, 7)
    assert found is not None, op_type
    return found


def _register_binary(op_type: str) -> None:
    later = _at_opset_7(op_type)

    @kernel(op_type, later.semantics.but(roles={"broadcast_axis": "axis"}))
    def binary(a: Array, b: Array, *, broadcast: int = 0, axis: int | None = None) -> Array:
        """Only the second operand is broadcast, and only on request. It lines up from `axis`, or else at the end."""
        if not broadcast and a.shape != b.shape:
            clashing = [*differing(a.shape, b.shape)[:1], *differing(b.shape, a.shape)[:1]]
            raise SizeMismatch("before opset 7, shapes must be equal unless broadcast is set", clashing)
        if axis is not None and b.ndim < a.ndim:
            b = b.reshape((*b.shape, *[1] * (a.ndim - normal_axis(axis, a.ndim) - b.ndim)))
        if b.ndim > a.ndim or not_broadcasting(b.shape, a.shape):
            message = "before opset 7, the second operand must broadcast to the shape of the first"
            raise SizeMismatch(message, not_broadcasting(b.shape, a.shape))
        return later.function(a, b)


for _op_type in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"):
    _register_binary(_op_type)


def _register_recurrent(op_type: str) -> None:
    later = _at_opset_7(op_type)

    @kernel(op_type, later.semantics, host_inputs=("lengths",))
    @forwards_to(later.function)
    def with_output_sequence(
        x: Array,
        w: Array,
        r: Array,
        bias: Array = None,
        lengths: Array = None,
        *rest: Array,
        output_sequence: int = 0,
        **attributes: Any,
    ) -> Any:
        # `output_sequence` says only whether the first output may be left out.
        return later.function(x, w, r, bias, lengths, *rest, **attributes)


for _op_type in ("RNN", "GRU", "LSTM"):
    _register_recurrent(_op_type)


@kernel("PRelu", Semantics(family="activation", source_axis=same_axis))
def prelu_by_channel(x: Array, slope: Array) -> Array:
    if size(slope) == 1:
        return activations.prelu(x, slope.reshape(()))
    return activations.prelu(x, on_axis(slope, 1, x.ndim) if slope.ndim == 1 else slope)


@kernel("Gemm", _at_opset_7("Gemm").semantics)
@forwards_to(matmul.gemm)
def gemm(a: Array, b: Array, c: Array, *, broadcast: int = 0, **attributes: Any) -> Array:
    # Exporters of the time left `broadcast` unset where they needed it, and runtimes did not mind.
    return matmul.gemm_of_matrices(a, b, c, **attributes)


@kernel("BatchNormalization", _at_opset_7("BatchNormalization").semantics, raw=True)
@forwards_to(normalization.batch_norm_7)
def batch_norm(x: Array, *given: Array, is_test: int = 0, n_outputs: int = 1, **attributes: Any) -> tuple[Array, ...]:
    # Without `is_test`, the op normalises by the batch's own statistics, which is what asking for them brings about.
    return normalization.batch_norm_7(x, *given, n_outputs=1 if is_test else max(n_outputs, 2), **attributes)


@kernel("Dropout", _at_opset_7("Dropout").semantics, raw=True)
def dropout(x: Array, *, is_test: int = 0, ratio: float = 0.5, rng: Generator) -> tuple[Array, Array]:
    y, kept = generators.dropout(x, np.array(ratio), np.array(not is_test), n_outputs=2, rng=rng)
    return y, astype(kept, dtype_of(x))


@kernel("Upsample", _at_opset_7("Upsample").semantics)
def upsample(x: Array, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Array:
    return resize.upsample(x, scales=(1, 1, height_scale, width_scale), mode="linear" if mode == "bilinear" else mode)
