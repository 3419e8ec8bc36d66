"""Choosing which run of some ops to extract, and making a block of them with the values that they had."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import numpy as np

from opstep.history.edits import type_of
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import UsageError, listed
from opstep.runtime.execution.precision import Precision, cast_to, converted
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.plan import STORED, plan_of
from opstep.runtime.ir.program import Block, Op, Variable
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor, Value, tensors_in

Occurrence = tuple[int, ...]


@dataclass
class Cut:
    block: Block
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    """Empty if an op fails."""
    occurrence: Occurrence
    fault: str | None = None
    """"error", "nan" or "inf"."""
    op: Op | None = None
    description: str = "No op fails, or makes a NaN or an Inf."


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
    sides = []
    for edges in (plan.successors, plan.predecessors):
        queue = [plan.indices[op.name] for op in ops]
        seen = set(queue)
        for index in queue:
            fresh = set(edges[index]) - seen
            seen |= fresh
            queue += fresh
        sides.append(seen)
    chosen = [block.ops[index] for index in sorted(sides[0] & sides[1]) if not is_port(block.ops[index])]
    if not chosen:
        raise UsageError("Feed and fetch ops compute nothing, so there is nothing to extract.")
    return chosen


def cut(trace: RecordedRun, block: Block, ops: Sequence[Op], current: Occurrence | None) -> Cut:
    """In a loop, the iteration is `current`, else the first in which a fault shows, else the first."""
    runs = _runs(trace, ops)
    if not runs:
        reason = trace.failure.message if trace.failure else "The run does not enter its block."
        raise UsageError(f"{ops[0]} never runs, so it has no inputs to extract. {reason}")
    if current not in runs:
        current = next((occurrence for occurrence, run in runs.items() if _fault(trace, run)), next(iter(runs)))
    assert current is not None
    run, plan = runs[current], plan_of(block)
    nodes, given = [], {}
    written: set[str] = set()
    for name, position in run.starts.items():
        state = trace.state_at(position)
        op = block.ops[plan.indices[name]]
        edited = state.overrides[name].op if name in state.overrides else op
        refs = [state.find(state.tasks[0], used) for used in plan.uses[plan.indices[name]]]
        values = [trace.value(ref) for ref in refs]
        operands = trace.precision.operands(op, values) if trace.precision else values
        for ref, value, operand in zip(refs, values, operands, strict=True):
            if ref.name and ref.name not in written:
                given[ref.name] = operand, isinstance(value, Tensor) and value in STORED
        nodes.append(_in_precision(edited, trace.precision))
        written.update(op.outputs)

    inputs = {name: value for name, (value, stored) in given.items() if not stored}
    weights = {name: value for name, (value, stored) in given.items() if stored and isinstance(value, Tensor)}
    fault = _fault(trace, run)
    read = {name for op in nodes for name in plan.uses[plan.indices[op.name]]}
    results = [
        name
        for op in nodes
        for name in op.outputs
        if name and (name not in read or (fault and op.name == fault[1].name))
    ]
    known = {ref.name: trace.value(ref) for step in run.ends for ref in step.outputs if ref.name in results}
    for name, value in (inputs | known).items():
        if not isinstance(value, Tensor | tuple):
            raise UsageError(f'"{name}" is a map or an empty optional, which extract cannot write.')
    variables = {name: Variable(name) for name in written if name}
    variables |= {name: type_of(name, value) for name, value in (inputs | weights | known).items()}
    small = Block("extract", tuple(nodes), tuple(inputs), tuple(results), variables, weights)
    outputs = {} if fault and fault[0] == "error" else {name: known[name] for name in results}
    return Cut(small, inputs, outputs, current, *(fault or ()))


def _runs(trace: RecordedRun, ops: Sequence[Op]) -> dict[Occurrence, _Run]:
    names = {op.name for op in ops}
    runs: dict[Occurrence, _Run] = {}
    for step in trace.steps:
        if step.op.name in names:
            run = runs.setdefault(step.occurrence, _Run())
            run.starts.setdefault(step.op.name, step.position)
            run.ends += [step] * (step.entered is None)
    if trace.failure and trace.failure.op and trace.failure.op.name in names:
        frames = trace.state_at(len(trace.steps)).tasks[0]
        frame = next(frame for frame in reversed(frames) if trace.failure.op.name in frame.plan.indices)
        runs.setdefault(frame.occurrence, _Run()).starts.setdefault(trace.failure.op.name, len(trace.steps))
    return runs


def _fault(trace: RecordedRun, run: _Run) -> tuple[str, Op, str] | None:
    if len(run.ends) < len(run.starts):
        assert trace.failure is not None and trace.failure.op is not None
        return "error", trace.failure.op, trace.failure.message
    for kind, word, test in (("nan", "a NaN", np.isnan), ("inf", "an Inf", np.isinf)):
        for step in run.ends:
            read, written = (
                any(test(t.numpy()).any() for ref in refs for t in tensors_in(trace.value(ref)) if t.dtype in FLOATS)
                for refs in (step.inputs[: len(step.op.inputs)], step.outputs)
            )
            if written and not read:
                return kind, step.op, f"{step.op} makes {word}."
    return None


def _in_precision(op: Op, precision: Precision | None) -> Op:
    """The op as a converter would write it, with the casts and the weights inside it in the session's type."""
    if precision is None:
        return op
    dtype = precision.dtype_for(op)

    def retyped(block: Block) -> Block:
        variables = {n: replace(v, dtype=dtype) if v.dtype in FLOATS else v for n, v in block.variables.items()}
        weights = {name: w for name, weight in block.weights.items() for w in tensors_in(converted(weight, dtype))}
        ops = tuple(_in_precision(inner, precision) for inner in block.ops)
        return replace(block, ops=ops, variables=variables, weights=weights)

    op = cast_to(op, dtype) if op.type == "Cast" else op
    return replace(op, blocks=MappingProxyType({role: retyped(block) for role, block in op.blocks.items()}))
