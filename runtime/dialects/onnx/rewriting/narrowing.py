"""Converting a model to mixed precision.

Each node reads its floats in its own type and writes that type, as under `precision=`. A value is cast at most once,
in the graph that makes it, and only if some node needs the other type. So no cast lies between two nodes of one type.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from opstep.runtime.dialects.onnx.encoding import read_array
from opstep.runtime.dialects.onnx.rewriting.draft import (
    Draft,
    copied,
    fill,
    is_standard,
    names_in,
    opset_of,
    subgraphs,
    with_ops,
)
from opstep.runtime.dialects.onnx.rewriting.float_types import Signature, narrow_signature, typed_body, typed_graph
from opstep.runtime.ir.program import Block, Op, Program
from opstep.runtime.values.dtypes import DType, limits, onnx_code
from opstep.runtime.values.tensor import Tensor, wrap

WIDE = TensorProto.FLOAT
CAST_BYTES = 4096
"""A larger weight that is needed in both types is stored once and cast. A smaller one is stored twice."""


def narrowed(
    program: Program,
    dtype: DType,
    kept: Collection[str],
    *,
    clamp: Callable[[Tensor], Tensor],
    seen: Mapping[str, DType],
    fed: Collection[str],
    rounded: Collection[str],
) -> Draft:
    """The model with float32 replaced by `dtype`, except at its inputs and outputs and in the ops that are `kept`.

    `clamp` converts a stored constant. `seen` has the dtypes that values had in a run, for those that ONNX cannot
    infer. `fed` names the inputs that feeds give, since an initializer among those must keep its type. The main
    graph's weights in `rounded` are stored in `dtype`, and cast for the ops that read float32.
    """
    draft = Draft.of(program)
    called = _called(draft.model)
    narrowing = _Narrowing(draft, dtype, frozenset(kept), clamp, seen)
    scope = _Scope(draft.model.graph, typed_graph(draft.model, seen), draft.model, None)
    for value in filter(None, map(scope.floats.get, rounded)):
        value.is_rounded = True
    narrowing.convert(scope, program.block, fixed=fed)
    functions = draft.model.functions
    replaced = called - _called(draft.model)
    for index in reversed([index for index, f in enumerate(functions) if (f.domain, f.name) in replaced]):
        del functions[index]
    return draft


def _called(model: onnx.ModelProto) -> set[tuple[str, str]]:
    """The domain and type of every node that the main graph leads to."""
    found: set[tuple[str, str]] = set()
    holders: list[Any] = [model.graph]
    for holder in holders:
        for node in holder.node:
            holders += subgraphs(node).values()
            if (key := (node.domain, node.op_type)) not in found:
                found.add(key)
                holders += [function for function in model.functions if (function.domain, function.name) == key]
    return found


@dataclass(eq=False)
class _Float:
    """A value that is a float32 tensor in the source."""

    name: str
    scope: _Scope
    code: int = WIDE
    """The type in which it is made."""
    stored: TensorProto | None = None
    """An initializer, or the value of a Constant node."""
    is_initializer: bool = False
    is_rounded: bool = False
    """Whether it is stored narrow even for readers that need float32."""
    uses: list[tuple[int, Callable[[str], None]]] = field(default_factory=list)
    """For each reader, the type that it needs and how to tell it another name."""
    exit: int | None = None
    """If it is an output of its graph, the type that it must have under its own name."""
    writer: onnx.NodeProto | None = None


class _Scope:
    """A graph or a function's body. `typed` is a copy of it in which the types are filled in."""

    def __init__(self, holder: Any, typed: onnx.GraphProto, opsets: Any, outer: _Scope | None) -> None:
        self.holder, self.typed, self.opsets, self.outer = holder, typed, opsets, outer
        self.types = {info.name: info.type for info in (*typed.value_info, *typed.output, *typed.input)}
        for tensor in typed.initializer:
            self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.own = {name for node in holder.node for name in node.output}
        self.own.update((info.name for info in typed.input), (tensor.name for tensor in typed.initializer))
        wide = (name for name, declared in self.types.items() if declared.tensor_type.elem_type == WIDE)
        self.floats = {name: _Float(name, self) for name in wide if name in self.own}

    def owner(self, name: str) -> _Scope:
        return self if name in self.own or self.outer is None else self.outer.owner(name)

    def float(self, name: str) -> _Float | None:
        return self.owner(name).floats.get(name)

    def type_of(self, name: str) -> onnx.TypeProto:
        return self.owner(name).types.get(name) or onnx.TypeProto()

    def is_plain(self, name: str) -> bool:
        """Whether this is known to be a tensor, or is left out."""
        return not name or bool(self.type_of(name).tensor_type.elem_type)


class _Narrowing:
    def __init__(
        self,
        draft: Draft,
        dtype: DType,
        kept: frozenset[str],
        clamp: Callable[[Tensor], Tensor],
        seen: Mapping[str, DType],
    ) -> None:
        self._draft, self._dtype, self._kept, self._clamp, self._seen = draft, dtype, kept, clamp, seen
        self._narrow, self._names = onnx_code(dtype), draft.names
        self._source = copied(draft.model)
        self._functions = {(f.domain, f.name, f.overload): f for f in self._source.functions}
        self._specialised: dict[bytes, str] = {}

    def convert(self, scope: _Scope, block: Block, border: int = WIDE, fixed: Collection[str] = ()) -> None:
        """`border` is the type of the floats that enter and leave. `fixed` initializers keep their type."""
        holder = scope.holder
        for tensor in getattr(holder, "initializer", ()):
            if (value := scope.floats.get(tensor.name)) and tensor.name not in fixed:
                value.stored, value.is_initializer = tensor, True
        for info in scope.typed.input:
            if value := scope.floats.get(info.name):
                value.code = WIDE if value.is_initializer else border
        pairs = with_ops(holder.node, block)
        nodes = [(node, typed, op) for (node, op), typed in zip(pairs, scope.typed.node, strict=True)]
        signatures = [self._decide(scope, *each) for each in nodes]
        for (node, typed, op), signature in zip(nodes, signatures, strict=True):
            if op is not None:
                self._connect(scope, node, typed, op, signature)
        self._export(scope, border)
        after = self._nodes_for(scope)
        self._declare(scope, border)
        # The graphs around this one have yet to rename what its nodes read, so those nodes must not be copied.
        for index, (node, _) in reversed(list(enumerate(pairs))):
            for added in after.get(id(node), ()):
                holder.node.insert(index + 1, added)
        for added in reversed(after.get(None, [])):
            holder.node.insert(0, added)

    def _decide(self, scope: _Scope, node: onnx.NodeProto, typed: onnx.NodeProto, op: Op | None) -> Signature | None:
        """Settle the types that a node writes. Returns None if it stays as it is."""
        outputs = [scope.floats.get(name) for name in node.output]
        for value in filter(None, outputs):
            value.writer = node
        if op is None:
            if outputs[0]:
                outputs[0].stored = _constant_tensor(node)
            return None
        if op.name in self._kept or not all(map(scope.is_plain, (*node.input, *node.output))):
            return None
        inputs = [position for position, name in enumerate(node.input) if scope.float(name)]
        written = [position for position, value in enumerate(outputs) if value]
        if "function" in op.blocks or is_standard(node, "If", "Loop", "Scan"):
            inside = (inner for block in op.blocks.values() for _, inner in block.walk())
            is_wide = any(inner.name in self._kept for inner in inside) or not _has_typed_borders(typed)
            signature = None if is_wide else Signature(frozenset(inputs), frozenset(written))
        elif op.blocks:
            signature = None
        else:
            signature = narrow_signature(node, opset_of(scope.opsets, node.domain), self._dtype, inputs, written)
        for position in signature.outputs if signature else ():
            scope.floats[node.output[position]].code = self._narrow
        return signature

    def _connect(
        self, scope: _Scope, node: onnx.NodeProto, typed: onnx.NodeProto, op: Op, signature: Signature | None
    ) -> None:
        """Note the type in which a node reads each float, and convert what is inside it."""
        takes_any = is_standard(node, "Shape", "Size", "Cast")
        for position, name in enumerate(node.input):
            if value := scope.float(name):
                code = self._narrow if signature and position in signature.inputs else WIDE
                if takes_any and value.stored is None:
                    code = value.code
                value.uses.append((code, _setter(node.input, position)))
        if signature and signature.outputs:
            self._retype(node)
        if is_standard(node, "Cast"):
            self._drop_idle_cast(scope, node)
        if "function" in op.blocks:
            if signature is not None:
                self._specialise(scope, node, op.blocks["function"])
        elif op.name in self._kept:
            self._keep_captures(scope, node)
        else:
            for name, graph in subgraphs(node).items():
                inner = _Scope(graph, subgraphs(typed)[name], scope.opsets, scope)
                self.convert(inner, op.blocks[name], WIDE if signature is None else self._narrow)

    def _keep_captures(self, scope: _Scope, node: onnx.NodeProto) -> None:
        for graph in subgraphs(node).values():
            for inner in graph.node:
                for position, name in enumerate(inner.input):
                    if value := scope.float(name):
                        value.uses.append((WIDE, _setter(inner.input, position)))
                self._keep_captures(scope, inner)

    def _retype(self, node: onnx.NodeProto) -> None:
        """Change the attribute that sets the type of a node's result, if it has one."""
        if is_standard(node, "Cast"):
            next(attribute for attribute in node.attribute if attribute.name == "to").i = self._narrow
        elif is_standard(node, "ConstantOfShape"):
            if not node.attribute:
                node.attribute.append(helper.make_attribute("value", helper.make_tensor("", WIDE, [1], [0])))
            fill(node.attribute[0].t, self._clamp(wrap(read_array(node.attribute[0].t))))

    def _drop_idle_cast(self, scope: _Scope, node: onnx.NodeProto) -> None:
        """A cast of the source's may have come to lead from a type to itself."""
        value, target = scope.float(node.input[0]), next(a for a in node.attribute if a.name == "to")
        given = value.uses[-1][0] if value else scope.type_of(node.input[0]).tensor_type.elem_type
        if given == target.i == self._narrow:
            node.op_type = "Identity"
            del node.attribute[:]

    def _specialise(self, scope: _Scope, call: onnx.NodeProto, block: Block) -> None:
        """Point a call at a narrow copy of its function. Calls that need the same copy share it."""
        function = copied(self._functions[call.domain, call.op_type, call.overload])
        typed = typed_body(self._source, function, list(map(scope.type_of, call.input)), block, self._seen)
        # A function's names are its own. Claiming them afresh for each call would make equal copies differ.
        outer_names, self._names = self._names, names_in([function])
        self.convert(_Scope(function, typed, function, None), block, self._narrow)
        self._names = outer_names
        if opset_of(function) is None:
            function.opset_import.append(helper.make_opsetid("", opset_of(self._source) or 1))
        if (key := function.SerializeToString()) not in self._specialised:
            self._draft.names.reserve(other.name for other in self._functions.values())
            function.name = self._specialised[key] = self._draft.names.claim(f"{function.name}_{self._dtype.name}")
            self._draft.model.functions.append(function)
        call.op_type = self._specialised[key]

    def _export(self, scope: _Scope, border: int) -> None:
        """Settle the outputs. One that no node of a subgraph or a function makes gets a node that passes it on."""
        for position, info in enumerate(scope.typed.output):
            if (value := scope.float(info.name)) is None:
                continue
            if value.scope is scope and (value.writer or scope.holder is self._draft.model.graph):
                value.exit = border
                continue
            name = self._names.claim(f"{info.name}_out")
            passing = scope.holder.node.add(op_type="Identity", name=name, input=[info.name], output=[name])
            value.uses.append((border, _setter(passing.input, 0)))
            if isinstance(scope.holder, onnx.GraphProto):
                scope.holder.output[position].name = name
            else:
                scope.holder.output[position] = name

    def _nodes_for(self, scope: _Scope) -> dict[int | None, list[onnx.NodeProto]]:
        """Give each float the forms that its readers need. Returns new nodes, by the node that they follow."""
        added: dict[int | None, list[onnx.NodeProto]] = {}
        for value in scope.floats.values():
            needed = {code for code, _ in value.uses} | ({value.exit} if value.exit else set())
            if value.stored is not None and (needed == {self._narrow} or value.is_rounded):
                self._store_narrow(value)
            forms = {value.code: value.name}
            if other := next(iter(needed - {value.code}), None):
                forms[other] = self._names.claim(f"{value.name}_{self._type_name(other)}")
                if value.exit == other and value.writer is not None:
                    forms = {other: value.name, value.code: self._rename_at_writer(value)}
                place = None if value.writer is None else id(value.writer)
                added.setdefault(place, []).append(self._other_form(value, forms[value.code], forms[other], other))
            for code, rename in value.uses:
                rename(forms[code])
        return added

    def _rename_at_writer(self, value: _Float) -> str:
        assert value.writer is not None
        name = self._names.claim(f"{value.name}_{self._type_name(value.code)}")
        value.writer.output[list(value.writer.output).index(value.name)] = name
        return name

    def _stored(self, value: _Float) -> Tensor:
        assert value.stored is not None
        if value.is_initializer:
            return self._draft.weight(value.scope.holder, value.stored)
        return wrap(read_array(value.stored))

    def _store_narrow(self, value: _Float) -> None:
        assert value.stored is not None
        narrow, value.code = self._clamp(self._stored(value)), self._narrow
        if value.writer is None:
            self._draft.set_weight(value.scope.holder, value.stored, narrow)
        else:
            fill(value.stored, narrow)
            attribute = helper.make_attribute("value", value.stored)
            del value.writer.attribute[:]
            value.writer.attribute.append(attribute)

    def _other_form(self, value: _Float, source: str, name: str, code: int) -> onnx.NodeProto:
        if value.stored is not None and not value.is_rounded:
            array = (weight := self._stored(value)).numpy()
            if array.nbytes <= CAST_BYTES or np.abs(array).max() > float(limits(self._dtype).max):
                tensor = TensorProto()
                fill(tensor, self._clamp(weight))
                return helper.make_node("Constant", [], [name], self._names.claim(f"{name}_Constant"), value=tensor)
        return helper.make_node("Cast", [source], [name], self._names.claim(f"{name}_Cast"), to=code)

    def _declare(self, scope: _Scope, border: int) -> None:
        """Correct the types that the graph declares."""
        holder = scope.holder
        is_graph = isinstance(holder, onnx.GraphProto)
        for info in (*holder.value_info, *(holder.input if is_graph else ())):
            if (value := scope.float(info.name)) and info.type.tensor_type.elem_type == WIDE:
                info.type.tensor_type.elem_type = value.exit or value.code
        for info in holder.output if is_graph else ():
            if info.type.tensor_type.elem_type == WIDE:
                info.type.tensor_type.elem_type = border

    def _type_name(self, code: int) -> str:
        return "float32" if code == WIDE else self._dtype.name


def _has_typed_borders(typed: onnx.NodeProto) -> bool:
    borders = (info for graph in subgraphs(typed).values() for info in (*graph.input, *graph.output))
    return all(info.type.tensor_type.elem_type for info in borders)


def _setter(names: Any, position: int) -> Callable[[str], None]:
    def rename(name: str) -> None:
        names[position] = name

    return rename


def _constant_tensor(node: onnx.NodeProto) -> TensorProto | None:
    """None if the value is sparse, or comes from a function's caller."""
    attribute = node.attribute[0]
    if attribute.ref_attr_name or attribute.name not in ("value", "value_float", "value_floats"):
        return None
    if attribute.name == "value":
        tensor: TensorProto = copied(attribute.t)
        return tensor
    return onnx.numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), np.float32))
