"""Masks of -inf, and the row of a softmax that one leaves nothing of."""

import math
from collections.abc import Sequence

import numpy as np

from opstep.analysis.diagnose.lineage import Link, is_constant, operands_at
from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.diagnose.wording import finding_at
from opstep.analysis.elements import arrays, is_inf
from opstep.analysis.findings import Finding
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import listed
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor

_VALUES_SEARCHED = 500
"""A mask is made from its feed in a few dozen steps. A search that is longer has strayed into the model's layers."""


def is_mask(run: RecordedRun, link: Link) -> bool:
    """Whether the element was given, in a tensor that holds nothing but -inf and 0."""
    if link.value != -math.inf or not is_constant(link):
        return False
    array = arrays(run.value(link.element.ref))[link.element.item]
    return bool(((array == 0) | (is_inf(array) & (array < 0))).all())


def masked_row(run: RecordedRun, links: Sequence[Link]) -> Finding | None:
    """The finding, if the lineage ends at a softmax that makes NaN of a row that is all -inf."""
    step, element = links[-1].step, links[-1].element
    if step is None or not (semantics := meaning(step)).softmax or semantics.axes is None:
        return None
    operands = operands_of(step, run.at(step.position).operands)
    axes, scores = semantics.axes(operands), operands.input("data")
    if axes is None or not isinstance(scores, Tensor) or scores.dtype not in FLOATS:
        return None
    row = tuple(slice(None) if axis in axes else at for axis, at in enumerate(element.index))
    if not np.all(scores[row] == -math.inf):
        return None
    where = ", ".join(":" if isinstance(part, slice) else str(part) for part in row)
    name = operands_of(step).input("data").name
    text = f'{step.op} makes NaN of a fully masked row. In its input "{name}", row [{where}] is all -inf.'
    if mask := _applied_mask(run, links[:-1]):
        feeds = [name for name in _feeds_behind(run, mask) if name != mask.name]
        made_from = f", made from the feed {listed(feeds)}," if feeds else ""
        text += f' The mask "{mask.name}"{made_from} leaves nothing of that row.'
    advice = "Leave one position of every row unmasked, or give the mask a finite number such as -1e4."
    return finding_at(element, step, "fault", "masked_row", text, advice)


def _applied_mask(run: RecordedRun, links: Sequence[Link]) -> Ref | None:
    """The mask of the last op on the lineage that applies one, by selecting or by adding."""
    for number, link in reversed(list(enumerate(links))):
        if link.step is None:
            continue
        semantics = meaning(link.step)
        if semantics.selects:
            condition: Ref | None = operands_of(link.step).input("condition")
            return condition
        if semantics.adds and number > 0:
            return links[number - 1].element.ref
        if semantics.adds:  # The sum itself overflowed, so the mask is its larger term.
            terms = operands_at(run.at(link.step.position), link.element)
            return max(terms, key=lambda term: abs(term[1]))[0].ref if terms else None
    return None


def _feeds_behind(run: RecordedRun, mask: Ref) -> list[str]:
    """The feeds whose values, and not just whose shapes, went into a mask."""
    pending, seen, feeds = [mask], {mask.key}, []
    for ref in pending:
        if ref.position is None or len(seen) > _VALUES_SEARCHED:
            continue
        step = run.at(ref.position).step
        if is_feed(step):
            feeds.append(ref.name)
        elif not meaning(step).measures:
            shape_only = operands_of(step).positions("like")
            for position, source in enumerate(step.inputs):
                if position not in shape_only and source.key not in seen:
                    seen.add(source.key)
                    pending.append(source)
    return feeds
