"""Which of a model's values are float32, and which operands of a node may be narrow floats instead."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper, shape_inference

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.rewriting.draft import copied, is_constant, is_standard, subgraphs, with_ops
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.writer import write_node
from opstep.runtime.ir.program import Block
from opstep.runtime.values.dtypes import DType, onnx_code


class Signature(NamedTuple):
    """The positions at which a node reads and writes narrow floats."""

    inputs: frozenset[int]
    outputs: frozenset[int]


class _Formal(NamedTuple):
    parameter: str
    types: frozenset[str]


def typed_graph(model: onnx.ModelProto, seen: Mapping[str, DType]) -> onnx.GraphProto:
    """A copy of the main graph with the type of every value that can be inferred, or else was `seen` in a run."""
    typed = _inferred(model)
    if _declare_seen(typed.graph, seen):
        typed = _inferred(typed)
    return typed.graph


def typed_body(
    model: onnx.ModelProto,
    function: onnx.FunctionProto,
    inputs: Sequence[onnx.TypeProto],
    block: Block,
    seen: Mapping[str, DType],
) -> onnx.GraphProto:
    """As `typed_graph`, for one call of a function. `block` is that call's, and has the caller's attributes."""
    graph = onnx.GraphProto(name=function.name)
    for node, op in with_ops(function.node, block):
        graph.node.append(node)
        if is_constant(node):
            del graph.node[-1].attribute[:]
            value = write_tensor(block.weights[node.output[0]].numpy())
            graph.node[-1].attribute.append(helper.make_attribute("value", value))
        elif op is not None and not op.blocks:
            graph.node[-1].CopyFrom(write_node(op))
    graph.input.extend(map(helper.make_value_info, function.input, inputs))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    versions = {entry.domain: entry for entry in (*model.opset_import, *function.opset_import)}
    body = helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=list(versions.values()), functions=model.functions
    )
    return typed_graph(body, seen)


def _inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError):
        return shape_inference.infer_shapes(model)
    copy: onnx.ModelProto = copied(model)
    return copy


def _declare_seen(graph: onnx.GraphProto, seen: Mapping[str, DType]) -> bool:
    """Returns whether any type was added."""
    declared = {info.name: info for info in (*graph.value_info, *graph.output)}
    added = False
    for node in graph.node:
        for name in node.output:
            if name in seen and not (name in declared and declared[name].type.WhichOneof("value")):
                info = declared.get(name) or graph.value_info.add(name=name)
                info.type.tensor_type.elem_type, added = onnx_code(seen[name]), True
        for inner in subgraphs(node).values():
            added |= _declare_seen(inner, seen)
    return added


def narrow_signature(
    node: onnx.NodeProto, version: int | None, dtype: DType, inputs: Sequence[int], outputs: Sequence[int]
) -> Signature | None:
    """Given the positions of a node's float32 operands: those that become `dtype`. None if the op has no such form."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    if version is None or (formals := _formals(domain, node.op_type, version)) is None:
        return None
    taken = {position: formals[0][min(position, len(formals[0]) - 1)] for position in inputs}
    given = {position: formals[1][min(position, len(formals[1]) - 1)] for position in outputs}
    spelled = f"tensor({dtype.name})"
    narrow = {position: formal.parameter for position, formal in taken.items() if spelled in formal.types}
    if is_standard(node, "Cast", "ConstantOfShape"):
        is_free = all(spelled in formal.types for formal in given.values())
        is_own = not any(attribute.ref_attr_name for attribute in node.attribute)
        return Signature(frozenset(narrow), frozenset(outputs)) if is_free and is_own else None
    following = {position for position, formal in given.items() if formal.parameter in narrow.values()}
    # A norm's statistics have a type of their own. Any other result that follows no input may still depend on one.
    if following != set(outputs) and 0 not in following:
        return None
    return Signature(frozenset(narrow), frozenset(following))


@functools.cache
def _formals(domain: str, op_type: str, version: int) -> tuple[list[_Formal], ...] | None:
    """The op's inputs and outputs, as the standard has them or else as ONNX Runtime does."""
    if (schema := schema_of(domain, op_type, version)) is not None:
        return tuple(
            [_Formal(f.type_str, frozenset(f.types)) for f in side] for side in (schema.inputs, schema.outputs)
        )
    if (schema := _runtime_schemas().get((domain, op_type))) is not None:
        return tuple([_Formal(f.typeStr, frozenset(f.types)) for f in side] for side in (schema.inputs, schema.outputs))
    return None


@functools.cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    return {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
