"""Paddle's ops, many of them adapters over the ONNX kernels. Importing this package registers them."""

from opstep.runtime.dialects.paddle.kernels import (  # noqa: F401
    boxes,
    creation,
    elementwise,
    indexing,
    moving,
    nn,
    normalization,
    pooling,
    reduce,
    regions,
    resizing,
    sequences,
    shape,
    slicing,
    suppression,
)
