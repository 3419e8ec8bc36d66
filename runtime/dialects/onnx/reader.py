"""An ONNX model, as a Program. The model need not pass the ONNX checker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from opstep.runtime.dialects.onnx.file import Spans, read_model
from opstep.runtime.dialects.onnx.functions import Signature, count_ops, definition
from opstep.runtime.dialects.onnx.origin import origin
from opstep.runtime.dialects.onnx.tensors import TensorReader, read_variable, text
from opstep.runtime.errors import ModelError, listed
from opstep.runtime.ir.program import (
    EMPTY,
    MAX_DEPTH,
    MAX_OPS,
    Block,
    Names,
    Op,
    Program,
    Variable,
)
from opstep.runtime.ir.variables import Variables
from opstep.runtime.ops.validation import check_program
from opstep.runtime.values.tensor import Tensor, wrap

_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}
_GRAPH = AttributeProto.GRAPH
_PLAIN_ATTRIBUTES: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda a: a.i,
    AttributeProto.INTS: lambda a: tuple(a.ints[:]),
    AttributeProto.FLOAT: lambda a: a.f,
    AttributeProto.FLOATS: lambda a: tuple(a.floats[:]),
    AttributeProto.STRING: lambda a: a.s.decode(errors="surrogateescape"),  # It may be binary, for a custom op.
    AttributeProto.STRINGS: lambda a: tuple(item.decode(errors="surrogateescape") for item in a.strings),
    AttributeProto.TYPE_PROTO: lambda a: read_variable(a.name, a.tp),
}


def read_onnx(source: Path | onnx.ModelProto) -> Program:
    path = source if isinstance(source, Path) else None
    model, spans = read_model(source) if isinstance(source, Path) else (source, {})
    if not model.HasField("graph"):
        raise ModelError("The model holds no graph.")
    reader = _Reader(path, model.functions)
    if reader.functions:
        _check_size(count_ops(model.graph.node, reader.functions))
    opsets = _opsets(model.opset_import)
    notes = []
    if not opsets:
        opsets[""] = onnx.defs.onnx_opset_version()
        notes.append(f"The model names no opset, so its ops have their meaning at opset {opsets['']}.")
    block = reader.graph(model.graph, _Context(opsets), spans)
    inputs = [read_variable(text(info.name), info.type) for info in model.graph.input]
    overridable = tuple(variable for variable in inputs if variable.name in block.weights)
    program = Program(
        path.name if path else text(model.graph.name) or "model",
        replace(block, inputs=tuple(name for name in block.inputs if name not in block.weights)),
        tuple(variable for variable in inputs if variable.name not in block.weights),
        tuple(read_variable(text(info.name), info.type) for info in model.graph.output),
        (),
        overridable,
    )
    if reader.renamed:
        notes.append(f"Ops with an empty or repeated name were given one: {listed(reader.renamed, 3)}.")
    return replace(program, notes=(*notes, *check_program(program)), _source=(model, path))


def _check_size(ops: int) -> None:
    if ops > MAX_OPS:
        raise ModelError(f"The model has more than {MAX_OPS:,} ops, which is the limit.")


@dataclass(frozen=True)
class _Context:
    """Where a list of nodes stands."""

    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    """Inside a function: the calling op's name, which keeps the names of each call's ops apart."""
    arguments: Mapping[str, AttributeProto] | None = None
    """Inside a function: the calling op's attributes."""


class _Reader:
    def __init__(self, path: Path | None, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.renamed: list[str] = []
        self._tensors = TensorReader(path)
        self._names = Names()
        self._given_out: set[str] = set()
        self._unreserved: list[tuple[str, Sequence[onnx.NodeProto]]] = []
        self._nodes = 0

    def graph(self, graph: onnx.GraphProto, context: _Context, spans: Spans | None = None) -> Block:
        weights = {
            text(proto.name): self._tensors.read(proto, text(proto.name), spans.get(index) if spans else None)
            for index, proto in enumerate(graph.initializer)
        }
        for sparse in graph.sparse_initializer:
            weights[text(sparse.values.name)] = self._tensors.read_sparse(sparse, text(sparse.values.name))
        inputs, outputs = (tuple(text(info.name) for info in side) for side in (graph.input, graph.output))
        declared = [*graph.value_info, *graph.output, *graph.input]
        return self._block(text(graph.name), graph.node, inputs, outputs, declared, weights, context)

    def function(
        self, function: onnx.FunctionProto, caller: str, attributes: Iterable[AttributeProto], context: _Context
    ) -> Block:
        """Each call gets a block of its own, with the call's attributes filled in."""
        inner = _Context(
            {**context.opsets, **_opsets(function.opset_import)},
            context.depth + 1,
            caller + "/",
            {attribute.name: attribute for attribute in [*function.attribute_proto, *attributes]},
        )
        inputs, outputs = tuple(map(text, function.input)), tuple(map(text, function.output))
        return self._block(text(function.name), function.node, inputs, outputs, function.value_info, {}, inner)

    def _block(
        self,
        name: str,
        nodes: Sequence[onnx.NodeProto],
        inputs: tuple[str, ...],
        outputs: tuple[str, ...],
        declared: Iterable[onnx.ValueInfoProto],
        weights: dict[str, Tensor],
        context: _Context,
    ) -> Block:
        if context.depth > MAX_DEPTH:
            raise ModelError(f'The block "{name}" is nested more than {MAX_DEPTH} deep, which is the limit.')
        self._nodes += len(nodes)
        _check_size(self._nodes)
        ops = self._ops(nodes, weights, context)
        written = filter(None, chain.from_iterable([op.outputs for op in ops]))
        variables: dict[str, Variable | None] = dict.fromkeys(chain(inputs, written))
        for info in declared:
            if (local := text(info.name)) in variables and local not in weights:
                variables[local] = read_variable(local, info.type)
        variables.update((local, Variable(local, weight.dtype, weight.shape)) for local, weight in weights.items())
        return Block(name, tuple(ops), inputs, outputs, Variables(variables), MappingProxyType(weights))

    def _ops(self, nodes: Sequence[onnx.NodeProto], weights: dict[str, Tensor], context: _Context) -> list[Op]:
        """The ops among the nodes. Constants are added to `weights`.

        Each read of a protobuf field is slow. A short slice is much quicker to walk than protobuf's own container.
        """
        prefix, given_out, ops = context.prefix, self._given_out, []
        self._unreserved.append((prefix, nodes))
        kinds = functools.cache(functools.partial(_kind, context.opsets))
        for index, node in enumerate(chain.from_iterable(nodes[at : at + 64] for at in range(0, len(nodes), 64))):
            op_type, domain, version = kinds(node.op_type, node.domain)
            given, inputs, outputs = node.name, tuple(node.input[:]), tuple(node.output[:])
            try:
                "".join((given, *inputs, *outputs))
            except TypeError:  # protobuf gives bytes for a name that is not valid UTF-8.
                given, inputs, outputs = text(given), tuple(map(text, inputs)), tuple(map(text, outputs))
            if op_type == "Constant" and not domain and len(outputs) == 1:
                weights[outputs[0]] = self._constant(outputs[0], node, context)
                continue
            name = prefix + given
            if not given or name in given_out:
                name = self._claim(name if given else f"{prefix}{op_type}_{index}")
                if not prefix:
                    self.renamed.append(name)
            given_out.add(name)
            attrs = blocks = EMPTY
            if (attributes := node.attribute) or self.functions:
                attrs, blocks = self._attributes(node, _resolved(attributes, context), name, context)
            module, source = origin(node, given)
            ops.append(Op(name, op_type, inputs, outputs, attrs, domain, version, module, source, blocks))
        return ops

    def _claim(self, wanted: str) -> str:
        """A name that no node has. Few models need one, so the nodes' own are gathered only now."""
        while self._unreserved:
            prefix, nodes = self._unreserved.pop()
            self._names.reserve(prefix + text(node.name) for node in nodes)
        return self._names.claim(wanted)

    def _attributes(
        self, node: onnx.NodeProto, attributes: Sequence[AttributeProto], name: str, context: _Context
    ) -> tuple[Mapping[str, Any], Mapping[str, Block]]:
        attrs, blocks = {}, {}
        for attribute in attributes:
            if attribute.type == _GRAPH:
                blocks[text(attribute.name)] = self.graph(attribute.g, replace(context, depth=context.depth + 1))
            else:
                attrs[text(attribute.name)] = self._attribute(attribute, name)
        if self.functions and (function := self.functions.get((node.domain, node.op_type, node.overload))):
            blocks = {"function": self.function(function, name, attributes, context)}
        return MappingProxyType(attrs) if attrs else EMPTY, MappingProxyType(blocks) if blocks else EMPTY

    def _constant(self, name: str, node: onnx.NodeProto, context: _Context) -> Tensor:
        for attribute in _resolved(node.attribute, context):
            if attribute.name == "value" and attribute.HasField("t"):
                return self._tensors.read(attribute.t, name)
            if attribute.name == "sparse_value":
                return self._tensors.read_sparse(attribute.sparse_tensor, name)
            if dtype := _CONSTANT_DTYPES.get(text(attribute.name).removeprefix("value_").removesuffix("s")):
                return wrap(np.array(self._attribute(attribute, name), dtype))
        raise ModelError(f'The Constant that writes "{name}" has no value.')

    def _attribute(self, attribute: AttributeProto, owner: str) -> Any:
        kind = attribute.type
        if read := _PLAIN_ATTRIBUTES.get(kind):
            return read(attribute)
        match kind:
            case AttributeProto.TENSOR:
                return self._tensors.read(attribute.t, owner).numpy()
            case AttributeProto.TENSORS:
                return tuple(self._tensors.read(tensor, owner).numpy() for tensor in attribute.tensors)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.read_sparse(attribute.sparse_tensor, owner).numpy()
        raise ModelError(f'The attribute "{attribute.name}" of the op "{owner}" has no type that opstep can read.')


def _resolved(given: Sequence[AttributeProto], context: _Context) -> Sequence[AttributeProto]:
    """A node's attributes, with those that refer to a function's own replaced by the caller's."""
    if context.arguments is None:
        return given[:]
    attributes = []
    for attribute in given:
        if not attribute.ref_attr_name:
            attributes.append(attribute)
        elif attribute.ref_attr_name in context.arguments:
            attributes.append(AttributeProto())
            attributes[-1].CopyFrom(context.arguments[attribute.ref_attr_name])
            attributes[-1].name = attribute.name
    return attributes


def _kind(opsets: Mapping[str, int], op_type: str, domain: str) -> tuple[str, str, int]:
    op_type, domain = text(op_type), _domain(domain)
    return op_type, domain, opsets.get(domain, 1)


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


@functools.lru_cache(maxsize=1024)
def read_definition(op: Op, inputs: Signature) -> Block | None:
    """The block that the standard defines `op` by, on such inputs."""
    function, attributes = definition(op, inputs)
    if not function.node:
        return None
    # A definition lists every optional output, but computes only those that the op names.
    function.output[:] = [name if wanted else "" for name, wanted in zip(function.output, op.outputs, strict=False)]
    return _Reader(None).function(function, op.name, attributes, _Context({op.domain: op.version}))
