"""A copy of a model's own proto to make changes in. Its large weights stay where they lie until it is written."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto

from opstep.runtime.dialects.onnx.encoding import read_array, stored_size, write_tensor
from opstep.runtime.dialects.onnx.file import LARGE_TENSOR
from opstep.runtime.dialects.onnx.tensors import TensorReader, text
from opstep.runtime.errors import UsageError
from opstep.runtime.ir.program import Block, Names, Op, Program, source_of
from opstep.runtime.values.dtypes import onnx_code
from opstep.runtime.values.tensor import Tensor, wrap

FIRST_IR_WITH_CONSTANTS = 4
"""Before this version of the format, every initializer must be an input too."""

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "string_data")


@dataclass(eq=False)
class Draft:
    model: onnx.ModelProto
    held: dict[str, Tensor]
    """The data of the main graph's large initializers, whose protos have only a name, a type and a shape."""
    source: Path | onnx.ModelProto
    files: frozenset[Path]
    """The source's file, and those of its external data."""

    @classmethod
    def of(cls, program: Program) -> Draft:
        source = source_of(program)
        if source is None:
            raise UsageError(
                f'"{program.name}" was not loaded from an ONNX model, so there is none to write a changed copy of. '
                "A file that opstep saved does not hold the model either: load the ONNX file itself."
            )
        proto, path = source
        model, held, files = copied(proto), {}, {path} if path else set()
        for tensor in tensors_of(model):
            if path and tensor.data_location == TensorProto.EXTERNAL:
                files.update(path.parent / entry.value for entry in tensor.external_data if entry.key == "location")
        for tensor in model.graph.initializer:
            weight = program.block.weights[text(tensor.name)]
            if _is_large(weight):
                held[tensor.name] = weight
                clear_data(tensor)
            elif tensor.data_location == TensorProto.EXTERNAL:
                fill(tensor, weight)
        reader = TensorReader(path)
        for tensor in tensors_of(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                fill(tensor, reader.read(tensor, text(tensor.name)))
        # A proto frees what was cleared from it only when it is dropped, hence the second copy.
        return cls(copied(model), held, path or proto, frozenset(files))

    def copy(self) -> Draft:
        return Draft(copied(self.model), dict(self.held), self.source, self.files)

    @property
    def nbytes(self) -> int:
        """The size of the files that it is written to, but for a few bytes for each weight."""
        return int(self.model.ByteSize()) + sum(stored_size(w.dtype, w.shape) for w in self.held.values())

    @functools.cached_property
    def names(self) -> Names:
        """For new values and nodes."""
        return names_in([self.model.graph, *self.model.functions])

    def weight(self, graph: onnx.GraphProto, tensor: TensorProto) -> Tensor:
        """The data of one of a graph's initializers."""
        if graph is self.model.graph and tensor.name in self.held:
            return self.held[tensor.name]
        return wrap(read_array(tensor))

    def set_weight(self, graph: onnx.GraphProto, tensor: TensorProto, value: Tensor) -> None:
        if graph is not self.model.graph:
            fill(tensor, value)
        elif _is_large(value):
            self.held[tensor.name] = value
            clear_data(tensor)
            tensor.data_type, tensor.dims[:] = onnx_code(value.dtype), value.shape
        else:
            self.held.pop(tensor.name, None)
            fill(tensor, value)

    def add_weight(self, graph: onnx.GraphProto, name: str, value: Tensor) -> None:
        self.set_weight(graph, graph.initializer.add(name=name), value)
        if self.model.ir_version < FIRST_IR_WITH_CONSTANTS and graph is self.model.graph:
            graph.input.append(onnx.helper.make_tensor_value_info(name, onnx_code(value.dtype), value.shape))

    def drop_values(self, names: Collection[str]) -> None:
        """Remove what the main graph stores and declares under these names."""
        graph = self.model.graph
        lists: list[Any] = [graph.initializer, graph.input, graph.value_info]
        for entries in lists:
            for index in reversed([index for index, entry in enumerate(entries) if entry.name in names]):
                del entries[index]
        self.held = {name: weight for name, weight in self.held.items() if name not in names}


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def is_constant(node: onnx.NodeProto) -> bool:
    return is_standard(node, "Constant") and len(node.output) == 1


def is_standard(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def with_ops(nodes: Iterable[onnx.NodeProto], block: Block) -> list[tuple[onnx.NodeProto, Op | None]]:
    """Each node with the op that was read from it, whatever that was named. A Constant has none."""
    ops = iter(block.ops)
    pairs = [(node, None if is_constant(node) else next(ops, None)) for node in nodes]
    lost = any(not is_constant(node) and not _is_read_from(op, node) for node, op in pairs)
    if lost or next(ops, None):
        raise UsageError("The onnx.ModelProto has been changed since it was loaded: load it again.")
    return pairs


def _is_read_from(op: Op | None, node: onnx.NodeProto) -> bool:
    return op is not None and (op.type, op.inputs) == (text(node.op_type), tuple(map(text, node.input)))


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == AttributeProto.GRAPH and not a.ref_attr_name}


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and every name that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node).values():
        names += [name for inner in graph.node for name in reads(inner)] + [output.name for output in graph.output]
    return names


def names_in(roots: Sequence[Any]) -> Names:
    """With every name of a node or a value in these graphs or functions taken."""
    names = Names()
    for holder in _with_subgraphs(roots):
        names.reserve(name for node in holder.node for name in (node.name, *node.input, *node.output))
        if isinstance(holder, onnx.GraphProto):
            names.reserve(info.name for info in (*holder.input, *holder.value_info))
            names.reserve(tensor.name for tensor in holder.initializer)
        else:
            names.reserve(holder.input)
    return names


def _with_subgraphs(roots: Sequence[Any]) -> list[Any]:
    holders = list(roots)
    for holder in holders:
        holders += [graph for node in holder.node for graph in subgraphs(node).values()]
    return holders


def tensors_of(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for holder in _with_subgraphs([model.graph, *model.functions]):
        yield from getattr(holder, "initializer", ())
        for attribute in (attribute for node in holder.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def set_nodes(holder: Any, nodes: Sequence[onnx.NodeProto]) -> None:
    copies = list(map(copied, nodes))
    del holder.node[:]
    holder.node.extend(copies)


def opset_of(holder: Any, domain: str = "") -> int | None:
    """Of a model or a function."""
    spellings = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in holder.opset_import if entry.domain in spellings), None)


def fill(tensor: TensorProto, value: Tensor) -> None:
    """Give a proto other data, and leave it its name and its metadata."""
    clear_data(tensor)
    tensor.ClearField("dims")
    tensor.MergeFrom(write_tensor(value.numpy()))


def clear_data(tensor: TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)


def _is_large(weight: Tensor) -> bool:
    return weight.dtype.kind != "O" and stored_size(weight.dtype, weight.shape) >= LARGE_TENSOR
