"""What the ops on images share: the two layouts, and Paddle's way to spell padding."""

from collections.abc import Callable
from typing import Any

from opstep.runtime.ops.declarations import InputAxis, same_axis
from opstep.runtime.ops.operands import Operands
from opstep.runtime.primitives.arrays import choose, namespace
from opstep.runtime.primitives.sliding import Sizes
from opstep.runtime.values.device import Array

_CHANNELS_LAST = {"NCHW": False, "NCDHW": False, "AnyLayout": False, "NHWC": True, "NDHWC": True}


def channels_first(layout: str, x: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function of [N, C, ...] to a tensor in either layout."""
    if not has_channels_last(layout):
        return function(x)
    xp = namespace(x)
    return xp.moveaxis(function(xp.moveaxis(x, -1, 1)), 1, -1)


def has_channels_last(layout: str) -> bool:
    return bool(choose("the layout", layout, _CHANNELS_LAST))


def either_layout(data_layout: str, data_format: str) -> str:
    """Some ops call the attribute `data_layout` in a ProgramDesc, and `data_format` in PIR."""
    return data_format if data_layout == "NCHW" else data_layout


def channel_axis(operands: Operands) -> int:
    if any(_CHANNELS_LAST.get(operands.attribute(name)) for name in ("data_format", "data_layout")):
        return len(operands.shape("data") or ()) - 1
    return 1


def outside_image(operands: Operands, axis: int) -> InputAxis | None:
    """The `source_axis` of an op that keeps the batch and the channels."""
    return same_axis(operands, axis) if axis in (0, channel_axis(operands)) else None


def onnx_padding(paddings: Sizes, algorithm: str) -> dict[str, Any]:
    """Paddle gives one number for each axis, or a pair for each. ONNX gives all the starts, then all the ends."""
    mode = choose("padding_algorithm", algorithm, {"EXPLICIT": "NOTSET", "SAME": "SAME_UPPER", "VALID": "VALID"})
    return {"auto_pad": mode, "pads": paddings[::2] + paddings[1::2] if len(paddings) == 4 else paddings * 2}
