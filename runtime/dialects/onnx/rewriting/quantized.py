"""A quantized model beside its float model: its sites, and the model with changes made at them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import onnx

from opstep.runtime.dialects.onnx.rewriting.draft import Draft
from opstep.runtime.dialects.onnx.rewriting.grids import Grid
from opstep.runtime.dialects.onnx.rewriting.integer_sites import Blocks, Dynamic, Table
from opstep.runtime.dialects.onnx.rewriting.originals import Original, Reference
from opstep.runtime.dialects.onnx.rewriting.sites import (
    Activation,
    Change,
    Site,
    Weight,
    find_original,
    grid_of,
    stored_on,
)
from opstep.runtime.dialects.onnx.rewriting.wiring import Patch, Patcher, Wiring, rewired
from opstep.runtime.ir.program import Op, Program
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import INTS
from opstep.runtime.values.tensor import wrap

Choice: TypeAlias = Mapping[int, Change]
"""A change for some of the sites, which go by their number."""

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_BIAS_REACH = 2.0**30
"""A bias leaves half of its 32 bits' range to the sum that it is added to."""
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_INTEGER_OPS = ("DequantizeLinear", "MatMulInteger", "ConvInteger", "MatMulNBits", "GatherBlockQuantized")


class QuantizedModel:
    def __init__(self, program: Program, reference: Program) -> None:
        self.wiring, self.reference = Wiring(program), Reference(reference)
        self.sites: list[Site] = []
        self.fixed: list[Op] = []
        """The ops that are quantized, or hold some that are, in a way that cannot be changed."""
        self._biases: dict[str, Original] = {}
        self._site_of: dict[str, int] = {}
        """By the name of a DequantizeLinear's result."""
        for node, op in zip(self.wiring.nodes, self.wiring.ops, strict=True):
            if op is not None and not self._add(node) and _is_quantized(op):
                self.fixed.append(op)

    def op_of(self, node: onnx.NodeProto) -> Op:
        op = self.wiring.ops[self.wiring.index(node)]
        assert op is not None
        return op

    def patches(self, choice: Choice) -> list[Patch]:
        return [self.sites[number].patch(change) for number, change in sorted(choice.items())]

    def draft(self, choice: Choice) -> Draft:
        return self.wiring.patched([*self.patches(choice), *self._bias_patches(choice)])

    def companions(self, number: int) -> list[int]:
        """The sites that must go back to float along with this one.

        ONNX Runtime quantizes a float weight again, with one scale, if its op stands between two quantizers.
        """
        site = self.sites[number]
        users = [user for user in site.users if user.op_type in _WITH_BIAS] if isinstance(site, Weight) else []
        after = filter(None, (self.wiring.only_reader(user.output[0], "QuantizeLinear") for user in users))
        restored = (self.wiring.nodes[index] for node in after for index in self.wiring.readers.get(node.output[0], ()))
        return list({self._site_of[node.output[0]] for node in restored if node.output[0] in self._site_of})

    def scores(self) -> list[str]:
        """What goes into a final softmax or sigmoid. An error shows there, even where the result is 0 or 1."""
        found = []
        for name in self.wiring.outputs:
            while (node := self.wiring.writer(name)) is not None and node.input:
                name, semantics = node.input[0], semantics_of(self.op_of(node))
                if node.op_type in ("Softmax", "Sigmoid"):
                    found.append(name)
                if not (semantics.rearranges or node.op_type in ("QuantizeLinear", "DequantizeLinear")):
                    break
        return found

    def _add(self, node: onnx.NodeProto) -> bool:
        """Returns whether the node is part of a site, or needs none."""
        wiring, reference = self.wiring, self.reference
        site: Site | None = None
        match node.op_type:
            case "QuantizeLinear" if node.input[0] not in wiring.weights:
                return self._add_activation(node)
            case "QuantizeLinear" | "DynamicQuantizeLinear":
                return True  # The ops that read their integers are the sites.
            case "DequantizeLinear":
                stored = wiring.weights.get(node.input[0])
                if node.output[0] in self._site_of or (stored is not None and stored.dtype == _INT32):
                    return True  # A bias has 32 bits, and follows the scales of its op.
                if (site := self._weight(node)) is not None:
                    self._site_of[node.output[0]] = len(self.sites)
                site = site or Table.at(wiring, reference, node)
            case "MatMulInteger" | "ConvInteger":
                site = Dynamic.at(wiring, reference, node)
            case "MatMulNBits" | "GatherBlockQuantized":
                site = Blocks.at(wiring, reference, node)
        if site is not None:
            self.sites.append(site)
        return site is not None

    def _add_activation(self, quantize: onnx.NodeProto) -> bool:
        wiring = self.wiring
        readers = [wiring.nodes[index] for index in wiring.readers.get(quantize.output[0], ())]
        grid = grid_of(wiring, quantize, _UINT8)
        if grid is None or not readers or quantize.output[0] in wiring.outputs:
            return False
        if not all(
            node.op_type == "DequantizeLinear" and _same(grid, grid_of(wiring, node, _UINT8)) for node in readers
        ):
            return False
        writer = wiring.writer(quantize.input[0])
        number = self._site_of.get(writer.input[0]) if writer is not None and writer.input else None
        site = None if number is None else self.sites[number]
        if not (isinstance(site, Activation) and writer and self._moves_only(writer) and _same(grid, site.grid)):
            number, site = len(self.sites), Activation(wiring, self.reference, quantize, grid)
            self.sites.append(site)
        else:
            site.join(quantize)
        assert number is not None
        self._site_of.update(dict.fromkeys((node.output[0] for node in readers), number))
        return True

    def _moves_only(self, node: onnx.NodeProto) -> bool:
        semantics = semantics_of(op := self.op_of(node))
        is_join = len(semantics.operands(op).positions("data")) > 1
        return (semantics.copies and not is_join) or node.op_type in ("MaxPool", "Resize")

    def _weight(self, node: onnx.NodeProto) -> Weight | None:
        wiring = self.wiring
        codes, quantize = wiring.constant(node, 0), wiring.writer(node.input[0], "QuantizeLinear")
        if codes is not None and codes.dtype in INTS and (grid := grid_of(wiring, node, codes.dtype, codes.shape)):
            original = find_original(self.reference, node.input[0], codes, grid)
            return original and Weight(wiring, self.reference, node, codes, grid, original)
        floats = wiring.constant(quantize, 0) if quantize is not None else None
        if quantize is not None and floats is not None and (grid := grid_of(wiring, node, _UINT8, floats.shape)):
            original = Original(quantize.input[0], wrap(floats))
            return Weight(wiring, self.reference, node, grid.codes(floats), grid, original)
        return None

    def _bias_patches(self, choice: Choice) -> Iterator[Patch]:
        """An integer kernel ignores a bias's scale, and takes it for the product of the input's and the weight's."""
        wiring = self.wiring
        for node in wiring.nodes:
            restorer = (
                wiring.writer(node.input[2], "DequantizeLinear")
                if node.op_type in _WITH_BIAS and node.input[2:]
                else None
            )
            codes = wiring.constant(restorer, 0) if restorer is not None else None
            numbers = [self._site_of.get(name) for name in node.input[:2]]
            if restorer is None or codes is None or codes.dtype != _INT32 or not any(n in choice for n in numbers):
                continue
            if (old := grid_of(wiring, restorer, _INT32, codes.shape)) is None:
                continue
            if (stored := restorer.input[0]) not in self._biases:
                found = find_original(self.reference, stored, codes, old)
                self._biases[stored] = found or Original(stored, wrap(old.values(codes)))
            bias = self._biases[stored]
            patcher = Patcher(wiring)
            grid = self._bias_grid(node, choice, bias)
            if grid is None:
                name = patcher.weight(bias.name, bias.weight.numpy().astype(old.scale.dtype))
            else:
                inputs = stored_on(patcher, bias, grid, old.scale.dtype)
                attributes = {"axis": codes.ndim - 1} if grid.scale.ndim else {}
                name = patcher.node(f"{bias.name}_dequantized", "DequantizeLinear", inputs, **attributes)
            patcher.replace(node, rewired(node, {2: name}))
            yield patcher.patch

    def _bias_grid(self, node: onnx.NodeProto, choice: Choice, bias: Original) -> Grid | None:
        """None if the bias is better left in float, as it is where the op computes in floats."""
        product = np.ones((), np.float32)
        for name in node.input[:2]:
            number, restorer = self._site_of.get(name), self.wiring.writer(name, "DequantizeLinear")
            change = None if number is None else choice.get(number)
            scale = self.wiring.constant(restorer, 1) if restorer is not None else None
            if scale is None or (change and change.kind == "float"):
                return None
            if number is not None and isinstance(site := self.sites[number], Weight):
                scale = site.scale_with(change)
            elif change and change.grid:
                scale = np.array(change.grid[0], np.float32)
            product = product * np.squeeze(scale).astype(np.float32)
        array = bias.weight.numpy()
        if product.shape not in ((), array.shape[-1:]) or not np.all(np.abs(array) < product * _BIAS_REACH):
            return None
        return Grid(np.asarray(product), np.zeros(product.shape, _INT32))


def _same(a: Grid, b: Grid | None) -> bool:
    return b is not None and all(map(np.array_equal, a, b))


def _is_quantized(op: Op) -> bool:
    inside = [op, *(inner for block in op.blocks.values() for _, inner in block.walk())]
    return any(each.type in _INTEGER_OPS or each.type.startswith(("QLinear", "QGemm", "QAttention")) for each in inside)
