"""Giving pieces of a recorded run to another runtime, and measuring what its answers do to the outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from opstep.analysis.compare.agreement import Agreement, Difference, agree
from opstep.analysis.extract.cutting import Cut, RanOp, Run, as_they_ran, cut_out, is_stored
from opstep.analysis.progress import Progress
from opstep.analysis.report import counted
from opstep.history.edits import type_of
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.errors import OpError, UsageError, listed
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.dtypes import FLOATS, INTS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, host_copy, to_python, wrap

_SMALL_WEIGHT = 64
_WEIGHTS_NEED_NO_INPUTS = 4
"""Before this version of the format, every weight had to be listed as an input too."""

Runtime: TypeAlias = Callable[[onnx.ModelProto, dict[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class Trial:
    """What came of a piece that the runtime accepted."""

    ops: Sequence[RanOp]
    case: Cut
    results: dict[str, Value]
    """The runtime's."""
    agreement: Agreement
    """Of those results with the recorded ones."""
    output: Value
    """What the model's worst output becomes, if the rest of the run goes on from those results."""
    effect: float
    """How far that is off. It is infinite too where the rest of the run fails."""


def in_versions_of(whole: onnx.ModelProto, run: Runtime) -> Runtime:
    """`run`, given pieces that claim the whole model's versions. It may know no later ones."""
    ir_version = max(whole.ir_version, _WEIGHTS_NEED_NO_INPUTS)
    opsets = {opset.domain: opset.version for opset in whole.opset_import}

    def run_piece(piece: onnx.ModelProto, feed: dict[str, Any]) -> Any:
        if not piece.functions:  # The writer's functions need its own version.
            piece.ir_version = ir_version
        for opset in piece.opset_import:
            opset.version = opsets.get(opset.domain, opset.version)
        return run(piece, feed)

    return run_piece


def ask(run: Runtime, model: onnx.ModelProto, feed: Mapping[str, Value], like: Mapping[str, Value]) -> dict[str, Value]:
    """The runtime's outputs, as values of the kinds in `like`. It gets copies, which it may write to."""
    answer = run(model, {name: to_python(value, np.array) for name, value in feed.items()})
    if isinstance(answer, list | tuple) and len(answer) == len(model.graph.output):
        answer = {output.name: value for output, value in zip(model.graph.output, answer, strict=True)}
    if not isinstance(answer, Mapping):
        raise UsageError(f"it returned a {type(answer).__name__}, and not a dict of the outputs by name")
    if absent := [name for name in like if name not in answer]:
        raise UsageError(f"it returned {listed(map(str, answer)) or 'nothing'}, but not {listed(absent)}")
    return {name: _as_value(answer[name], expected) for name, expected in like.items()}


def _as_value(data: Any, like: Value) -> Value:
    """Runtimes widen float16, narrow int64 and give a scalar one axis, and none of that is a fault."""
    if isinstance(like, tuple):
        return tuple(_as_value(item, like[min(n, len(like) - 1)] if like else None) for n, item in enumerate(data))
    if data is None or isinstance(data, Mapping):
        return data
    array = host_copy(data)
    if not isinstance(like, Tensor):
        return wrap(array)
    if not like.shape and array.size == 1:
        array = array.reshape(())
    if array.dtype != like.dtype and (array.dtype in FLOATS or array.dtype in INTS) and like.dtype.kind != "O":
        with np.errstate(all="ignore"):
            array = array.astype(like.dtype)
    return wrap(array)


class Bench:
    """Tries pieces on the runtime, each once, and keeps count."""

    def __init__(self, trace: RecordedRun, run: Runtime, tolerance: float, worst: Difference, progress: Progress):
        self.trace, self._run, self._tolerance, self._worst, self._progress = trace, run, tolerance, worst, progress
        self.builds = 0
        self.refusals: list[str] = []
        self._output = trace.outputs[worst.name]
        self._expected = trace.value(self._output)
        self._prepared = _made_of_constants(trace, with_shapes=False)
        """The keys of the values whose ops go into every piece that reads them."""
        self._constant = _made_of_constants(trace, with_shapes=True)
        """The keys of the values that become weights where a piece reads them from outside."""
        self.fixed_sizes: Mapping[str, Sequence[int | None]] | None = None
        """By variable, the sizes that do not depend on the feed. None means that pieces have fixed shapes."""
        self._trials: dict[tuple[int, ...], Trial | None] = {}

    def ops_of(self, block: Block, run: Run) -> list[RanOp]:
        return [ran for ran in as_they_ran(self.trace, block, run) if not is_port(ran.op)]

    def has_symbolic_sizes(self) -> bool:
        return any(
            variable.shape is None or not all(isinstance(size, int) for size in variable.shape)
            for variable in self.trace.program.feeds
        )

    def keep_sizes_symbolic(self) -> None:
        """From now on, pieces leave open the sizes that the model leaves open, and compute shapes as it does."""
        self._prepared, self._constant = self._constant, self._prepared
        self._trials.clear()
        self.fixed_sizes = _inferred_sizes(self.trace.program.block)

    def prepares(self, ran: RanOp) -> bool:
        """Whether the op reads nothing but constants, as a weight's dequantizer does. A runtime folds or fuses it."""
        return all(ref.key in self._prepared for ref in ran.writes)

    def distance(self, output: Value, other: Value) -> float:
        """Between two values of the worst output, measured as its own error is."""
        return self._worst.measure(output, other)

    def try_piece(self, block: Block, ops: Sequence[RanOp]) -> Trial | None:
        """None if the runtime refuses the piece."""
        key = tuple(ran.start for ran in ops)
        if key not in self._trials:
            self._trials[key] = self._try(block, ops)
        return self._trials[key]

    def _try(self, block: Block, ops: Sequence[RanOp]) -> Trial | None:
        refs = self._results(block, ops)
        try:
            case = cut_out(self.trace, ops, [ref.name for ref in refs], self._is_constant)
        except UsageError as error:
            self.refusals.append(str(error))
            return None
        if not refs:
            return Trial(ops, case, {}, Agreement([], self._tolerance), self._expected, 0.0)
        if self.fixed_sizes is not None:
            case = replace(case, block=_with_open_sizes(case.block, self.fixed_sizes))
        self._progress.advance(f"building {counted(len(ops), 'op')} from {ops[0].op}")
        self.builds += 1
        try:
            results = ask(self._run, write_model(case.block), case.inputs, case.outputs)
        except Exception as error:  # A runtime may raise anything.
            self.refusals.append(" ".join(str(error).split()) or type(error).__name__)
            return None
        case = replace(case, occurrence=self.trace.step(ops[0].start).occurrence)
        agreement = agree(results, case.outputs, self._tolerance)
        try:
            (output,) = self.trace.what_if({ref: _giving(results[ref.name]) for ref in refs}, [self._output])
        except OpError:
            return Trial(ops, case, results, agreement, None, math.inf)
        return Trial(ops, case, results, agreement, output, self.distance(output, self._expected))

    def _results(self, block: Block, ops: Sequence[RanOp]) -> list[Ref]:
        """What the rest of the run needs of the piece. Any more would stop fusions that the whole model allows."""
        plan = plan_of(block)
        inside = {plan.indices[ran.op.name] for ran in ops}

        def is_needed(ref: Ref) -> bool:
            readers = plan.readers.get(ref.name, ())
            if ref.key in self._prepared and not inside.isdisjoint(readers):
                return False
            outside = (block.ops[index] for index in readers if index not in inside)
            return ref.name in plan.outputs or any(not semantics_of(op).measures for op in outside)

        return [ref for ran in ops for ref in ran.writes if is_needed(ref)]

    def _is_constant(self, ref: Ref) -> bool:
        return is_stored(ref) or ref.key in self._constant


def _inferred_sizes(block: Block) -> dict[str, list[int | None]]:
    """ONNX's shape inference needs the numbers of small weights only, so the others are declared as inputs."""
    small = {name: weight for name, weight in block.weights.items() if weight.size <= _SMALL_WEIGHT}
    large = {name: type_of(name, weight) for name, weight in block.weights.items() if name not in small}
    fed = [op.outputs[0] for op in block.ops if is_port(op, "feed")]
    ops = tuple(op for op in block.ops if not is_port(op))
    model = write_model(Block("sizes", ops, (*fed, *large), (), {**block.variables, **large}, small))
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {
        value.name: [size.dim_value or None for size in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    }


def _with_open_sizes(block: Block, fixed: Mapping[str, Sequence[int | None]]) -> Block:
    variables = dict(block.variables)
    for name in (*block.inputs, *block.outputs):
        if shape := variables[name].shape:
            known = fixed.get(name, ())
            variables[name] = replace(variables[name], shape=tuple(known) if known else (None,) * len(shape))
    return replace(block, variables=variables)


def _giving(value: Value) -> Callable[[Value], Value]:
    return lambda _: value


def _made_of_constants(trace: RecordedRun, *, with_shapes: bool) -> set[int]:
    """The keys of the values that follow from the weights alone, or from those and the shapes of tensors."""
    keys: set[int] = set()

    def are_constant(refs: Iterable[Ref]) -> bool:
        return all(not ref.name or is_stored(ref) or ref.key in keys for ref in refs)

    for step in trace.steps:
        if step.kernel is None or step.kernel.is_random:
            continue
        if are_constant(step.inputs) or (with_shapes and step.kernel.semantics.measures):
            keys.update(ref.key for ref in step.outputs)
    return keys
