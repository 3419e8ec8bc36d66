"""Which values decide whether a session agrees with its reference, and how each of them stands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opstep.analysis.compare.agreement import Difference, is_near_tie, judge, missing
from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair, in_place_of
from opstep.analysis.compare.matching import allowance
from opstep.analysis.compare.reference import End, Item, Reference, feeds_of
from opstep.analysis.compare.steps import meaning
from opstep.recording.rerun import Change
from opstep.runtime.errors import OpError, UsageError, did_you_mean, listed
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value


@dataclass(frozen=True)
class Target:
    item: Item
    pair: Pair | None
    """None for an output of the reference that nothing in the session stands for."""
    difference: Difference
    expected: Value
    is_output: bool = True


def find_targets(
    guided: GuidedRun, reference: Reference, tolerance: float, wanted: Sequence[str] | None
) -> list[Target]:
    """The outputs or, if the reference has none of them, the last values that can be compared."""
    run, pairs = guided.run, guided.pairs
    if run.failure:
        return []
    if not pairs:
        names = listed(item.name for item in reference.items) or "nothing"
        raise UsageError(f"No tensor of the session has a counterpart in the reference, which holds {names}.")
    ends = _all_ends(guided, reference)
    if wanted is not None:
        return [_picked(guided, ends, name, tolerance) for name in wanted]
    if not ends:
        used = {ref.key for step in run.behind((p.step for p in pairs.values()), lambda _: True) for ref in step.inputs}
        return [_inner(guided, pair, tolerance) for key, pair in pairs.items() if key not in used]
    compared = {end.ref for end in ends}
    if alone := [name for name, ref in run.outputs.items() if ref not in compared]:
        reference.notes.append(f"The reference has nothing to compare with the output {listed(alone)}.")
    return [_target(guided, end, tolerance) for end in ends]


def find_ties(guided: GuidedRun, failing: Sequence[Target], sound: Sequence[Pair], tolerance: float) -> list[Pair]:
    """The choices that a near tie flipped, if the outputs agree once the session makes them as the reference does."""
    run, pairs = guided.run, guided.pairs

    def is_flipped(pair: Pair) -> bool:
        if not pair.error or not meaning(pair.step).decides or not isinstance(pair.theirs(), Tensor):
            return False
        scores = [pairs.get(ref.key) for ref in pair.step.inputs if ref.key >= 0 and ref.dtype in FLOATS]
        return bool(scores) and all(p and is_near_tie(run.value(p.ref), p.theirs(), tolerance) for p in scores)

    flipped = [pair for pair in sound if is_flipped(pair)]
    if not flipped:
        return []
    changes: dict[Ref, Change] = {pair.ref: _as_in_the_reference(pair) for pair in flipped}
    try:
        values = run.what_if(changes, [target.pair.ref for target in failing if target.pair])
    except OpError:
        return []
    cured = all(judge("", value, t.expected, tolerance).ok for value, t in zip(values, failing, strict=True))
    return [pair for pair in flipped if pair.ref.dtype not in FLOATS] or flipped if cured else []


def _as_in_the_reference(pair: Pair) -> Change:
    return lambda value: in_place_of(value, pair.theirs(), strict=False)


def _all_ends(guided: GuidedRun, reference: Reference) -> list[End]:
    """The reference's outputs, and the session's other outputs that have a counterpart."""
    run, pairs = guided.run, guided.pairs
    ends = list(reference.ends)
    for name, ref in run.outputs.items():
        if ref.key in pairs and all(end.ref is not ref for end in ends):
            ends.append(End(name, pairs[ref.key].item, ref, "value"))
    if not reference.is_graph and ends:
        # Recorded tensors do not say which are outputs. If they hold no value from inside the model, all are.
        ports = {*run.outputs.values(), *feeds_of(run).values()}
        claimed = {pair.item for pair in pairs.values()}
        outer = {pair.item for pair in pairs.values() if pair.ref in ports}
        spare = [item for item in reference.items if item not in claimed]
        if claimed == outer:
            ends += [End(item.name, item, None) for item in spare]
        elif spare:
            reference.notes.append(f"Nothing in the session stands for {listed(item.name for item in spare)}.")
    return ends


def _target(guided: GuidedRun, end: End, tolerance: float) -> Target:
    pair = guided.pairs.get(end.ref.key) if end.ref else None
    if pair is None:
        return Target(end.item, None, missing(end.name), None)
    if end.how == "value":  # It is no output of the reference, which may hold it in any layout.
        expected = pair.theirs()
    else:
        expected = end.item.load()
        only_rounded = guided.rounded_items.get(pair.item) is end.item
        if not only_rounded and distance(pair.theirs(), expected) > allowance(pair.step, end.item.dtype):
            gap = Pair(pair.step, pair.ref, end.item, end.how, kind="gap", result=pair.theirs)
            guided.measure(gap, [pair.theirs()])
            guided.extras.append(gap)
    return Target(end.item, pair, judge(pair.ref.name, guided.run.value(pair.ref), expected, tolerance), expected)


def _inner(guided: GuidedRun, pair: Pair, tolerance: float) -> Target:
    difference = judge(pair.ref.name, guided.run.value(pair.ref), pair.theirs(), tolerance)
    return Target(pair.item, pair, difference, pair.theirs(), is_output=False)


def _picked(guided: GuidedRun, ends: Sequence[End], name: str, tolerance: float) -> Target:
    """By its name on either side. A value from inside the model may be named too."""
    for end in ends:
        if name in (end.name, end.item.name) or (end.ref and guided.run.outputs.get(name) is end.ref):
            return _target(guided, end, tolerance)
    if named := [pair for pair in guided.pairs.values() if name in (pair.ref.name, pair.item.name)]:
        target = _inner(guided, max(named, key=lambda pair: pair.ref.key), tolerance)
        return Target(target.item, target.pair, target.difference, target.expected)
    names = [end.name for end in ends]
    hint = did_you_mean(name, names) or f" The outputs are {listed(names) or 'none'}."
    raise UsageError(f'outputs= names "{name}", which is no output and no value with a counterpart.{hint}')
