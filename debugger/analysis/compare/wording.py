"""The sentences of a comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opstep.analysis.compare.guided import Pair
from opstep.analysis.compare.result import Row, number
from opstep.analysis.findings import Finding
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import listed
from opstep.runtime.ir.program import Op
from opstep.runtime.values.tensor import Tensor, Value, describe

ROUGH = (
    "The effects add up to far more than the error, so their ranking is rough: the run in which they were measured "
    "amplifies any change. It is sharpest against a session of a float model."
)


@dataclass(frozen=True)
class Evidence:
    index: tuple[int, ...] | None
    sentences: list[str]

    @classmethod
    def of(
        cls,
        pair: Pair,
        ours: Value,
        theirs: Value,
        index: tuple[int, ...] | None,
        changes: Sequence[str],
        distances: tuple[float, float] | None,
        their_ops: Sequence[Op],
    ) -> Evidence:
        sentences = []
        if changes:
            joined = "; ".join(changes[:4])
            sentences.append(f"{joined[0].upper()}{joined[1:]}.")
        if index is not None and isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            at = f'"{pair.ref.name}"' + (f" at {list(index)}" if index else "")
            sentences.append(f"{at} is {_element(ours, index)} where the reference has {_element(theirs, index)}.")
        elif describe(ours) != describe(theirs):
            sentences.append(f'"{pair.ref.name}" is {describe(ours)} where the reference has {describe(theirs)}.')
        if their_ops and [op.type for op in their_ops] != [pair.step.op.type]:
            sentences.append(f"The reference computes it with {_ops(their_ops)}.")
        elif pair.item.name != pair.ref.name:
            sentences.append(f'Its counterpart is "{pair.item.name}".')
        if distances and distances[0] != distances[1]:
            nearer = "the session" if distances[0] < distances[1] else "the reference"
            # A recording may come from other weights, and then the session's op is no measure of the truth.
            claim = f"{nearer} is nearer the truth" if pair.item.step else f"{nearer} is nearer to what this op means"
            sentences.append(
                f"By a float64 run, {claim}: the session is off by {number(distances[0])} "
                f"and the reference by {number(distances[1])}."
            )
        return cls(index, sentences)


def describe_targets(targets: Sequence[Pair], trace: RecordedRun, error: float, tolerance: float) -> str:
    if trace.failure:
        return "The session fails, so it has no outputs to compare."
    worst = max(targets, key=lambda pair: pair.error)
    fetched = worst.ref in trace.outputs.values()
    what = "The outputs" if fetched else "The reference has none of the outputs. The last tensors that it has"
    verb = "agree" if error <= tolerance else "differ"
    how = f"is off by {number(error)}" if error < math.inf else "has another shape, or other NaN or Inf"
    return f'{what} {verb}: "{worst.ref.name}" {how} (relative L2, tolerance {tolerance:.2g}).'


def describe_culprit(culprit: Op, row: Row | None) -> str:
    if row is None or len(row.ops) == 1:
        return f"The culprit is {culprit}."
    return f"The culprit is {culprit}, the likeliest of {len(row.ops):,} ops that make one tensor of the reference."


def describe_row(row: Row, evidence: Evidence | None) -> str:
    if is_port(row.op, "feed") and len(row.ops) == 1:
        lead = f'The feed "{row.variable}" differs from the reference\'s by {number(row.introduced)}'
    elif row.introduced == math.inf:
        lead = f"{row.op} gives another shape, or other NaN or Inf, even on the reference's inputs"
    else:
        cause = ", by rounding to its type" if row.verdict == "precision" else ""
        lead = f"{row.op} introduces an error of {number(row.introduced)}{cause}"
    if row.effect is None:
        effect = ""
    elif row.effect == math.inf:
        effect = ", which alone breaks the outputs"
    else:
        effect = f", which alone moves the outputs by {number(row.effect)}"
    sentences = [f"{lead}{effect}."]
    if len(row.ops) > 1:
        others = [op for op in row.ops if op is not row.op]
        sentences.append(f"It shares its counterpart with {_ops(others)}, so the error may arise there.")
    return " ".join([*sentences, *(evidence.sentences if evidence else ())])


def describe_amplifier(rows: Sequence[Row]) -> Finding:
    """For outputs that differ though no op is to blame."""
    rounding = max((row.introduced or 0 for row in rows if row.verdict in ("rounding", "precision")), default=0)
    if unchecked := [row for row in rows if row.introduced is None and not rounding]:
        row = min(unchecked, key=lambda row: row.position)
        message = f"No op was found to differ, but {row.op} cannot run on the reference's inputs, so it is unchecked."
        return Finding("warning", "unchecked", None, message, row.position, row.variable)
    message = "No op is to blame: the model amplifies rounding. On the reference's inputs, "
    worst = next((row for row in rows if row.introduced == rounding), None)
    if worst and rounding > 0.01:
        message += f'rounding alone can move "{worst.variable}" as far as it is off, which could hide a smaller fault.'
    else:
        message += f"no op that matters is off by more than {number(rounding)}."
    largest, jump, place = 0.0, 10.0, None
    for row in sorted(rows, key=lambda row: row.position):
        if largest and row.error > jump * largest and row.introduced != row.error:
            jump, place = row.error / largest, row
        largest = max(largest, row.error if row.verdict != "differs" else 0)
    if place is None:
        return Finding("warning", "amplified", None, message)
    message += f" The error grows most at {place.op}, {jump:,.0f} times, to {number(place.error)}."
    return Finding("warning", "amplified", None, message, place.position, place.variable)


def _ops(ops: Sequence[Op]) -> str:
    return str(ops[0]) if len(ops) == 1 else f"{len(ops):,} ops ({listed((op.type for op in ops), 6)})".replace('"', "")


def _element(tensor: Tensor, index: tuple[int, ...]) -> str:
    value = tensor[index].item()
    return f"{value:.6g}" if isinstance(value, float) else str(value)
