"""Finding in a float model what a quantizer took out of it: its weights, and the clips that a range stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from opstep.runtime.dialects.onnx.rewriting.draft import is_standard
from opstep.runtime.dialects.onnx.rewriting.wiring import Wiring, attribute
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, wrap

SAMPLE = 4096
"""A weight is known by its first rows, as many as hold about this many numbers."""
_SAME_WEIGHT = 0.35
"""Four bits leave a weight about 0.1 off, in relative L2. Another weight of its shape is off by about 1.4."""


class Original(NamedTuple):
    name: str
    weight: Tensor
    """Laid out as the quantized one is."""


class Reference(Wiring):
    def original(self, name: str, shape: tuple[int, ...], head: HostArray, step: float) -> Original | None:
        """The weight of this shape whose first rows come back as `head`, to within about `step`."""
        found = []
        for own, weight in self.weights.items():
            if weight.dtype not in FLOATS or weight.size != math.prod(shape):
                continue
            for layout in _layouts(weight.shape, shape):
                array = layout(weight.numpy())
                rows = (array[: len(head)] if shape else array).astype(np.float64)
                gap = float(np.linalg.norm(rows - head))
                if gap <= _SAME_WEIGHT * np.linalg.norm(rows) or np.abs(rows - head).max() <= step:
                    # Numbers that were rounded to nothing fit many weights, so the name comes first.
                    is_named = own in name
                    found.append(((not is_named, -len(own) if is_named else gap), own, array))
        if not found:
            return None
        _, own, array = min(found, key=lambda entry: entry[0])
        return Original(own, wrap(array))

    def bounds(self, name: str, writer: onnx.NodeProto | None) -> tuple[float, float] | None:
        """What the float model clips a quantizer's input to. None if nothing here stands for that input."""
        twin = self.by_name.get(writer.name) if writer is not None else None
        if twin is not None and writer is not None and twin.op_type == writer.op_type and len(twin.output) == 1:
            return self._clip_after(twin.output[0])
        stem = name.removesuffix("_QuantizeLinear_Input")
        if stem in self.writers:
            return self._clip_of(self.writer(stem)) or self._clip_after(stem)
        return (-math.inf, math.inf) if stem in self.readers else None

    def names_of(self, nodes: Sequence[onnx.NodeProto]) -> list[str]:
        return [node.name for node in nodes if node.name in self.by_name]

    def readers_of(self, name: str) -> list[str]:
        return self.names_of([self.nodes[index] for index in self.readers.get(name, ())])

    def _clip_after(self, name: str) -> tuple[float, float]:
        return self._clip_of(self.only_reader(name)) or (-math.inf, math.inf)

    def _clip_of(self, node: onnx.NodeProto | None) -> tuple[float, float] | None:
        if node is None or not is_standard(node, "Relu", "Clip"):
            return None
        if node.op_type == "Relu":
            return 0.0, math.inf
        low, high = self.constant(node, 1), self.constant(node, 2)
        return (
            attribute(node, "min", -math.inf) if low is None else float(low.item()),
            attribute(node, "max", math.inf) if high is None else float(high.item()),
        )


def head_rows(shape: tuple[int, ...]) -> int:
    return min(shape[0], max(SAMPLE // max(math.prod(shape[1:]), 1), 4)) if shape else 0


def _layouts(own: tuple[int, ...], wanted: tuple[int, ...]) -> list[Callable[[HostArray], HostArray]]:
    """A quantizer may turn a Gemm into a MatMul, which transposes its weight."""
    layouts: list[Callable[[HostArray], HostArray]] = []
    if [size for size in own if size != 1] == [size for size in wanted if size != 1]:
        layouts.append(lambda array: array.reshape(wanted))
    if len(own) == 2 and own[::-1] == wanted:
        layouts.append(np.transpose)
    return layouts
