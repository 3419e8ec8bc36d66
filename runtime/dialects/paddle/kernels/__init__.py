"""Paddle's ops, as adapters over the other kernels. Importing this package registers them."""

from opstep.runtime.dialects.paddle.kernels import creation, elementwise, moving, nn, reduce, sequences, shape

__all__ = ["creation", "elementwise", "moving", "nn", "reduce", "sequences", "shape"]
