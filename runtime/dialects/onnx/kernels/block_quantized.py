"""ONNX Runtime's ops on weights of a few bits, in blocks that each have a scale."""

import functools

import numpy as np

from opstep.runtime.dialects.onnx.kernels.contrib import contrib
from opstep.runtime.dialects.onnx.kernels.matmul import matmul
from opstep.runtime.ops.declarations import PRODUCT, Semantics, one_axis
from opstep.runtime.ops.failures import SizeMismatch, differing
from opstep.runtime.primitives.arrays import (
    arange,
    astype,
    check_fits,
    choose,
    dtype_of,
    full,
    namespace,
    normal_axis,
    on_axis,
    size,
    to_host,
)
from opstep.runtime.primitives.conversion import convert, widened
from opstep.runtime.primitives.derived import derived
from opstep.runtime.primitives.indexing import take
from opstep.runtime.values.device import Array
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import format_shape

_FLOAT32 = np.dtype(np.float32)


def _unpacked(packed: Array, bits: int) -> Array:
    """Bytes to the numbers in them, along the last axis and lowest bits first."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return namespace(packed).stack(fields, axis=-1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


@contrib("MatMulNBits", PRODUCT.but(roles={"weights": 1, "bias": 5}), raw=True)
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
    x = widened(a)
    if size(b):
        # Unpacking takes many times as long as the product with one token does.
        sources, layout = (b, scales, zero_points, g_idx), ((N, K), block_size, bits)
        y = matmul(x, derived(functools.partial(_weights, *sources, *layout), sources, layout).mT)
    else:
        y = full(x, (*x.shape[:-1], N), 0)
    return astype(y if bias is None else y + widened(bias), dtype_of(a))


def _weights(
    b: Array, scales: Array, zeros: Array | None, groups: Array | None, shape: tuple[int, int], block: int, bits: int
) -> Array:
    xp, (rows, depth) = namespace(b), shape
    blocks = -(-depth // block)
    if size(b) * 8 != rows * blocks * block * bits or size(scales) != rows * blocks:
        raise ValueError(f"N, K and block_size call for {rows * blocks} blocks of {block} weights, each with a scale")
    scales = widened(scales).reshape(rows, blocks)
    check_fits(scales, shape)
    weights = astype(_unpacked(b.reshape(rows, -1), bits), dtype_of(scales))
    if zeros is None:
        zeros = full(scales, scales.shape, 2 ** (bits - 1))
    elif dtype_of(zeros) == np.uint8:
        zeros = _unpacked(zeros.reshape(rows, -1), bits)[:, :blocks]
    zeros = astype(zeros, dtype_of(scales)).reshape(rows, blocks)
    if groups is not None:
        if not to_host(xp.all((groups >= 0) & (groups < blocks))):
            raise ValueError(f"g_idx must be from 0 to {blocks - 1}")
        groups = astype(groups[:depth], np.int64)
        return (weights[:, :depth] - zeros[:, groups]) * scales[:, groups]
    weights = weights.reshape(rows, blocks, block)
    weights -= zeros[..., None]
    weights *= scales[..., None]
    return weights.reshape(rows, -1)[:, :depth]


_GATHER = Semantics(
    family="data",
    roles={"indices": 1, "scale": 2, "zero_point": 3, "axis": "gather_axis"},
    indexes=True,
    axes=one_axis,
)


@contrib("GatherBlockQuantized", _GATHER, raw=True)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Array:
    xp, packed = namespace(data), dtype_of(data) == np.uint8
    gathered, quantized = normal_axis(gather_axis, data.ndim), normal_axis(quantize_axis, data.ndim)
    per_byte = 8 // choose("bits", bits, (2, 4, 8)) if packed else 1
    if per_byte > 1 and not gathered < quantized == data.ndim - 1:
        raise ValueError("packed data must be quantized along its last axis, and gathered along another")
    shape = [*data.shape[:-1], data.shape[-1] * per_byte]
    block = block_size or max(shape[quantized], 1)
    needed = [-(-n // block) if axis == quantized else n for axis, n in enumerate(shape)]
    if dtype_of(data) in FLOATS and scales.ndim == data.ndim:  # Only float data may share a scale among rows.
        scales = xp.broadcast_to(scales, [n if own == 1 else own for own, n in zip(scales.shape, needed, strict=True)])
    _check_blocks("scales", scales, needed)
    if zero_points is not None:
        _check_blocks("zero_points", zero_points, [*needed[:-1], -(-needed[-1] // per_byte)])
    length, result_shape = shape[gathered], (*shape[:gathered], *indices.shape, *shape[gathered + 1 :])
    check_fits(scales, result_shape, _FLOAT32)
    if not length:
        return full(scales, result_shape, 0)
    flat = astype(indices, np.int64).reshape(-1)
    rows = flat % length

    def by_element(blocks: Array) -> Array:
        """From one number for each block of the gathered rows, to one for each element."""
        blocks = convert(blocks, _FLOAT32)
        return blocks if gathered == quantized else take(blocks, arange(data, shape[quantized]) // block, quantized)

    def chosen(x: Array, places: Array) -> Array:
        part = take(x, places, gathered)
        return _unpacked(part, bits) if per_byte > 1 else part

    block_rows = rows // block if gathered == quantized else rows
    y = convert(chosen(data, rows), _FLOAT32)
    if zero_points is not None:
        y = y - by_element(chosen(zero_points, block_rows))
    elif packed:
        y = y - 2 ** (bits - 1)
    y = y * by_element(take(scales, block_rows, gathered))
    # Unlike Gather, this op gives zeros for an index that is out of range.
    inside = on_axis((flat >= -length) & (flat < length), gathered, data.ndim)
    return astype(xp.where(inside, y, full(y, (), 0)), dtype_of(scales)).reshape(result_shape)


def _check_blocks(name: str, given: Array, needed: list[int]) -> None:
    if list(given.shape) != needed:
        message = f"{name} must have the shape {format_shape(needed)}, got {format_shape(given.shape)}"
        raise SizeMismatch(message, differing(given.shape, needed))
