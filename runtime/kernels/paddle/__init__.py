"""Paddle's ops, as adapters over the other kernels. Importing this package registers them."""

from opstep.runtime.kernels.paddle import creation, elementwise, moving, nn, reduce, sequences, shape

__all__ = ["creation", "elementwise", "moving", "nn", "reduce", "sequences", "shape"]
