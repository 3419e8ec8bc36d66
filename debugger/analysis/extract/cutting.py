"""Choosing which run of some ops to extract, and making a block of them with the values that they had."""

from collections.abc import Callable, Sequence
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
from opstep.runtime.ir.plan import is_weight, plan_of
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
    ops: tuple[Op, ...]
    """As the program has them."""
    block: Block
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    """Empty if an op fails."""
    occurrence: Occurrence = ()
    fault: Fault | None = None


@dataclass(frozen=True, eq=False)
class RanOp:
    """An op as it ran once."""

    op: Op
    edited: Op
    """With the user's edits, and in the session's precision."""
    reads: Sequence[Ref]
    """Its inputs, then what its blocks take from outside."""
    start: int
    end: Step | None
    """The step that wrote its outputs. None if it failed."""

    @property
    def writes(self) -> list[Ref]:
        return [ref for ref in self.end.outputs if ref.name] if self.end else []


@dataclass
class Run:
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
    runs = runs_of(trace, ops)
    if not runs:
        reason = trace.failure.message if trace.failure else "The run does not enter its block."
        raise UsageError(f"{ops[0]} never runs, so it has no inputs to extract. {reason}")
    if current is None or current not in runs:
        faulty = (occurrence for occurrence, run in runs.items() if _fault(trace, run))
        current = next(faulty, next(iter(runs)))
    ran, fault = as_they_ran(trace, block, runs[current]), _fault(trace, runs[current])
    read = {ref.name for op in ran for ref in op.reads}
    if fault:
        read -= set(fault.op.outputs)
    results = [name for op in ran for name in op.op.outputs if name and name not in read]
    case = replace(cut_out(trace, ran, results, is_stored), occurrence=current, fault=fault)
    return replace(case, outputs={}) if fault and fault.kind == "error" else case


def is_stored(ref: Ref) -> bool:
    return isinstance(ref.pinned, Tensor) and is_weight(ref.pinned)


def cut_out(
    trace: RecordedRun, ops: Sequence[RanOp], results: Sequence[str], is_constant: Callable[[Ref], bool]
) -> Cut:
    """A block of these ops, with `results` as its outputs. Of what they read from outside, constants become weights."""
    inputs: dict[str, Value] = {}
    weights: dict[str, Tensor] = {}
    variables: dict[str, Variable] = {}
    for ran in ops:
        outside = {index: ref for index, ref in enumerate(ran.reads) if ref.name and ref.name not in variables}
        values = [trace.value(ref) if index in outside else None for index, ref in enumerate(ran.reads)]
        operands = trace.precision.operands(ran.op, values) if trace.precision else values
        for index, ref in outside.items():
            operand = operands[index]
            if isinstance(operand, Tensor) and is_constant(ref):
                weights[ref.name] = operand
            else:
                inputs[ref.name] = operand
        variables |= {name: Variable(name) for name in ran.op.outputs if name}
    wanted = set(results)
    outputs = {ref.name: trace.value(ref) for ran in ops for ref in ran.writes if ref.name in wanted}
    for name, value in (inputs | outputs).items():
        if not isinstance(value, Tensor | tuple):
            raise UsageError(f'"{name}" is a map or an empty optional, which extract cannot write.')
    variables |= {name: type_of(name, value) for name, value in (inputs | weights | outputs).items()}
    nodes = tuple(ran.edited for ran in ops)
    block = Block("extract", nodes, tuple(inputs), tuple(results), variables, weights)
    return Cut(tuple(ran.op for ran in ops), block, inputs, outputs)


def as_they_ran(trace: RecordedRun, block: Block, run: Run) -> list[RanOp]:
    plan, ends = plan_of(block), {step.op.name: step for step in run.ends}
    ran = []
    for name, position in run.starts.items():
        op, end = block.ops[plan.indices[name]], ends.get(name)
        if end is not None and not op.blocks:
            edited, reads = end.op, trace.step(position).inputs
        else:
            state = trace.state_at(position)
            edited = state.overrides[name].op if name in state.overrides else op
            reads = [state.find(state.tasks[0], used) for used in plan.uses[plan.indices[name]]]
        ran.append(RanOp(op, _in_precision(edited, trace.precision), reads, position, end))
    return ran


def runs_of(trace: RecordedRun, ops: Sequence[Op]) -> dict[Occurrence, Run]:
    names = {op.name for op in ops}
    runs: dict[Occurrence, Run] = {}
    for step in trace.steps:
        if step.op.name in names:
            run = runs.setdefault(step.occurrence, Run())
            run.starts.setdefault(step.op.name, step.position)
            if step.entered is None:
                run.ends.append(step)
    if trace.failure and trace.failure.op and trace.failure.op.name in names:
        frames = trace.state_at(len(trace.steps)).tasks[0]
        frame = next(frame for frame in reversed(frames) if trace.failure.op.name in frame.plan.indices)
        runs.setdefault(frame.occurrence, Run()).starts.setdefault(trace.failure.op.name, len(trace.steps))
    return runs


def _fault(trace: RecordedRun, run: Run) -> Fault | None:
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
