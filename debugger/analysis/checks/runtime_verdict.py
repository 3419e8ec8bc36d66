"""What the smallest wrong piece shows about a runtime: a faulty op, a faulty fusion, or only rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from opstep.analysis.checks.runtime_pieces import Bench, Trial
from opstep.analysis.checks.runtime_search import KEEPS, LARGEST_GROUP, Search
from opstep.analysis.compare.agreement import Difference, default_tolerance
from opstep.analysis.compare.distance import coarsest, rounding, wide
from opstep.analysis.extract.cutting import RanOp
from opstep.analysis.findings import Finding
from opstep.analysis.report import counted
from opstep.recording.run import RecordedRun
from opstep.runtime.dialects.onnx.writer import write_model
from opstep.runtime.execution.precision import converted
from opstep.runtime.ir.program import Op
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, NARROW_FLOATS
from opstep.runtime.values.tensor import Tensor, to_python
from opstep.session import debug

FLIPPED, FLIPPED_LEAST = 0.1, 2
"""Sound quantizers put up to this share of elements, or so many, one step apart. One that truncates puts half."""
HALF_PRECISION = 1e-2
"""An op that computes in bfloat16 is off by about 3e-3, and one in float16 or TF32 by less."""
DISTINCT = 4
"""Fewer different numbers, such as 0, 1 and inf, fit a narrow type by chance."""
AS_EXACT = 4
"""A runtime is as good as the reference if it is at most so many times as far from the result in float64."""
_MOST_NAMED = 4
_LONGEST_QUOTE = 300
_EXTRACT = "The result's extract(folder) writes the piece with its real inputs, to send to the runtime's makers."


@dataclass
class Verdict:
    sentence: str
    """For the summary."""
    findings: list[Finding] = field(default_factory=list)
    suspects: list[Op] = field(default_factory=list)
    culprit: Op | None = None


def verdict_of(search: Search, bench: Bench) -> Verdict:
    trial = search.found
    if trial is None:
        verdict = _without_piece(bench)
    else:
        verdict = _excuse(trial, search, bench.trace) or _blame(trial, search, bench)
    if bench.refusals:
        message = f"The runtime refused {counted(len(bench.refusals), 'piece')}, which is no evidence either way."
        reason = bench.refusals[0][:_LONGEST_QUOTE]
        verdict.findings.append(Finding("note", "refused", None, f"{message} Of the first it said: {reason}"))
    return verdict


def so_far(search: Search) -> Verdict:
    """For a search that was interrupted."""
    if search.found is None:
        return Verdict("Interrupted before any piece was found to be wrong.")
    sentence = f"Interrupted, with the difference narrowed to {_stretch(search.found.ops)}."
    finding = _finding("warning", "stretch", search.found, sentence, "Let the check run to its end.")
    return Verdict(sentence, [finding], list(search.found.case.ops))


def _without_piece(bench: Bench) -> Verdict:
    sentence = "No piece shows the difference, so no op is named."
    advice = "Check that the runtime repeats its outputs, and that your function uses the model that it is given."
    if bench.refusals:
        advice = "Make your function accept pieces, whose inputs and outputs have other names, shapes and dtypes."
    return Verdict(sentence, [Finding("fault", "runtime", None, sentence, advice=advice)])


def _excuse(trial: Trial, search: Search, trace: RecordedRun) -> Verdict | None:
    """A reason why the piece differs without being at fault."""
    where, local = _named(trial.ops), trial.agreement
    dtype = coarsest(ref.dtype for ran in trial.ops for ref in ran.writes)
    looser = "If the outputs are good enough, raise the tolerance."
    if any(step.kernel and step.kernel.is_random for ran in trial.ops for step in trace.steps[_span(ran)]):
        message = f"The difference starts at {where}, where each runtime draws its own random numbers."
        return _no_blame("random", trial, message, "Feed the random numbers in, or scale them to 0.")
    wrong = [difference for difference in local.differences if not difference.ok]
    if wrong and all(_is_one_step(difference, trial, trace) for difference in wrong):
        message = f"The model amplifies rounding: after {where}, a few quantized numbers fall one step apart."
        return _no_blame("rounding", trial, message, looser)
    if not wrong:
        error = f"{local.error:.2g}"
        message = f"Small differences add up or are amplified: {where} gives the most, yet is off by only {error}."
        return _no_blame("rounding", trial, message, looser, suspected=local.error > rounding(dtype))
    if _is_as_exact(wrong, trial):
        message = f"The result of {where} depends on rounding, and the runtime's is about as near to float64 as ours."
        return _no_blame("rounding", trial, message, "Compute these ops in a wider type, or in a more stable form.")
    if dtype in NARROW_FLOATS or local.error > HALF_PRECISION:
        return None
    if narrow := _narrow_type(trial):
        message = f"The runtime computes in {narrow}, in which {where} is off by {local.error:.2g}."
        advice = f"If that is intended, give tolerance={default_tolerance([np.dtype(narrow)]):g}."
        return _no_blame("precision", trial, message, advice, suspected=True)
    if sum(other.effect >= KEEPS * trial.effect for other in search.others) > 1:
        message = f"Many ops are slightly off, such as {where} by {local.error:.2g}."
        advice = "The runtime may multiply in TF32 or 16 bits, or approximate functions. If so, give tolerance=0.01."
        return _no_blame("precision", trial, message, advice, suspected=True)
    return None


@np.errstate(all="ignore")
def _narrow_type(trial: Trial) -> str:
    """The 16-bit type that holds every number of the runtime's worst result, if it does not hold ours."""
    name = trial.agreement.worst.name
    got, expected = trial.results[name], trial.case.outputs[name]
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor) and got.dtype in FLOATS):
        return ""

    def holds(narrow: str, array: HostArray) -> bool:
        return np.array_equal(array.astype(narrow).astype(array.dtype), array, equal_nan=True)

    if len(np.unique(got.numpy())) < DISTINCT:
        return ""
    fitting = (narrow for narrow in ("bfloat16", "float16") if holds(narrow, got.numpy()))
    return next((narrow for narrow in fitting if not holds(narrow, expected.numpy())), "")


def _no_blame(kind: str, trial: Trial, message: str, advice: str, *, suspected: bool = False) -> Verdict:
    findings = [_finding("warning", kind, trial, message, advice)]
    return Verdict(f"No op is to blame. {message}", findings, list(trial.case.ops) if suspected else [])


def _span(ran: RanOp) -> slice:
    assert ran.end is not None
    return slice(ran.start, ran.end.position + 1)


def _is_one_step(difference: Difference, trial: Trial, trace: RecordedRun) -> bool:
    """Whether a result of a quantizer differs as those of two sound quantizers do."""
    writer = next(ran for ran in trial.ops if difference.name in ran.op.outputs)
    semantics = semantics_of(writer.op)
    got, expected = trial.results[difference.name], trial.case.outputs[difference.name]
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor) and got.shape == expected.shape):
        return False
    if semantics.quantizes and expected.dtype not in FLOATS:
        step = 1.0
    elif semantics.dequantizes and any(semantics_of(ran.op).quantizes for ran in trial.ops):
        scale = semantics.operands(writer.op, [trace.value(ref) for ref in writer.reads]).array("scale")
        step = 0.0 if scale is None else float(np.abs(scale).max())
    else:
        return False
    steps = np.round(np.abs(wide(got.numpy()) - wide(expected.numpy())) / step) if step else np.inf
    return bool(np.max(steps) == 1 and np.sum(steps) <= max(FLIPPED * expected.size, FLIPPED_LEAST))


def _is_as_exact(wrong: Sequence[Difference], trial: Trial) -> bool:
    """Whether our own results are about as far from those in float64, as where a difference cancels."""
    case = trial.case
    feed = {name: to_python(value) for name, value in case.inputs.items()}
    session = debug(write_model(case.block), feed, precision="float64", history_bytes=0)
    if session.cont().reason != "done":
        return False
    for difference in wrong:
        expected = case.outputs[difference.name]
        if not isinstance(expected, Tensor) or expected.dtype not in FLOATS:
            return False
        exact = converted(session.scope[difference.name], expected.dtype)
        theirs, ours = (difference.measure(value, exact) for value in (trial.results[difference.name], expected))
        if theirs == np.inf or theirs > AS_EXACT * ours:
            return False
    return True


def _blame(trial: Trial, search: Search, bench: Bench) -> Verdict:
    ops, evidence = trial.ops, _evidence(trial)
    culprit = None
    if len(ops) == 1 and not ops[0].op.blocks:
        culprit, kind, advice = ops[0].op, "runtime", _EXTRACT
        sentence = f"The runtime computes {culprit} wrongly."
    elif len(ops) > 1 and search.is_smallest:
        kind, advice = "fusion", f"An output between these ops may stop the fusion. {_EXTRACT}"
        sentence = f"The runtime computes {_named(ops)} wrongly together, and the difference needs each of them."
    else:
        kind, advice = "stretch", _EXTRACT
        sentence = f"The fault lies in {_stretch(ops)}, and no smaller piece is known to show it."
        if bench.refusals:
            advice = f"Make your function accept the pieces that it refused, and the search can go on. {_EXTRACT}"
    if bench.fixed_sizes is not None:
        advice = f"Give the model's inputs fixed sizes: with those, the difference goes. {advice}"
    dtype = coarsest(ref.dtype for ran in ops for ref in ran.writes)
    narrow = dtype.name if dtype in NARROW_FLOATS else _narrow_type(trial)
    if narrow:
        advice = f"The runtime's result is in {narrow}, so try keeping this in float32. {advice}"
    findings = [_finding("fault", kind, trial, f"{sentence} {evidence}", advice)]
    for other in search.others:
        if other.effect > trial.agreement.tolerance:
            message = f"There is another difference in {_stretch(other.ops)}. {_evidence(other)}"
            findings.append(_finding("warning", "stretch", other, message, "Check again once the first is mended."))
    return Verdict(sentence, findings, list(trial.case.ops), culprit)


def _evidence(trial: Trial) -> str:
    moved = "ruins the outputs" if trial.effect == np.inf else f"moves the outputs by {trial.effect:.2g}"
    return f"On the recorded inputs, {trial.agreement.worst.message}, which alone {moved}."


def _finding(severity: Literal["fault", "warning"], kind: str, trial: Trial, message: str, advice: str) -> Finding:
    """It points at the op that writes the piece's worst result."""
    worst = trial.agreement.worst
    writer = next(ran for ran in trial.ops if worst.name in ran.op.outputs)
    path = trial.case.ops if 1 < len(trial.ops) <= LARGEST_GROUP else ()
    return Finding(severity, kind, writer.op, message, _span(writer).stop, worst.name, worst.index, path, advice)


def _named(ops: Sequence[RanOp]) -> str:
    if len(ops) > _MOST_NAMED:
        return _stretch(ops)
    *others, last = (str(ran.op) for ran in ops)
    return f"{', '.join(others)} and {last}" if others else last


def _stretch(ops: Sequence[RanOp]) -> str:
    return str(ops[0].op) if len(ops) == 1 else f"the {len(ops):,} ops from {ops[0].op} to {ops[-1].op}"
