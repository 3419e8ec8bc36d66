"""Orders in which a tensor of the logical shape [N, C, H, W] can be stored.

A variable whose `layout` is "NHWC" or "NC4HW4" is stored that way by the op that writes it, which for an input is its
feed op. Ops, statistics and `numpy.asarray` see the logical order, and a fetch op converts back to it.
"""

from dataclasses import dataclass

import numpy as np

from opstep.runtime.values.device import HostArray

PLAIN = "NCHW"
LAYOUTS = (PLAIN, "NHWC", "NC4HW4")


def pack(array: HostArray, layout: str) -> HostArray:
    """NHWC is [N, H, W, C]. NC4HW4 is [N, ceil(C / 4), H, W, 4], with zeros in the channels past C."""
    if array.ndim != 4:
        raise ValueError(f"the layout {layout} needs a tensor of rank 4, got rank {array.ndim}")
    if layout == "NHWC":
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1))
    batch, channels, height, width = array.shape
    groups = -(-channels // 4)
    padded = np.zeros((batch, 4 * groups, height, width), array.dtype)
    padded[:, :channels] = array
    return np.ascontiguousarray(padded.reshape(batch, groups, 4, height, width).transpose(0, 1, 3, 4, 2))


@dataclass(frozen=True)
class Unpacker:
    """Gives the logical order of a stored array, each time that it is called."""

    stored: HostArray
    layout: str
    channels: int

    def __call__(self) -> HostArray:
        if self.layout == "NHWC":
            return np.ascontiguousarray(self.stored.transpose(0, 3, 1, 2))
        batch, groups, height, width, _ = self.stored.shape
        planes = self.stored.transpose(0, 1, 4, 2, 3).reshape(batch, 4 * groups, height, width)
        return np.ascontiguousarray(planes[:, : self.channels])
