"""Running a patched model in ONNX Runtime, cut into stages, so that only what lies after a patch is run again."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from opstep.runtime.dialects.onnx.rewriting.deployed import RuntimeRefusal
from opstep.runtime.dialects.onnx.rewriting.draft import FIRST_IR_WITH_CONSTANTS, is_constant, reads
from opstep.runtime.dialects.onnx.rewriting.wiring import Patch, Wiring, needed_nodes
from opstep.runtime.errors import UsageError
from opstep.runtime.values.dtypes import onnx_code
from opstep.runtime.values.tensor import Tensor

Values: TypeAlias = dict[str, Any]

_STAGE_NODES = 32
"""A patch costs a new session for its stage, and each stage costs a call. This many nodes balance the two."""
_PURE = ("DequantizeLinear", "QuantizeLinear")
"""Nodes that, given constants, are repeated in each stage that needs them."""


class Stages:
    """`extra_reads` are values that patches may read, and `watched` more that a run should give back."""

    def __init__(self, wiring: Wiring, extra_reads: Iterable[str] = (), watched: Collection[str] = ()) -> None:
        self._wiring = wiring
        constants, self._repeated, flowing = set(wiring.weights), [], []
        for index, node in enumerate(wiring.nodes):
            if node.op_type in _PURE and all(name in constants for name in node.input if name):
                constants.update(node.output)
                self._repeated.append(index)
            elif not is_constant(node):
                flowing.append(index)
        self._stages = self._cut(flowing)
        stage_of = {index: number for number, stage in enumerate(self._stages) for index in stage}
        self._users = {index: {number} for index, number in stage_of.items()}
        """By a node's index, the stages that run it."""
        for index in reversed(self._repeated):
            readers = wiring.readers.get(wiring.nodes[index].output[0], ())
            self._users[index] = set().union(*(self._users[reader] for reader in readers))
        wanted = {*wiring.outputs, *extra_reads, *watched}
        self._outputs = [
            [
                name
                for index in stage
                for name in filter(None, wiring.nodes[index].output)
                if name in wanted or any(stage_of[reader] != number for reader in wiring.readers.get(name, ()))
            ]
            for number, stage in enumerate(self._stages)
        ]
        self._outputs[-1] += [name for name in wiring.outputs if name in constants]
        self._sessions: list[dict[tuple[Patch, ...], Any]] = [{} for _ in self._stages]

    def _cut(self, flowing: Sequence[int]) -> list[list[int]]:
        """A DequantizeLinear goes with its QuantizeLinear, so that a patch finds both in one stage."""
        size = max(_STAGE_NODES, math.isqrt(len(flowing)))
        wiring, placed = self._wiring, set()
        stages: list[list[int]] = [[]]
        for index in flowing:
            if index in placed:
                continue
            if len(stages[-1]) >= size:
                stages.append([])
            node, together = wiring.nodes[index], [index]
            if node.op_type == "QuantizeLinear":
                together += filter(self._restores, wiring.readers.get(node.output[0], ()))
            stages[-1] += together
            placed.update(together)
        return stages

    def _restores(self, index: int) -> bool:
        node = self._wiring.nodes[index]
        return node.op_type == "DequantizeLinear" and all(
            name in self._wiring.weights for name in node.input[1:] if name
        )

    def plan(self, patches: Iterable[Patch]) -> list[tuple[Patch, ...]]:
        """For each stage, the patches that touch it."""
        touching: list[list[Patch]] = [[] for _ in self._stages]
        for patch in patches:
            for number in set().union(*(self._users[index] for index in patch.nodes)):
                touching[number].append(patch)
        return list(map(tuple, touching))

    def run(
        self,
        plan: Sequence[tuple[Patch, ...]],
        feed: Values,
        earlier: tuple[Sequence[tuple[Patch, ...]], Values] | None = None,
    ) -> Values:
        """The feed and all that the stages give. Given an `earlier` plan and its values, only what differs is run."""
        values = dict(earlier[1] if earlier else feed)
        changed: set[str] = set()
        for number, patches in enumerate(plan):
            if not self._outputs[number]:
                continue
            session = self._session(number, patches, values, earlier[0][number] if earlier else None)
            if earlier and patches == earlier[0][number] and changed.isdisjoint(session.inputs):
                continue
            try:
                results = session.run(None, {name: values[name] for name in session.inputs})
            except Exception as error:  # ONNX Runtime's exceptions share no other base.
                raise RuntimeRefusal(error) from error
            values.update(zip(self._outputs[number], results, strict=True))
            changed.update(self._outputs[number])
        return values

    def _session(self, number: int, patches: tuple[Patch, ...], values: Values, keep: tuple[Patch, ...] | None) -> Any:
        """Each stage holds on to two sessions at most: the last, and that of the plan which runs are compared with."""
        sessions = self._sessions[number]
        if patches not in sessions:
            replaced = {index: nodes for patch in patches for index, nodes in patch.nodes.items()}
            weights = {name: weight for patch in patches for name, weight in patch.weights.items()}
            indices = [*(index for index in self._repeated if number in self._users[index]), *self._stages[number]]
            nodes = [node for index in indices for node in replaced.get(index, [self._wiring.nodes[index]])]
            is_lasting = keep is None or keep == patches
            session = session_of(self._wiring, nodes, weights, values, self._outputs[number], optimised=is_lasting)
            sessions = self._sessions[number] = {key: s for key, s in sessions.items() if key == keep} | {
                patches: session
            }
        return sessions[patches]


def session_of(
    wiring: Wiring,
    nodes: Sequence[onnx.NodeProto],
    weights: Mapping[str, Tensor],
    values: Values,
    outputs: Sequence[str],
    optimised: bool = False,
) -> Any:
    """A session for some nodes. Its `inputs` name what they read from `values`.

    An `optimised` one takes longer to build and runs faster. It too fuses no quantizer with its neighbours.
    """
    import onnxruntime

    from opstep.runtime.dialects.onnx.ort_providers import CPU, new_session, plain_options

    nodes = needed_nodes(nodes, outputs)
    written = {name for node in nodes for name in node.output}
    read = [
        name
        for name in dict.fromkeys([*(name for node in nodes for name in reads(node)), *outputs])
        if name not in written
    ]
    inputs = [name for name in read if name in values]
    stored = {name: weights.get(name, wiring.weights.get(name)) for name in read if name not in values}
    source = wiring.draft.model
    graph = helper.make_graph(
        nodes,
        "stage",
        [_declared(name, values[name]) for name in inputs],
        [onnx.ValueInfoProto(name=n) for n in outputs],
    )
    version = max(source.ir_version, FIRST_IR_WITH_CONSTANTS)
    model = helper.make_model(graph, ir_version=version, opset_imports=source.opset_import, functions=source.functions)
    options, arrays = plain_options(), {name: w.numpy() for name, w in stored.items() if w is not None}
    if optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        session = new_session(model, CPU, options, weights=arrays)
    except Exception as error:
        raise RuntimeRefusal(error) from error
    session.inputs = inputs
    return session


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx_code(value[0].dtype if value else np.dtype("f")), None)
    if not isinstance(value, np.ndarray):
        raise UsageError(f'"{name}" is no tensor and no sequence, so the model cannot be run in parts.')
    return helper.make_tensor_value_info(name, onnx_code(value.dtype), None)
