"""A main graph's nodes and constants by name, and patches to them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.rewriting.draft import Draft, copied, is_standard, reads, set_nodes, with_ops
from opstep.runtime.ir.program import Program
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, wrap


@dataclass(eq=False)
class Patch:
    """Nodes in the place of others, which go by their index. They write all that the old ones wrote."""

    nodes: dict[int, list[onnx.NodeProto]] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


class Wiring:
    def __init__(self, program: Program) -> None:
        self.draft = Draft.of(program)
        pairs = with_ops(self.draft.model.graph.node, program.block)
        self.nodes, self.ops = [node for node, _ in pairs], [op for _, op in pairs]
        self.weights = program.block.weights
        """The initializers, and what Constant nodes write."""
        self.outputs = [output.name for output in self.draft.model.graph.output]
        self.writers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[int]] = {}
        for index, node in enumerate(self.nodes):
            for name in dict.fromkeys(reads(node)):
                self.readers.setdefault(name, []).append(index)

    def writer(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The node that writes a value, if it is of one of these types or none is given."""
        node = self.nodes[self.writers[name]] if name in self.writers else None
        return node if node is not None and (not op_types or node.op_type in op_types) else None

    def only_reader(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        readers = [self.nodes[index] for index in self.readers.get(name, ())]
        is_alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if is_alone and (not op_types or readers[0].op_type in op_types) else None

    def index(self, node: onnx.NodeProto) -> int:
        return self.writers[next(filter(None, node.output))]

    def constant(self, node: onnx.NodeProto, position: int) -> HostArray | None:
        name = node.input[position] if position < len(node.input) else ""
        return self.weights[name].numpy() if name in self.weights else None

    @functools.cached_property
    def by_name(self) -> dict[str, onnx.NodeProto]:
        return {node.name: node for node in self.nodes if node.name}

    def patched(self, patches: Iterable[Patch]) -> Draft:
        """The model with these patches, and without what only the old nodes needed."""
        draft, merged = self.draft.copy(), Patch()
        for patch in patches:
            merged.nodes.update(patch.nodes)
            merged.weights.update(patch.weights)
        nodes = [copied(new) for index, node in enumerate(self.nodes) for new in merged.nodes.get(index, [node])]
        passing = {new.output[0] for news in merged.nodes.values() for new in news if is_standard(new, "Identity")}
        _bypass(nodes, passing)
        idle = {name for name in self.writers if name not in self.readers and not self._is_partly_read(name)}
        nodes = needed_nodes(nodes, {*self.outputs, *idle})
        live = {*self.outputs, *(name for node in nodes for name in (*reads(node), *node.output))}
        set_nodes(draft.model.graph, nodes)
        draft.drop_values({name for name in (*self.writers, *self.weights) if name in self.readers} - live)
        for name, weight in merged.weights.items():
            if name in live:
                draft.add_weight(draft.model.graph, name, weight)
        return draft

    def _is_partly_read(self, name: str) -> bool:
        return any(other in self.readers for other in self.nodes[self.writers[name]].output)


def needed_nodes(nodes: Collection[onnx.NodeProto], wanted: Iterable[str]) -> list[onnx.NodeProto]:
    """Those that lead to the wanted values, in their order."""
    writers = {name: node for node in nodes for name in node.output}
    queue, needed = list(wanted), set()
    for name in queue:
        if (node := writers.get(name)) is not None and id(node) not in needed:
            needed.add(id(node))
            queue += reads(node)
    return [node for node in nodes if id(node) in needed]


def _bypass(nodes: Iterable[onnx.NodeProto], passing: Collection[str]) -> None:
    """Have nodes read around the Identity nodes that write these names."""
    sources: dict[str, str] = {}
    for node in nodes:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.output and node.output[0] in passing:
            sources[node.output[0]] = node.input[0]


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def like(node: onnx.NodeProto, op_type: str, inputs: Iterable[str], **attributes: Any) -> onnx.NodeProto:
    """A standard node with the name, the outputs and the metadata of another."""
    new: onnx.NodeProto = copied(node)
    new.op_type, new.domain, new.input[:] = op_type, "", inputs
    del new.attribute[:]
    new.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    return new


def rewired(node: onnx.NodeProto, inputs: Mapping[int, str]) -> onnx.NodeProto:
    new: onnx.NodeProto = copied(node)
    new.input.extend([""] * (max(inputs) + 1 - len(new.input)))
    for position, name in inputs.items():
        new.input[position] = name
    return new


class Patcher:
    """Builds one patch, under names that the model does not have."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.patch = wiring, Patch()
        self._before: list[onnx.NodeProto] = []

    def weight(self, name: str, value: HostArray | Tensor) -> str:
        name = self.wiring.draft.names.claim(name)
        self.patch.weights[name] = value if isinstance(value, Tensor) else wrap(value)
        return name

    def node(self, name: str, op_type: str, inputs: Iterable[str], **attributes: Any) -> str:
        """Add a node before the next replacement. Returns the name of its result."""
        name = self.wiring.draft.names.claim(name)
        self._before.append(helper.make_node(op_type, list(inputs), [name], name, **attributes))
        return name

    def replace(self, old: onnx.NodeProto, new: onnx.NodeProto) -> None:
        self.patch.nodes[self.wiring.index(old)] = [*self._before, new]
        self._before = []
