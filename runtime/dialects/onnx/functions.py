"""Ops that are defined in terms of others, by the model or by the ONNX standard."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.writer import write_node
from opstep.runtime.errors import ModelError
from opstep.runtime.ir.program import MAX_DEPTH, Op
from opstep.runtime.values.dtypes import onnx_code
from opstep.runtime.values.tensor import Tensor, Value

_GRAPH = onnx.AttributeProto.GRAPH

FunctionKey: TypeAlias = tuple[str, str, str]
Signature: TypeAlias = tuple[tuple[np.dtype[Any], tuple[int, ...]] | None, ...]


def count_ops(nodes: Sequence[onnx.NodeProto], functions: Mapping[FunctionKey, onnx.FunctionProto]) -> int:
    """How many ops there are with every call expanded. A small file can describe billions, so none is built."""
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"The model's blocks and functions nest more than {MAX_DEPTH} deep, which is the limit.")
        total = len(nodes)
        for node in nodes:
            for attribute in node.attribute[:]:
                if attribute.type == _GRAPH:
                    total += count(attribute.g.node, depth + 1)
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = count(functions[key].node, depth + 1)
                total += sizes[key]
        return total

    return count(nodes, 0)


@functools.lru_cache(maxsize=4096)
def has_definition(domain: str, op_type: str, version: int) -> bool:
    schema = schema_of(domain, op_type, version)
    if schema is None:
        return False
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def signature(inputs: Sequence[Value]) -> Signature:
    return tuple((value.dtype, value.shape) if isinstance(value, Tensor) else None for value in inputs)


def definition(op: Op, inputs: Signature) -> tuple[onnx.FunctionProto, list[onnx.AttributeProto]]:
    """The standard's function for `op` on such inputs, and the attributes to call it with."""
    schema = schema_of(op.domain, op.type, op.version)
    node = write_node(op)
    if unknown := sorted(op.attrs.keys() - schema.attributes.keys()):
        raise NotImplementedError(f'the attribute "{unknown[0]}" is not implemented')
    if (op.domain, op.type) == ("", "MeanVarianceNormalization") and op.version < 29 and inputs and inputs[0]:
        body = _mean_variance_normalization(inputs[0][0]).SerializeToString()
    elif versions := schema.context_dependent_function_opset_versions:
        types = [
            helper.make_tensor_type_proto(onnx_code(spec[0]), spec[1]) if spec else onnx.TypeProto() for spec in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            _nearest(versions, op.version), node.SerializeToString(), [type_.SerializeToString() for type_ in types]
        )
    else:
        body = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, op.version))
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    function = onnx.FunctionProto.FromString(body)
    if op.domain and all(entry.domain for entry in function.opset_import):  # FlexAttention's names no default opset.
        function.opset_import.append(helper.make_opsetid("", onnx.defs.onnx_opset_version()))
    return function, [*defaults, *node.attribute]


def _mean_variance_normalization(dtype: np.dtype[Any]) -> onnx.FunctionProto:
    """As opset 29 defines it. The earlier definition fits only float32, and loses a variance beside a large mean."""
    wide = onnx.TensorProto.DOUBLE if dtype == np.float64 else onnx.TensorProto.FLOAT
    return onnx.parser.parse_function(f"""
        <opset_import: ["": 15]> MeanVarianceNormalization <axes> (X) => (Y) {{
            wide = Cast<to = {wide}>(X)
            mean = ReduceMean<axes: ints = @axes>(wide)
            centered = Sub(wide, mean)
            squares = Mul(centered, centered)
            variance = ReduceMean<axes: ints = @axes>(squares)
            deviation = Sqrt(variance)
            epsilon = Constant<value = {"double" if dtype == np.float64 else "float"} {{1e-9}}>()
            divisor = Add(deviation, epsilon)
            normalized = Div(centered, divisor)
            Y = CastLike(normalized, X)
        }}""")


def _nearest(versions: Sequence[int], wanted: int) -> int:
    """A definition may be written in a later opset than the op that it defines."""
    return max((version for version in versions if version <= wanted), default=min(versions))
