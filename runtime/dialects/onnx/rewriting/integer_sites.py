"""The sites of dynamic and of block-wise quantization, where an op reads a weight's integers itself."""

from __future__ import annotations

import functools

import numpy as np
import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.rewriting.draft import opset_of
from opstep.runtime.dialects.onnx.rewriting.grids import Grid, weight_grid
from opstep.runtime.dialects.onnx.rewriting.originals import Original, Reference, head_rows
from opstep.runtime.dialects.onnx.rewriting.sites import (
    OPSET_WITH_CHANNELS,
    Change,
    Site,
    better_grid,
    describe_weight,
    find_original,
    grid_of,
    stored_on,
)
from opstep.runtime.dialects.onnx.rewriting.stages import session_of
from opstep.runtime.dialects.onnx.rewriting.wiring import Patcher, Wiring, attribute, like, rewired
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import DType, limits, onnx_code

_INT8 = np.dtype(np.int8)


class Dynamic(Site):
    """DynamicQuantizeLinear, then MatMulInteger or ConvInteger, a Cast, and a Mul by the product of the two scales."""

    @classmethod
    def at(cls, wiring: Wiring, reference: Reference, product: onnx.NodeProto) -> Dynamic | None:
        quantize, codes = wiring.writer(product.input[0], "DynamicQuantizeLinear"), wiring.constant(product, 1)
        cast = wiring.only_reader(product.output[0], "Cast")
        last = wiring.only_reader(cast.output[0], "Mul") if cast else None
        scales = next(filter(None, (wiring.writer(name, "Mul") for name in last.input)), None) if last else None
        if (
            quantize is None
            or codes is None
            or last is None
            or scales is None
            or quantize.output[1] not in scales.input
        ):
            return None
        scale = wiring.constant(scales, 1 - list(scales.input).index(quantize.output[1]))
        zero = wiring.constant(product, 3)
        if scale is None or (scale.size > 1 and scale.shape != codes.shape[-1:]):
            return None
        site = cls(wiring, reference)
        site.nodes, site.codes = [product, quantize, scales, last], codes
        site.grid = Grid(np.squeeze(scale), np.zeros((), codes.dtype) if zero is None else np.squeeze(zero))
        site.original, site.extra_reads = (
            find_original(reference, product.input[1], codes, site.grid),
            (quantize.input[0],),
        )
        return site if site.original else None

    codes: HostArray
    grid: Grid

    @property
    def to_float(self) -> Change:
        return Change("float", self._growth(self.codes.dtype), leaves_integers=True)

    def changes(self, sample: tuple[HostArray, HostArray] | None) -> list[Change]:
        found = [Change("channels", 5 * self.codes.shape[-1])] if self._by_channel else []
        return [*found, Change("float input", 5 * self.codes.shape[self._axis], leaves_integers=True)]

    def describe(self) -> str:
        assert self.original is not None
        return describe_weight(self.original, self.codes, self.grid, self._axis)

    @property
    def _is_matrix(self) -> bool:
        return self.nodes[0].op_type == "MatMulInteger"

    @property
    def _axis(self) -> int:
        """That of the weight's channels."""
        return self.codes.ndim - 1 if self._is_matrix else 0

    @functools.cached_property
    def _by_channel(self) -> Grid | None:
        assert self.original is not None
        # A patch changes the product of the scales, which another op must then not share.
        is_own = self.wiring.only_reader(self.nodes[2].output[0]) is not None
        if not (self._is_matrix and self.codes.ndim == 2 and is_own):
            return None
        return better_grid(self.original.weight.numpy(), self.codes, self.grid, 1, is_summed=True)

    def _build(self, patcher: Patcher, change: Change) -> None:
        assert self.original is not None
        (product, quantize, scales, last), dtype = self.nodes, self.grid.scale.dtype
        if change.kind == "channels":
            assert self._by_channel is not None
            codes, scale, zero = stored_on(patcher, self.original, self._by_channel, dtype)
            patcher.replace(product, rewired(product, {1: codes, 3: zero}))
            patcher.replace(scales, like(scales, "Mul", [quantize.output[1], scale]))
            return
        if change.kind == "float":
            weight = self._float_weight(patcher, dtype)
        else:
            # ONNX Runtime would fuse a DequantizeLinear with the product, into an op that quantizes the input again.
            weight = dequantized(patcher, self.original, self._axis, dtype, fusable=False)
        attributes = {a.name: helper.get_attribute_value(a) for a in product.attribute}
        patcher.replace(
            last, like(last, product.op_type.removesuffix("Integer"), [quantize.input[0], weight], **attributes)
        )


class Table(Site):
    """A Gather from a table of integers, with a DequantizeLinear after it."""

    @classmethod
    def at(cls, wiring: Wiring, reference: Reference, restorer: onnx.NodeProto) -> Table | None:
        gather = wiring.writer(restorer.input[0], "Gather")
        codes = wiring.constant(gather, 0) if gather else None
        grid = grid_of(wiring, restorer, codes.dtype) if codes is not None else None
        if gather is None or codes is None or grid is None or grid.scale.ndim:
            return None
        site = cls(wiring, reference)
        site.nodes, site.extra_reads, site.dtypes = (
            [restorer, gather],
            (gather.input[1],),
            (codes.dtype, grid.scale.dtype),
        )
        site.original = find_original(reference, gather.input[0], codes, grid)
        return site if site.original else None

    dtypes: tuple[DType, DType]
    """Of the table, and of the result."""

    @property
    def to_float(self) -> Change:
        return Change("float", self._growth(self.dtypes[0]))

    def describe(self) -> str:
        assert self.original is not None
        return f'All rows of the table "{self.original.name}" share one scale.'

    def _build(self, patcher: Patcher, change: Change) -> None:
        restorer, gather = self.nodes
        table = self._float_weight(patcher, self.dtypes[1])
        patcher.replace(restorer, like(restorer, "Gather", [table, gather.input[1]], axis=attribute(gather, "axis", 0)))


class Blocks(Site):
    """ONNX Runtime's MatMulNBits or GatherBlockQuantized, whose weight has a scale for each block."""

    @classmethod
    def at(cls, wiring: Wiring, reference: Reference, node: onnx.NodeProto) -> Blocks | None:
        site = cls(wiring, reference)
        site.nodes = [node]
        stored = [name for position, name in enumerate(node.input) if name and position != site._data]
        if not all(name in wiring.weights for name in stored) or attribute(node, "gather_axis", 0):
            return None
        probe: HostArray
        if site._is_matrix:
            rows = attribute(node, "K")
            probe = np.eye(head_rows((rows, attribute(node, "N"))), rows, dtype=site._dtype)
        else:
            rows = wiring.weights[stored[0]].shape[0]
            probe = np.arange(head_rows(wiring.weights[stored[0]].shape))
        head = site._result(probe)
        site.original = reference.original(stored[0], (rows, *head.shape[1:]), head, 0)
        return site if site.original else None

    @property
    def _is_matrix(self) -> bool:
        return self.nodes[0].op_type == "MatMulNBits"

    @property
    def _data(self) -> int:
        """The position of the input that is no weight."""
        return 0 if self._is_matrix else 1

    @property
    def _dtype(self) -> DType:
        return self.wiring.weights[self.nodes[0].input[2]].dtype

    @property
    def _stored_bytes(self) -> int:
        weights = [self.wiring.weights.get(name) for name in self.nodes[0].input[:4]]
        return sum(w.size * int(limits(w.dtype).bits) // 8 for w in weights if w is not None)

    @property
    def to_float(self) -> Change:
        assert self.original is not None
        return Change("float", self.original.weight.size * self._dtype.itemsize - self._stored_bytes, self._is_matrix)

    def changes(self, sample: tuple[HostArray, HostArray] | None) -> list[Change]:
        assert self.original is not None
        growth = self.original.weight.size + 5 * self.original.weight.shape[-1] - self._stored_bytes
        return [Change("8 bits", growth)] if self._is_matrix and growth > 0 else []

    def describe(self) -> str:
        assert self.original is not None
        bits, block = attribute(self.nodes[0], "bits", 4), attribute(self.nodes[0], "block_size")
        return f'The weight "{self.original.name}" has {bits} bits, and a scale for every {block} numbers.'

    def _result(self, probe: HostArray) -> HostArray:
        """What the op makes of an input, without any bias. So its packing need not be known here."""
        node = rewired(self.nodes[0], {self._data: "probe"})
        del node.input[5:]
        session = session_of(self.wiring, [node], {}, {"probe": probe}, [node.output[0]])
        result: HostArray = session.run(None, {"probe": probe})[0]
        return result

    def _build(self, patcher: Patcher, change: Change) -> None:
        assert self.original is not None
        node = self.nodes[0]
        if change.kind == "float":
            weight = self._float_weight(patcher, self._dtype)
        else:
            weight = dequantized(patcher, self.original, 1, self._dtype, fusable=True)
        if not self._is_matrix:
            patcher.replace(node, like(node, "Gather", [weight, node.input[1]]))
        elif any(node.input[5:]):
            product = patcher.node(f"{node.output[0]}_product", "MatMul", [node.input[0], weight])
            patcher.replace(node, like(node, "Add", [product, node.input[5]]))
        else:
            patcher.replace(node, like(node, "MatMul", [node.input[0], weight]))


def dequantized(patcher: Patcher, original: Original, axis: int, dtype: DType, *, fusable: bool) -> str:
    """Store a weight in 8 bits with a scale for each channel, and give the name of its floats."""
    name, grid = original.name, weight_grid(original.weight.numpy(), _INT8, axis)
    if fusable and (opset_of(patcher.wiring.draft.model) or 0) >= OPSET_WITH_CHANNELS:
        stored = stored_on(patcher, original, grid, np.dtype(np.float32))
        floats = patcher.node(f"{name}_dequantized", "DequantizeLinear", stored, axis=axis)
    else:  # The grid's zero points are 0.
        codes = patcher.weight(f"{name}_quantized", grid.codes(original.weight.numpy()))
        steps = patcher.node(f"{name}_steps", "Cast", [codes], to=onnx.TensorProto.FLOAT)
        floats = patcher.node(f"{name}_dequantized", "Mul", [steps, patcher.weight(f"{name}_scale", grid.scale)])
    if dtype == np.float32:
        return floats
    return patcher.node(f"{floats}_{dtype.name}", "Cast", [floats], to=onnx_code(dtype))
