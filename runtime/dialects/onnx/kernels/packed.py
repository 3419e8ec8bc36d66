"""Weights in the block formats of GGUF files."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import check_fits, choose, counts, optional_module
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import onnx_dtype


def _scale(blocks: HostArray, dtype: str) -> HostArray:
    return blocks[:, : np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)


def _codes(blocks: HostArray, bits: int) -> Array:
    """The codes that follow a float16 scale, lowest bits first."""
    shifted = blocks[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (shifted & (2**bits - 1)).reshape(len(blocks), -1).astype(np.float32)


_OWN: dict[str, tuple[int, int, Callable[[HostArray], HostArray]]] = {
    "gguf:q8_1": (32, 36, lambda blocks: _scale(blocks, "<f2") * blocks[:, 4:].view(np.int8)),
    "gguf:q8_k": (256, 292, lambda blocks: _scale(blocks, "<f4") * blocks[:, 4:260].view(np.int8)),
    "gguf:q1_0": (128, 18, lambda blocks: _scale(blocks, "<f2") * (2 * _codes(blocks, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda blocks: _scale(blocks, "<f2") * (_codes(blocks, 2) - 1)),
}
"""The formats that the gguf package does not decode: elements and bytes in a block, and the decoder."""

_FROM_LIBRARY = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "tq1_0", "tq2_0"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
)


def _layout(format: str) -> tuple[int, int, Callable[[HostArray], HostArray]]:
    if choose("format", format, (*_OWN, *[f"gguf:{name}" for name in _FROM_LIBRARY])) in _OWN:
        return _OWN[format]
    gguf = optional_module("gguf")
    kind = gguf.GGMLQuantizationType[format.removeprefix("gguf:").upper()]
    elements, width = gguf.GGML_QUANT_SIZES[kind]
    return elements, width, lambda blocks: gguf.dequantize(blocks, kind)


@kernel("DequantizePacked", Semantics(family="quantize"), raw=True, host_only=True)
def dequantize_packed(x: HostArray, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> HostArray:
    elements, width, decode = _layout(format)
    sizes = counts(shape, "sizes")
    if not sizes or sizes[-1] % elements:
        raise ValueError(f"the last size must be a multiple of {elements}, got {sizes}")
    needed = math.prod(sizes) // elements * width
    if x.shape != (needed,) or x.dtype != np.uint8:
        raise ValueError(f"shape {sizes} in {format} needs uint8[{needed}]")
    check_fits(None, sizes, np.float32)
    y = decode(np.ascontiguousarray(x).reshape(-1, width)) if needed else x
    return y.reshape(sizes).astype(onnx_dtype(output_dtype), copy=False)
