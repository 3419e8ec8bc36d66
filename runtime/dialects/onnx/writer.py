"""Ops and blocks, as ONNX protos."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.ir.program import Block, Names, Op, Variable
from opstep.runtime.values.dtypes import onnx_code

_IR_VERSION = 10  # The first with overloaded functions. Runtimes refuse one that is newer than they are.
_USUAL_OPSET = 21


def write_model(block: Block) -> onnx.ModelProto:
    """A model whose graph is `block`, with the opsets and functions that its ops need."""
    ops = [op for _, op in block.walk()]
    model = helper.make_model(
        write_graph(block),
        ir_version=_IR_VERSION,
        opset_imports=_opsets(ops),
        functions=[_write_function(op) for op in ops if "function" in op.blocks],
    )
    _name_functions_apart(model)
    return model


def _name_functions_apart(model: onnx.ModelProto) -> None:
    """ONNX Runtime 1.23 ignores a function's overload, and would give every call the body of the last one."""
    names = Names()
    renamed = {function.overload: names.claim(function.name) for function in model.functions}
    for function in model.functions:
        function.name = renamed[function.overload]
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)] if renamed else []
    for node in nodes:
        node.op_type = renamed.get(node.overload, node.op_type)
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]


def write_graph(block: Block) -> onnx.GraphProto:
    inputs, outputs = (
        [helper.make_value_info(name, write_type(block.variables.get(name) or Variable(name))) for name in names]
        for names in (block.inputs, block.outputs)
    )
    weights = [write_tensor(weight.numpy(), name) for name, weight in block.weights.items()]
    return helper.make_graph([write_node(op) for op in block.ops], block.name or "graph", inputs, outputs, weights)


def write_node(op: Op) -> onnx.NodeProto:
    node = helper.make_node(op.type, op.inputs, op.outputs, op.name, domain=op.domain)
    if "function" in op.blocks:
        node.overload = op.name  # Each call has its own block, with the attributes already filled in.
        return node
    node.attribute.extend(_write_attribute(op, name, value) for name, value in op.attrs.items())
    node.attribute.extend(helper.make_attribute(name, write_graph(block)) for name, block in op.blocks.items())
    return node


def write_type(variable: Variable) -> onnx.TypeProto:
    """The type is left empty, for a runtime to infer, where the variable does not give enough for one."""
    if variable.dtype is None or variable.kind == "map":
        return onnx.TypeProto()
    written = helper.make_tensor_type_proto(onnx_code(variable.dtype), variable.shape)
    if variable.kind == "sequence":
        written = helper.make_sequence_type_proto(written)
    return helper.make_optional_type_proto(written) if variable.optional else written


def _write_function(call: Op) -> onnx.FunctionProto:
    body = call.blocks["function"]
    nodes = [
        helper.make_node("Constant", [], [name], value=write_tensor(w.numpy())) for name, w in body.weights.items()
    ]
    nodes += [write_node(op) for op in body.ops]
    opsets = _opsets(op for _, op in body.walk())
    return helper.make_function(call.domain, call.type, body.inputs, body.outputs, nodes, opsets, overload=call.name)


def _opsets(ops: Iterable[Op]) -> list[onnx.OperatorSetIdProto]:
    versions = {"": _USUAL_OPSET} | {op.domain: op.version for op in ops}
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


def _write_attribute(op: Op, name: str, value: Any) -> AttributeProto:
    many = isinstance(value, tuple | list)
    items = [_attribute_item(item) for item in (value if many else [value])]
    # Python does not tell an empty list of floats from one of integers, and people write 2 for 2.0.
    declared = _declared_type(op, name)
    if declared in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        items = [float(item) if isinstance(item, int) else item for item in items]
    if not items:
        return helper.make_attribute(name, [], attr_type=declared or AttributeProto.INTS)
    return helper.make_attribute(name, items if many else items[0])


def _attribute_item(item: Any) -> Any:
    match item:
        case str():
            return item.encode(errors="surrogateescape")
        case np.ndarray():
            return write_tensor(item)
        case Variable():
            return write_type(item)
        case Integral():
            return int(item)
        case Real():
            return float(item)
    return item


def _declared_type(op: Op, name: str) -> Any:
    schema = schema_of(op.domain, op.type, op.version)
    attribute = None if schema is None else schema.attributes.get(name)
    return None if attribute is None else attribute.type.value
