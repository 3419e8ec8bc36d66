"""Normalisations."""

from opstep.runtime.device import Array
from opstep.runtime.kernels.arrays import namespace
from opstep.runtime.kernels.convolution import along_channels
from opstep.runtime.registry import kernel


@kernel("BatchNormalization")
def batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Array:
    y = x - along_channels(mean, x.ndim)
    y *= along_channels(scale / namespace(x).sqrt(var + epsilon), x.ndim)
    y += along_channels(bias, x.ndim)
    return y
