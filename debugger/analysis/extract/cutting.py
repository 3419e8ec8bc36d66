"""Choosing which run of some ops to extract, and making a block of them with the values that they had."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple, cast

import numpy as np

from opstep.history.edits import type_of
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.execution.precision import Precision, cast_to, converted
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.plan import STORED, plan_of
from opstep.runtime.ir.program import Block, Op, Variable
from opstep.runtime.ops.calling import Occurrence
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, tensors_in


class Fault(NamedTuple):
    kind: str
    """"error", "nan" or "inf"."""
    op: Op
    description: str


@dataclass
class Cut:
    block: Block
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    """Empty if an op fails."""
    occurrence: Occurrence
    fault: Fault | None


@dataclass
class _Run:
    """One run of the chosen ops: where each began, and the steps that finished them."""

    starts: dict[str, int] = field(default_factory=dict)
    ends: list[Step] = field(default_factory=list)


def between(block: Block, ops: Sequence[Op]) -> list[Op]:
    """These ops and those on any path from one of them to another, in an order in which they can run."""
    plan = plan_of(block)
    if strangers := [op.name for op in ops if op.name not in plan.indices]:
        raise UsageError(f'A range lies within one block, but {listed(strangers)} is not beside "{ops[0].name}".')
    ends = [plan.indices[op.name] for op in ops]
    on_a_path = _reachable(ends, plan.successors) & _reachable(ends, plan.predecessors)
    chosen = [block.ops[index] for index in sorted(on_a_path) if not is_port(block.ops[index])]
    if not chosen:
        raise UsageError("Feed and fetch ops compute nothing, so there is nothing to extract.")
    return chosen


def _reachable(starts: Sequence[int], edges: Sequence[Sequence[int]]) -> set[int]:
    queue, seen = list(starts), set(starts)
    for index in queue:
        fresh = set(edges[index]) - seen
        seen |= fresh
        queue += fresh
    return seen


def cut(trace: RecordedRun, block: Block, ops: Sequence[Op], current: Occurrence | None) -> Cut:
    """In a loop, the iteration is `current`, else the first in which a fault shows, else the first."""
    runs = _runs(trace, ops)
    if not runs:
        reason = trace.failure.message if trace.failure else "The run does not enter its block."
        raise UsageError(f"{ops[0]} never runs, so it has no inputs to extract. {reason}")
    if current is None or current not in runs:
        faulty = (occurrence for occurrence, run in runs.items() if _fault(trace, run))
        current = next(faulty, next(iter(runs)))
    run, plan = runs[current], plan_of(block)
    nodes, inputs, weights = _as_they_ran(trace, block, run)
    fault = _fault(trace, run)

    read = {name for op in nodes for name in plan.uses[plan.indices[op.name]]}
    if fault:
        read -= set(fault.op.outputs)
    written = [name for op in nodes for name in op.outputs if name]
    results = [name for name in written if name not in read]
    known = {ref.name: trace.value(ref) for step in run.ends for ref in step.outputs if ref.name in results}
    for name, value in (inputs | known).items():
        if not isinstance(value, Tensor | tuple):
            raise UsageError(f'"{name}" is a map or an empty optional, which extract cannot write.')
    variables = {name: Variable(name) for name in written}
    variables |= {name: type_of(name, value) for name, value in (inputs | weights | known).items()}
    small = Block("extract", tuple(nodes), tuple(inputs), tuple(results), variables, weights)
    if fault and fault.kind == "error":
        return Cut(small, inputs, {}, current, fault)
    return Cut(small, inputs, {name: known[name] for name in results}, current, fault)


def _as_they_ran(trace: RecordedRun, block: Block, run: _Run) -> tuple[list[Op], dict[str, Value], dict[str, Tensor]]:
    """The ops with the user's edits, then the values and the weights that they read from outside."""
    plan = plan_of(block)
    nodes: list[Op] = []
    inputs: dict[str, Value] = {}
    weights: dict[str, Tensor] = {}
    written: set[str] = set()
    for name, position in run.starts.items():
        state = trace.state_at(position)
        op = block.ops[plan.indices[name]]
        refs = [state.find(state.tasks[0], used) for used in plan.uses[plan.indices[name]]]
        values = [trace.value(ref) for ref in refs]
        operands = trace.precision.operands(op, values) if trace.precision else values
        for ref, value, operand in zip(refs, values, operands, strict=True):
            if not ref.name or ref.name in written:
                continue
            if isinstance(value, Tensor) and value in STORED:
                weights[ref.name] = cast(Tensor, operand)
            else:
                inputs[ref.name] = operand
        edited = state.overrides[name].op if name in state.overrides else op
        nodes.append(_in_precision(edited, trace.precision))
        written.update(op.outputs)
    return nodes, inputs, weights


def _runs(trace: RecordedRun, ops: Sequence[Op]) -> dict[Occurrence, _Run]:
    names = {op.name for op in ops}
    runs: dict[Occurrence, _Run] = {}
    for step in trace.steps:
        if step.op.name in names:
            run = runs.setdefault(step.occurrence, _Run())
            run.starts.setdefault(step.op.name, step.position)
            if step.entered is None:
                run.ends.append(step)
    if trace.failure and trace.failure.op and trace.failure.op.name in names:
        frames = trace.state_at(len(trace.steps)).tasks[0]
        frame = next(frame for frame in reversed(frames) if trace.failure.op.name in frame.plan.indices)
        runs.setdefault(frame.occurrence, _Run()).starts.setdefault(trace.failure.op.name, len(trace.steps))
    return runs


def _fault(trace: RecordedRun, run: _Run) -> Fault | None:
    if len(run.ends) < len(run.starts):
        assert trace.failure is not None and trace.failure.op is not None
        return Fault("error", trace.failure.op, trace.failure.message)
    for kind, word, test in (("nan", "a NaN", np.isnan), ("inf", "an Inf", np.isinf)):
        for step in run.ends:
            own_inputs = step.inputs[: len(step.op.inputs)]
            if _holds(trace, step.outputs, test) and not _holds(trace, own_inputs, test):
                return Fault(kind, step.op, f"{step.op} makes {word}.")
    return None


def _holds(trace: RecordedRun, refs: Sequence[Ref], test: np.ufunc) -> bool:
    """Whether any float among these values passes the test."""
    tensors = (tensor for ref in refs for tensor in tensors_in(trace.value(ref)))
    return any(test(tensor.numpy()).any() for tensor in tensors if tensor.dtype in FLOATS)


def _in_precision(op: Op, precision: Precision | None) -> Op:
    """The op as a converter would write it, with the casts and the weights inside it in the session's type."""
    if precision is None:
        return op
    dtype = precision.dtype_for(op)

    def retyped(block: Block) -> Block:
        variables = dict(block.variables)
        for name, variable in block.variables.items():
            if variable.dtype in FLOATS:
                variables[name] = replace(variable, dtype=dtype)
        weights = {name: cast(Tensor, converted(weight, dtype)) for name, weight in block.weights.items()}
        ops = tuple(_in_precision(inner, precision) for inner in block.ops)
        return replace(block, ops=ops, variables=variables, weights=weights)

    blocks = {role: retyped(block) for role, block in op.blocks.items()}
    if semantics_of(op).casts:
        op = cast_to(op, dtype)
    return replace(op, blocks=MappingProxyType(blocks))
