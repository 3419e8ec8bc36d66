"""The types of an op's outputs, from those of its inputs. ONNX's own rules do the work."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import checker, helper, shape_inference

from opstep.runtime.dialects.onnx.encoding import write_tensor
from opstep.runtime.dialects.onnx.schemas import schema_of
from opstep.runtime.dialects.onnx.tensors import read_variable
from opstep.runtime.dialects.onnx.writer import write_node, write_type
from opstep.runtime.ir.program import Op, Variable
from opstep.runtime.values.tensor import Tensor

Shape = tuple[int | str | None, ...] | None

_STEERING_SIZE = 256
"""A constant of up to this many elements may be a shape or a list of axes, so the rules get to see it."""

_PREFIXES = re.compile(r"\[\w+Error\] *|Inference error\(s\): *|\(op_type:[^)]*\): *|Node ?\([^)]*\) (with \S+ )?")


def infer(op: Op, inputs: Sequence[Variable | None], constants: Sequence[Tensor | None]) -> list[Variable]:
    """A nameless variable for each output. Raises ValueError if the op does not take these inputs or attributes."""
    unknown = [Variable("")] * len(op.outputs)
    if op.blocks or schema_of(op.domain, op.type, op.version) is None:
        return unknown
    if any(variable and variable.kind == "channel" for variable in inputs):
        raise ValueError("a channel is not a tensor, so receive from it first")
    names = tuple("" if variable is None else f"#{index}" for index, variable in enumerate(inputs))
    outputs = tuple(name and f"output {index}" for index, name in enumerate(op.outputs))
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {op.domain: op.version}
    try:
        node = write_node(replace(op, name="", inputs=names, outputs=outputs))
        checker.check_node(node, context)
        if any(v is not None and (v.dtype is None or v.kind == "map") for v in inputs):
            return unknown
        typed = [helper.make_value_info(name, write_type(v)) for name, v in zip(names, inputs, strict=True) if v]
        small = zip(names, constants, strict=True)
        known = [write_tensor(c.numpy(), name) for name, c in small if c is not None and c.size <= _STEERING_SIZE]
        graph = helper.make_graph([node], "", typed, [], known)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(op.domain, op.version)])
        found = shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.value_info
    except (checker.ValidationError, shape_inference.InferenceError, TypeError, RuntimeError) as error:
        raise ValueError(_PREFIXES.sub("", str(error).split("==> Context")[0]).strip().rstrip(".")) from error
    types = {info.name: read_variable("", info.type) for info in found}
    symbols = {size for variable in inputs if variable for size in variable.shape or ()}
    results = [_without_new_symbols(types.get(name, Variable("")), symbols) for name in outputs]
    if op.type == "Reshape" and results[0].shape is None:
        results[0] = _with_rank(results[0], inputs[-1])
    _check_sizes(op, [variable.shape if variable else None for variable in inputs], results[0].shape)
    return results


def fixed(shape: Shape) -> list[int] | None:
    """The sizes, if all of them are numbers."""
    sizes = [size for size in shape or () if isinstance(size, int)]
    return sizes if shape is not None and len(sizes) == len(shape) else None


def _check_sizes(op: Op, inputs: Sequence[Shape], output: Shape) -> None:
    """Common mistakes that ONNX's rules let through."""
    match op.type, inputs:
        case "Reshape", [shape, _] if (before := fixed(shape)) is not None and (after := fixed(output)) is not None:
            if math.prod(before) != math.prod(after):
                raise ValueError(f"{math.prod(before):,} elements do not fill the shape {after}")
        case "Conv", [(_, int(channels), *_), (_, int(depth), *_), *_]:
            if channels != (needed := depth * op.attrs.get("group", 1)):
                raise ValueError(f"the weights need {needed} input channels, but the input has {channels}")


def _without_new_symbols(variable: Variable, known: set[Any]) -> Variable:
    """ONNX makes up a name for each open size, and would give the next op's the same one."""
    if variable.shape is None:
        return variable
    return replace(variable, shape=tuple(n if isinstance(n, int) or n in known else None for n in variable.shape))


def _with_rank(variable: Variable, sizes: Variable | None) -> Variable:
    """The rules of older opsets do not see that a list of n sizes gives rank n."""
    match sizes and sizes.shape:
        case (int(rank),):
            return replace(variable, shape=(None,) * rank)
    return variable


def either(first: Variable, second: Variable) -> Variable:
    """The type of a value that is one of two. Raises ValueError if they differ in more than shape."""
    dtypes = {first.dtype, second.dtype}
    other_channel = "channel" in (first.kind, second.kind) and str(first) != str(second)
    if other_channel or (None not in dtypes and (len(dtypes) > 1 or first.kind != second.kind)):
        raise ValueError(f"{first} and {second}")
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    return replace(second if first.dtype is None else first, shape=shape, optional=first.optional or second.optional)
