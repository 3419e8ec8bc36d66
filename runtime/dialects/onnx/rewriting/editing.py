"""Writing other weights and attributes into a model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.rewriting.draft import Draft, subgraphs, with_ops
from opstep.runtime.dialects.onnx.tensors import text
from opstep.runtime.dialects.onnx.writer import write_node
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.values.dtypes import onnx_code
from opstep.runtime.values.tensor import Tensor


def edited(
    program: Program, weights: Mapping[Tensor, Tensor], ops: Mapping[str, Op]
) -> tuple[Draft, set[Tensor | str]]:
    """The model with other `weights` in place of its own, and with the attributes of `ops`, which go by name.

    Also gives the keys of those that were written. What is inside a function is not, since all its calls share that.
    """
    draft = Draft.of(program)
    written: set[Tensor | str] = set()
    reshaped = False
    graphs = list(_graphs(draft.model.graph, program.block))
    for graph, block in graphs:
        changed = {name: weights[old] for name, old in block.weights.items() if old in weights}
        for name, new in changed.items():
            old = block.weights[name]
            _set_weight(draft, graph, name, new)
            written.add(old)
            reshaped |= (old.dtype, old.shape) != (new.dtype, new.shape)
        for node, op in with_ops(graph.node, block):
            if op is not None and op.name in ops:
                _set_attributes(node, op, ops[op.name])
                written.add(op.name)
                reshaped = True
    if reshaped or any(old.dtype.kind == "i" for old in weights):
        # An attribute or an integer weight may set a shape, and a runtime trusts the shapes that are declared.
        for graph, _ in graphs:
            del graph.value_info[:]
    return draft, written


def declare_outputs(draft: Draft, outputs: Mapping[str, Any]) -> None:
    """Correct what the model declares about its outputs, where these arrays contradict it."""
    for info in draft.model.graph.output:
        array, declared = outputs.get(info.name), info.type.tensor_type
        if not isinstance(array, np.ndarray) or not info.type.HasField("tensor_type"):
            continue
        declared.elem_type = onnx_code(array.dtype)
        if declared.HasField("shape") and len(declared.shape.dim) != array.ndim:
            info.type.CopyFrom(helper.make_tensor_type_proto(declared.elem_type, [None] * array.ndim))
        for dimension, size in zip(info.type.tensor_type.shape.dim, array.shape, strict=False):
            if dimension.HasField("dim_value") and dimension.dim_value != size:
                dimension.Clear()


def _graphs(graph: onnx.GraphProto, block: Block) -> Iterator[tuple[onnx.GraphProto, Block]]:
    yield graph, block
    for node, op in with_ops(graph.node, block):
        if op is not None and "function" not in op.blocks:
            for name, inner in subgraphs(node).items():
                yield from _graphs(inner, op.blocks[name])


def _set_weight(draft: Draft, graph: onnx.GraphProto, name: str, value: Tensor) -> None:
    for tensor in graph.initializer:
        if text(tensor.name) == name:
            draft.set_weight(graph, tensor, value)
            for info in graph.input:
                if info.name == tensor.name:
                    info.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, value.shape))
    for index, sparse in enumerate(graph.sparse_initializer):
        if text(sparse.values.name) == name:
            del graph.sparse_initializer[index]
            draft.add_weight(graph, name, value)
            break
    for node in graph.node:
        if list(map(text, node.output)) == [name]:
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("value", write_tensor(value.numpy())))


def _set_attributes(node: onnx.NodeProto, old: Op, new: Op) -> None:
    """Attributes that were not edited keep their protos."""
    changed = {name for name in {*old.attrs, *new.attrs} if old.attrs.get(name) is not new.attrs.get(name)}
    for index in reversed([index for index, attribute in enumerate(node.attribute) if attribute.name in changed]):
        del node.attribute[index]
    node.attribute.extend(attribute for attribute in write_node(new).attribute if attribute.name in changed)
