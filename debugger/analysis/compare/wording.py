"""The sentences of a comparison. A finding's first sentence stands alone, and the evidence follows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from opstep.analysis.compare.agreement import spelled
from opstep.analysis.compare.guided import Pair
from opstep.analysis.compare.narrowing import Blame
from opstep.analysis.compare.reference import Item
from opstep.analysis.compare.result import Row, number
from opstep.analysis.findings import Finding
from opstep.recording.record import is_port
from opstep.runtime.ir.program import Op
from opstep.runtime.values.tensor import Tensor, Value, describe

_NAMED = 5
"""So many suspects are named in a sentence."""
_HIDING = 0.01
"""Rounding that moves a value by more than this could hide a fault."""
_JUMP = 10.0
"""An error that grows so many times at one op is worth pointing to."""

ROUGH = (
    "The effects add up to far more than the error, so their ranking is rough: the run in which they were measured "
    "amplifies any change."
)


def located(op: Op) -> str:
    """An op, with the line of Python that made it if that is known."""
    return f"{op} at {PurePath(op.source.file).name}:{op.source.line}" if op.source else str(op)


def some_ops(ops: Sequence[Op], last: str = "and") -> str:
    if len(ops) > _NAMED:
        return f"{len(ops):,} ops from {located(ops[0])} to {located(ops[-1])}"
    names = list(map(located, ops))
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else names[0]


def some_items(items: Sequence[Item]) -> str:
    if len(items) == 1:
        return located(items[0].step.op) if items[0].step else str(items[0])
    kinds = [item.kind for item in items]
    return f"{len(items):,} ops ({', '.join(kinds[: _NAMED + 1])}{', ...' if kinds[_NAMED + 1 :] else ''})"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def describe_culprit(culprit: Op, row: Row | None = None) -> str:
    return f"The culprit is {located(culprit)}."


def describe_suspects(suspects: Sequence[Op], is_gap: bool) -> str:
    if not is_gap:
        if len(suspects) == 1:
            return f"The evidence points to {located(suspects[0])}, but does not prove it."
        among = "one of " if len(suspects) > _NAMED else ""
        return f"The fault is in {among}{some_ops(suspects, 'or')}."
    if len(suspects) == 1:
        return f"The reference does more after {located(suspects[0])}."
    if len(suspects) == 2:
        return f"The reference does more between {located(suspects[0])} and {located(suspects[1])}."
    return f"The reference does more somewhere between {some_ops(suspects)}."


def lead(row: Row, pair: Pair, ops: Sequence[Op], blame: Blame | None) -> list[str]:
    """What is wrong and where, and how much it matters. `ops` are those that the sentence is about."""
    if blame.is_gap if blame else pair.kind == "gap":
        first = describe_suspects(ops, True)
        amount = "gives another shape, or other NaN or Inf" if row.introduced == math.inf else None
        return [first, f"Leaving that out {amount or f'makes an error of {number(row.introduced)}'}{_effect(row)}."]
    if is_port(row.op, "feed") and len(ops) == 1:
        how = "in shape, or in NaN or Inf" if row.introduced == math.inf else f"by {number(row.introduced)}"
        return [f'The feed "{row.variable}" differs from the reference\'s {how}{_effect(row)}.']
    alone = len(ops) == 1 and (blame is None or blame.proven)
    subject = located(ops[0]) if alone else f'The stretch that makes "{row.variable}"'
    if row.introduced == math.inf:
        first = f"{subject} gives another shape, or other NaN or Inf, even on the reference's inputs{_effect(row)}."
    else:
        by = {"precision": ", by rounding to its type"}.get(row.verdict, "")
        by = ", by quantizing" if pair.kind == "quantizer" else by
        first = f"{subject} introduces an error of {number(row.introduced)}{by}{_effect(row)}."
    if alone:
        return [first]
    if blame:
        return [first, describe_suspects(ops, False)]
    return [first, f"It has {some_ops(ops)}, so the error may arise there."]


def quote(name: str, own: Value, guided: Value, theirs: Value, index: tuple[int, ...] | None) -> list[str]:
    """The element that shows a difference best, first as the session holds it."""
    if index is None or not (isinstance(guided, Tensor) and isinstance(theirs, Tensor)):
        if describe(own) == describe(theirs):
            return []
        return [f'"{name}" is {describe(own)} where the reference has {describe(theirs)}.']
    at = f'"{name}"' + (f" at {list(index)}" if index else "")
    expected, fresh = spelled(theirs[index]), spelled(guided[index])
    if not isinstance(own, Tensor) or own.shape != theirs.shape:
        return [f"On the reference's inputs, {at} would be {fresh} where the reference has {expected}."]
    held = f"{at} is {spelled(own[index])} where the reference has {expected}"
    return [f"{held}." if spelled(own[index]) == fresh else f"{held}; on the reference's inputs it would be {fresh}."]


def describe_counterpart(pair: Pair, theirs: Sequence[Item]) -> list[str]:
    computing = [item for item in theirs if not item.rearranged] or theirs
    if computing and (pair.kind == "gap" or [item.kind for item in computing] != [pair.step.op.type]):
        return [f'The reference computes "{pair.item.name}" with {some_items(computing)}.']
    return [f'Its counterpart is "{pair.item.name}".'] if pair.item.name != pair.ref.name else []


def describe_referee(pair: Pair, distances: tuple[float, float]) -> str:
    nearer = "the session" if distances[0] < distances[1] else "the reference"
    # A recording may come from other weights, and then the session's op is no measure of the truth.
    claim = f"{nearer} is nearer the truth" if pair.item.step else f"{nearer} is nearer to what this op means"
    return (
        f"By a float64 run, {claim}: the session is off by {number(distances[0])} "
        f"and the reference by {number(distances[1])}."
    )


def describe_amplifier(rows: Sequence[Row]) -> Finding:
    """For outputs that differ though no op is to blame."""
    rounding = max((row.introduced or 0 for row in rows if row.verdict in ("rounding", "precision")), default=0)
    if unchecked := [row for row in rows if row.introduced is None and not rounding]:
        row = min(unchecked, key=lambda row: row.position)
        message = f"No op was found to differ, but {row.op} cannot run on the reference's inputs, so it is unchecked."
        advice = "Step both sessions to it, and look at its inputs."
        return Finding("warning", "unchecked", None, message, row.position, row.variable, advice=advice)
    message = "No op is to blame: the model amplifies rounding. On the reference's inputs, "
    advice = "Raise the tolerance, or compare what the outputs are used for."
    worst = next((row for row in rows if row.introduced == rounding), None)
    if worst and rounding > _HIDING:
        message += f'rounding alone can move "{worst.variable}" as far as it is off, which could hide a smaller fault.'
    else:
        message += f"no op that matters is off by more than {number(rounding)}."
    if (growth := _largest_growth(rows)) is None:
        return Finding("warning", "amplified", None, message, advice=advice)
    jump, place = growth
    message += f" The error grows most at {place.op}, {jump:,.0f} times, to {number(place.error)}."
    return Finding("warning", "amplified", None, message, place.position, place.variable, advice=advice)


def _largest_growth(rows: Iterable[Row]) -> tuple[float, Row] | None:
    largest, jump, place = 0.0, _JUMP, None
    for row in sorted(rows, key=lambda row: row.position):
        if largest and row.error > jump * largest and row.introduced != row.error:
            jump, place = row.error / largest, row
        if row.verdict != "differs":
            largest = max(largest, row.error)
    return None if place is None else (jump, place)


def _effect(row: Row) -> str:
    if row.effect is None:
        return ""
    if row.effect == math.inf:
        return ", which alone breaks the outputs"
    return f", which alone moves the outputs by {number(row.effect)}"
