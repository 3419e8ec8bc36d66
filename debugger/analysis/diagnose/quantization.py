"""Quantizers that destroy their input, found with no reference.

The model itself supplies one: with each dequantizer given the numbers that went into its quantizer, it runs as if its
activations were floats. A quantizer is at fault if, applied alone to that run, it changes the outputs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from opstep.analysis.compare.agreement import Agreement, agree
from opstep.analysis.diagnose.health import Health
from opstep.analysis.diagnose.meaning import meaning, operands_of
from opstep.analysis.elements import mapped
from opstep.analysis.findings import Finding, Severity
from opstep.analysis.progress import Progress
from opstep.analysis.quantizers import QuantizerFacts, quantizer_facts, spread
from opstep.recording.record import Record
from opstep.recording.rerun import Change
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.state import Step
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, limits
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value

_SAMPLE = 512
"""So many of a quantizer's codes are looked at, to tell whether it is worth measuring."""
_SPOTS = np.random.default_rng(0).random(_SAMPLE)
"""Evenly spaced ones could all fall into one channel."""
_FEW_CODES = 12
"""A quantizer that flattens its input uses fewer codes than this. With more, its error is well below the signal."""
_CLIPPED = 0.8
"""One that clips nearly everything puts this share of the numbers on its two ends."""
_NOISE = 0.01
"""A sound 8-bit quantizer moves an output about this far, in relative L2."""
_HARM = 5 * _NOISE
"""One that destroys its input is at fault if it alone moves an output this far."""
_WEIGHED = 8
"""Weighing a quantizer takes a run of the model, so only the first few are weighed."""


@dataclass(eq=False)
class _Destroyer:
    step: Step
    facts: QuantizerFacts
    severity: Severity = "warning"
    result: str = "What that does to the outputs was not measured."
    harm: float = 0.0


class Quantizers:
    """Is shown each step in turn, and notes the quantizers."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._crowded: set[Step] = set()

    def visit(self, record: Record, healths: Sequence[Health | None]) -> None:
        step = record.step
        if not step.outputs or (dtype := step.outputs[0].dtype) is None or dtype.itemsize > 2 or dtype == np.float16:
            return
        if meaning(step).quantizes and _data(step).dtype in FLOATS:
            self._steps.append(step)
            if _is_crowded(np.asarray(record.outputs[0])):
                self._crowded.add(step)

    def findings(self, run: RecordedRun, progress: Progress) -> list[Finding]:
        """The most harmful first."""
        destroyers = list(self._destroyers(run))
        if run.failure is None:
            experiment = _FloatRun(run, self._steps, {each.step for each in destroyers})
            for destroyer in destroyers[:_WEIGHED]:
                progress.advance(f"weighing {destroyer.step.op}", 0)
                experiment.weigh(destroyer)
        # A quantizer that repeats an earlier one's harm differs from it only in the last digits.
        destroyers.sort(key=lambda destroyer: -float(f"{destroyer.harm:.2g}"))
        return list(map(_finding, destroyers))

    def _destroyers(self, run: RecordedRun) -> Iterator[_Destroyer]:
        """One for each op, though it may run many times."""
        seen = set()
        for step in self._steps:
            if step.op.name not in seen and (step in self._crowded or _reads_a_join(run, step)):
                facts = quantizer_facts(run, step)
                if facts and facts.destroys:
                    seen.add(step.op.name)
                    yield _Destroyer(step, facts)


class _FloatRun:
    """The run with its pairs of a quantizer and a dequantizer bridged."""

    def __init__(self, run: RecordedRun, quantizers: Sequence[Step], destroyers: set[Step]) -> None:
        self._run, self._quantizers = run, quantizers
        self._destroyers = {step.op.name for step in destroyers}

    def weigh(self, destroyer: _Destroyer) -> None:
        try:
            if self._dequantizers(destroyer.step):
                outcome = agree(self._outputs(applied=destroyer.step), self._baseline, _HARM)
                harm = f"Applied alone, it changes an output: {outcome.worst.message}."
            else:
                outcome = self._with_fitting_codes(destroyer.step)
                harm = f'The output "{outcome.worst.name}" depends on the differences that it loses.'
        except OpError:
            return
        if outcome.ok:
            destroyer.severity = "note" if outcome.error <= _NOISE else "warning"
            destroyer.result = f"Alone, that does little here: {outcome.worst.message}."
        else:
            destroyer.severity, destroyer.result, destroyer.harm = "fault", harm, outcome.error

    @cached_property
    def _baseline(self) -> dict[str, Value]:
        return self._outputs(applied=None)

    def _outputs(self, applied: Step | None) -> dict[str, Value]:
        """With every pair bridged, except that of the op of `applied`."""
        floats: dict[Ref, Value] = {}
        bridges: dict[Ref, Change] = {}
        for step in self._quantizers:
            if applied is None or step.op.name != applied.op.name:
                for dequantizer in self._dequantizers(step):
                    bridges[dequantizer.outputs[0]] = partial(self._bridged, step, floats)

        def noting(ref: Ref, value: Value) -> Value:
            floats[ref] = bridges[ref](value) if ref in bridges else value
            return floats[ref]

        computed = (ref for ref in map(_data, self._quantizers) if ref.position is not None)
        return self._named(self._run.what_if(bridges | {ref: partial(noting, ref) for ref in computed}))

    def _bridged(self, quantizer: Step, floats: dict[Ref, Value], restored: Value) -> Value:
        """What went into the quantizer, in place of what comes back. Clipping stays, for it may stand for a ReLU."""
        ref = _data(quantizer)
        given = floats[ref] if ref in floats else self._run.value(ref)
        if not isinstance(given, Tensor) or given.shape != ref.shape:
            return restored
        low, high = self._range(quantizer)
        if quantizer.op.name in self._destroyers:
            low, high = np.where(low == 0, 0, -math.inf), np.array(math.inf)
        return mapped(restored, lambda _, back: np.clip(given.numpy(), low, high).astype(back.dtype))

    def _range(self, quantizer: Step) -> tuple[HostArray, HostArray]:
        """The least and the greatest number that it can give back. One that chooses its own scale has no limits."""
        operands = operands_of(quantizer, [self._run.value(ref) for ref in quantizer.inputs])
        scale, zero, codes = operands.array("scale"), operands.array("zero_point"), quantizer.outputs[0]
        if scale is None or codes.dtype is None or codes.shape is None:
            return np.array(-math.inf), np.array(math.inf)
        scale = spread(scale, operands, codes.shape)
        zero = np.zeros(()) if zero is None else spread(zero, operands, codes.shape)
        ends = limits(codes.dtype)
        return (float(ends.min) - zero) * scale, (float(ends.max) - zero) * scale

    def _with_fitting_codes(self, quantizer: Step) -> Agreement:
        """For codes that integer ops read, which cannot be bridged: the outputs against those of well spaced codes."""
        data = np.asarray(self._run.value(_data(quantizer)), np.float64)
        ranks = np.unique(data, return_inverse=True)[1].reshape(data.shape)

        def spaced(item: int, codes: HostArray) -> HostArray:
            ends = limits(codes.dtype)
            return np.interp(ranks, [0, max(ranks.max(), 1)], [float(ends.min), float(ends.max)]).astype(codes.dtype)

        changed = self._run.what_if({quantizer.outputs[0]: partial(mapped, change=spaced)})
        return agree(self._named(self._run.what_if({})), self._named(changed), _HARM)

    def _dequantizers(self, quantizer: Step) -> list[Step]:
        codes = quantizer.outputs[0]
        readers = self._run.readers.get(codes.key, ())
        return [reader for reader in readers if meaning(reader).dequantizes and _data(reader) is codes]

    def _named(self, outputs: Sequence[Value]) -> dict[str, Value]:
        return {name: value for (name, _), value in zip(self._run.fetched, outputs, strict=True)}


def _data(step: Step) -> Ref:
    return step.inputs[operands_of(step).position("data") or 0]


def _is_crowded(codes: HostArray) -> bool:
    if codes.size > _SAMPLE:
        codes = codes.flat[(_SPOTS * codes.size).astype(np.intp)]
    ends, numbers = limits(codes.dtype), codes.astype(np.float32)
    clipped = np.count_nonzero((numbers == float(ends.min)) | (numbers == float(ends.max)))
    return bool(len(np.unique(numbers)) < _FEW_CODES or clipped >= _CLIPPED * codes.size)


def _reads_a_join(run: RecordedRun, step: Step) -> bool:
    """Whether the input was joined from several tensors. One of those may be lost though most numbers survive."""
    while (ref := _data(step)).position is not None:
        step = run.step(ref.position)
        if not meaning(step).rearranges:
            return meaning(step).copies and len(operands_of(step).positions("data")) > 1
    return False


def _finding(destroyer: _Destroyer) -> Finding:
    step, facts = destroyer.step, destroyer.facts
    lost = facts.stretch.lost if facts.stretch else None
    lead = f'{step.op} destroys the part "{lost}" of its input.' if lost else f"{step.op} destroys its input."
    text = f"{lead} {facts.describe()} {destroyer.result}"
    kind = "harmless" if destroyer.severity == "note" else "quantizer"
    return Finding(
        destroyer.severity, kind, step.op, text, step.position + 1, step.outputs[0].name, None, (step.op,), facts.advice
    )
