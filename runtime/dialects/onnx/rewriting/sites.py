"""The places where a model is quantized, and the changes that can be made at each. This has the QDQ form."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.encoding import stored_size
from opstep.runtime.dialects.onnx.rewriting.draft import opset_of
from opstep.runtime.dialects.onnx.rewriting.grids import Grid, activation_grid, weight_grid
from opstep.runtime.dialects.onnx.rewriting.originals import Original, Reference, head_rows
from opstep.runtime.dialects.onnx.rewriting.wiring import Patch, Patcher, Wiring, attribute, like, rewired
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import INTS, DType, limits

Kind: TypeAlias = Literal["scale", "channels", "8 bits", "float input", "float"]

OPSET_WITH_CHANNELS = 13
_OPSET_WITH_CLIP_INPUTS = 11
WORTH_TRYING = 0.8
"""Another grid is offered only if it loses at most this share of what the present one loses."""
_WORTH_THE_RISK = 0.4
"""An activation's must gain more, since a range from a few feeds may clip the numbers of others."""
_REDUCED_REACH = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which saturate unless the weights end here."""


@dataclass(frozen=True)
class Change:
    """It is plain data, so that a worker can make the patch for it."""

    kind: Kind
    nbytes: int = 0
    """By how much the model grows."""
    leaves_integers: bool = False
    """Whether some op then computes in floats, which is slower."""
    grid: tuple[float, int] | None = None
    """For an activation: the new scale and zero point."""


class Site(ABC):
    nodes: list[onnx.NodeProto]
    """The first is the one that stands for the site."""
    original: Original | None = None
    watched: str = ""
    """The activation whose numbers `changes` wants to see, if any."""
    extra_reads: tuple[str, ...] = ()
    """Values that a patch may read far from where they are made."""

    def __init__(self, wiring: Wiring, reference: Reference) -> None:
        self.wiring, self.reference = wiring, reference
        self._patches: dict[Change, Patch] = {}

    @property
    @abstractmethod
    def to_float(self) -> Change: ...

    def changes(self, sample: tuple[HostArray, HostArray] | None) -> list[Change]:
        """Those short of float. `sample` has some of the watched numbers, and their extremes."""
        return []

    def patch(self, change: Change) -> Patch:
        if change not in self._patches:
            patcher = Patcher(self.wiring)
            self._build(patcher, change)
            self._patches[change] = patcher.patch
        return self._patches[change]

    def describe(self) -> str:
        """What happens to the weight, in a sentence, or ""."""
        return ""

    def excluded(self) -> list[str]:
        """The float model's nodes that a quantizer would have to leave alone."""
        return self.reference.readers_of(self.original.name) if self.original else []

    @abstractmethod
    def _build(self, patcher: Patcher, change: Change) -> None: ...

    def _growth(self, dtype: DType) -> int:
        assert self.original is not None
        weight = self.original.weight
        return stored_size(weight.dtype, weight.shape) - stored_size(dtype, weight.shape)

    def _float_weight(self, patcher: Patcher, dtype: DType) -> str:
        assert self.original is not None
        return patcher.weight(self.original.name, self.original.weight.numpy().astype(dtype, copy=False))


def grid_of(wiring: Wiring, node: onnx.NodeProto, dtype: DType, shape: tuple[int, ...] = ()) -> Grid | None:
    """Of a QuantizeLinear or a DequantizeLinear, for a tensor of this shape. None unless it is constant."""
    scale, zero = wiring.constant(node, 1), wiring.constant(node, 2)
    if scale is None or (zero is None and any(node.input[2:])):
        return None
    zero = np.zeros(scale.shape, dtype) if zero is None else zero
    if zero.dtype not in INTS:
        return None
    if scale.size == 1:
        return Grid(scale.reshape(()), zero.reshape(()))
    if not shape:
        return Grid(scale, zero)
    axis = attribute(node, "axis", 1) % len(shape)
    if block := attribute(node, "block_size"):
        return Grid(*(part.take(np.arange(shape[axis]) // block, axis) for part in (scale, zero)))
    return Grid(*(part.reshape([-1 if each == axis else 1 for each in range(len(shape))]) for part in (scale, zero)))


def find_original(reference: Reference, name: str, codes: HostArray, grid: Grid) -> Original | None:
    if not codes.size:
        return None
    rows = slice(head_rows(codes.shape)) if codes.ndim else ()
    head = Grid(*(np.broadcast_to(part, codes.shape)[rows] for part in grid)).values(np.asarray(codes[rows]))
    return reference.original(name, codes.shape, head, float(np.abs(grid.scale).max()))


def better_grid(weight: HostArray, codes: HostArray, old: Grid, axis: int | None, *, is_summed: bool) -> Grid | None:
    """`is_summed` says that an integer kernel adds up products of this weight in pairs."""
    new = weight_grid(weight, codes.dtype, axis, _REDUCED_REACH if is_summed and codes.dtype == np.int8 else None)
    # Each channel counts alike. In one norm, the widest would hide the loss of all the others.
    before, after = (
        np.linalg.norm((grid.values(on) - weight) / new.scale) for grid, on in [(old, codes), (new, new.codes(weight))]
    )
    return new if after < WORTH_TRYING * before else None


def describe_weight(original: Original, codes: HostArray, grid: Grid, axis: int | None) -> str:
    weight = original.weight.numpy()
    peak = np.float32(np.abs(weight).max() or 1)  # The square of a mask would overflow.
    error = np.linalg.norm((grid.values(codes) - weight) / peak) / (np.linalg.norm(weight / peak) or 1)
    text = f'Rounding moves the weight "{original.name}" by {error:.2g}.'
    if axis is None or grid.scale.ndim:
        return text
    peaks = np.abs(weight).max(tuple(each for each in range(weight.ndim) if each != axis))
    spread = f"the widest reaches {peaks.max():.3g}, and a typical one {np.median(peaks):.3g}"
    return f"{text} Its channels share one scale: {spread}."


class Activation(Site):
    """A QuantizeLinear with the DequantizeLinear nodes after it.

    A quantizer gives the same grid to the result of an op that only moves numbers. Changing one of such a chain would
    do nothing, so the chain is one site.
    """

    def __init__(self, wiring: Wiring, reference: Reference, quantize: onnx.NodeProto, grid: Grid) -> None:
        super().__init__(wiring, reference)
        self.nodes, self.grid, self.watched = [quantize], grid, quantize.input[0]

    @property
    def to_float(self) -> Change:
        return Change("float", leaves_integers=True)

    def restorers(self, quantize: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [self.wiring.nodes[index] for index in self.wiring.readers[quantize.output[0]]]

    def join(self, quantize: onnx.NodeProto) -> None:
        self.nodes.append(quantize)

    def changes(self, sample: tuple[HostArray, HostArray] | None) -> list[Change]:
        if sample is None or self.grid.scale.ndim:
            return []
        low, high = self._bounds(self.nodes[0])
        found = activation_grid(np.clip(sample[0], low, high), np.clip(sample[1], low, high), self.grid)
        if found is None or found[1] > _WORTH_THE_RISK:
            return []
        grid = found[0]
        # The grid stands for the clip, so it must end where that does.
        steps = float(limits(grid.zero.dtype).max) - int(grid.zero)
        scale = min(float(grid.scale), high / steps) if high > 0 and steps else float(grid.scale)
        is_faithful = low == -math.inf or (low == 0 and grid.zero == limits(grid.zero.dtype).min)
        return [Change("scale", grid=(scale, int(grid.zero)))] if is_faithful else []

    def excluded(self) -> list[str]:
        wiring = self.wiring
        writers = [wiring.writer(node.input[0]) for node in self.nodes]
        restored = [restorer.output[0] for node in self.nodes for restorer in self.restorers(node)]
        readers = [wiring.nodes[index] for name in restored for index in wiring.readers.get(name, ())]
        return self.reference.names_of([*filter(None, writers), *readers])

    def _build(self, patcher: Patcher, change: Change) -> None:
        if change.grid is not None:
            scale = patcher.weight(self.nodes[0].input[1], np.array(change.grid[0], self.grid.scale.dtype))
            zero = patcher.weight(f"{self.watched}_zero_point", np.array(change.grid[1], self.grid.zero.dtype))
            for node in (node for quantize in self.nodes for node in (quantize, *self.restorers(quantize))):
                patcher.replace(node, rewired(node, {1: scale, 2: zero}))
            return
        for quantize in self.nodes:
            for restorer in self.restorers(quantize):
                patcher.replace(restorer, self._in_float(patcher, quantize, restorer))

    def _in_float(self, patcher: Patcher, quantize: onnx.NodeProto, restorer: onnx.NodeProto) -> onnx.NodeProto:
        source, (low, high) = quantize.input[0], self._bounds(quantize)
        if high == math.inf and low in (0, -math.inf):
            return like(restorer, "Relu" if low == 0 else "Identity", [source])
        if (opset_of(self.wiring.draft.model) or 0) < _OPSET_WITH_CLIP_INPUTS:
            return like(restorer, "Clip", [source], min=low, max=high)
        ends = [
            patcher.weight(f"{source}_{end}", np.array(bound, self.grid.scale.dtype))
            for end, bound in [("min", low), ("max", high)]
        ]
        return like(restorer, "Clip", [source, *ends])

    def _bounds(self, quantize: onnx.NodeProto) -> tuple[float, float]:
        """A quantizer drops a ReLU or a clip whose work its range does. In float, that work must be done again."""
        writer = self.wiring.writer(quantize.input[0])
        ends = limits(self.grid.zero.dtype)
        if writer is None or writer.op_type in ("Relu", "Clip") or self.grid.scale.ndim:
            return -math.inf, math.inf
        start, end = map(float, self.grid.values(np.array([ends.min, ends.max])))
        if (found := self.reference.bounds(quantize.input[0], writer)) is None:
            return (0.0, end) if start == 0 else (-math.inf, math.inf)
        # A clip that the range does not stand for is still in the model.
        step = float(self.grid.scale)
        return found if found[0] - step <= start and end <= found[1] + step else (-math.inf, math.inf)


class Weight(Site):
    """A DequantizeLinear of a stored weight, or of a float weight that a QuantizeLinear rounds at each run."""

    def __init__(
        self,
        wiring: Wiring,
        reference: Reference,
        node: onnx.NodeProto,
        codes: HostArray,
        grid: Grid,
        original: Original,
    ) -> None:
        super().__init__(wiring, reference)
        self.nodes, self.codes, self.grid, self.original = [node], codes, grid, original
        self.users = [wiring.nodes[index] for index in wiring.readers.get(node.output[0], ())]

    @property
    def to_float(self) -> Change:
        is_stored = self.nodes[0].input[0] in self.wiring.weights
        return Change("float", self._growth(self.codes.dtype) if is_stored else 0, leaves_integers=True)

    def changes(self, sample: tuple[HostArray, HostArray] | None) -> list[Change]:
        return [Change(kind, 5 * (grid.scale.size - 1)) for kind, grid in self._grids.items()]

    def describe(self) -> str:
        assert self.original is not None
        return describe_weight(self.original, self.codes, self.grid, self._channel_axis())

    def scale_with(self, change: Change | None) -> HostArray:
        return (self._grids.get(change.kind, self.grid) if change else self.grid).scale

    @functools.cached_property
    def _grids(self) -> Mapping[Kind, Grid]:
        assert self.original is not None
        if attribute(self.nodes[0], "block_size") or self.codes.dtype == np.int32:
            return {}
        axes: dict[Kind, int | None] = {} if self.grid.scale.ndim else {"scale": None}
        if (axis := self._channel_axis()) is not None:
            axes["channels"] = axis
        is_depthwise = (
            self.codes.ndim > 2 and self.codes.shape[1] == 1 and all(attribute(u, "group", 1) > 1 for u in self.users)
        )
        is_summed = not is_depthwise and any(user.op_type in ("Conv", "Gemm", "MatMul") for user in self.users)
        weight = self.original.weight.numpy()
        grids = {
            kind: better_grid(weight, self.codes, self.grid, axis, is_summed=is_summed) for kind, axis in axes.items()
        }
        return {kind: grid for kind, grid in grids.items() if grid is not None}

    def _channel_axis(self) -> int | None:
        """The one along which an integer kernel can take a scale for each channel, if all readers agree."""
        if (opset_of(self.wiring.draft.model) or 0) < OPSET_WITH_CHANNELS or self.codes.ndim < 2:
            return None
        axes = set()
        for user in self.users:
            position = list(user.input).index(self.nodes[0].output[0]) if self.nodes[0].output[0] in user.input else -1
            known = {
                ("Conv", 1): 0,
                ("ConvTranspose", 1): 1,
                ("Gather", 0): 0,
                ("Gemm", 1): 1 - attribute(user, "transB", 0),
            }
            if self.codes.ndim == 2:
                known["MatMul", 1] = 1
            axes.add(known.get((user.op_type, position)))
        return axes.pop() if len(axes) == 1 else None

    def _build(self, patcher: Patcher, change: Change) -> None:
        node, dtype = self.nodes[0], self.grid.scale.dtype
        if change.kind == "float":
            patcher.replace(node, like(node, "Identity", [self._float_weight(patcher, dtype)]))
        else:
            assert self.original is not None
            axis = self._channel_axis() if change.kind == "channels" else None
            patcher.replace(node, dequantizer(patcher, node, self.original, self._grids[change.kind], axis, dtype))


def stored_on(patcher: Patcher, original: Original, grid: Grid, dtype: DType) -> list[str]:
    """Store a weight's integers, scale and zero point, and give their names."""
    scale, zero = (part.reshape(-1) if part.ndim else part for part in grid)
    parts = {"quantized": grid.codes(original.weight.numpy()), "scale": scale.astype(dtype), "zero_point": zero}
    return [patcher.weight(f"{original.name}_{role}", np.asarray(array)) for role, array in parts.items()]


def dequantizer(
    patcher: Patcher, old: onnx.NodeProto, original: Original, grid: Grid, axis: int | None, dtype: DType
) -> onnx.NodeProto:
    new = like(old, old.op_type, stored_on(patcher, original, grid, dtype))
    new.domain = old.domain
    if axis is not None:
        new.attribute.append(helper.make_attribute("axis", axis))
    return new
