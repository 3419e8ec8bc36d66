"""Sequence offsets, which Paddle calls LoD: where each sequence starts among the rows of one tensor.

Each level is a rising list that starts at 0. The last level counts rows, and any other counts the next one's sequences.
"""

import itertools
import operator
from typing import Any, TypeAlias

from opstep.runtime.errors import UsageError

Lod: TypeAlias = tuple[tuple[int, ...], ...]


def checked_lod(lod: Any, shape: tuple[int, ...]) -> Lod:
    """`lod` as tuples, once it is seen to fit a tensor of this shape."""
    try:
        levels = tuple(tuple(map(operator.index, level)) for level in lod)
    except TypeError:
        raise UsageError("lod must be a list of levels, each a list of whole numbers, such as [[0, 5, 12]].") from None
    if levels and not shape:
        raise UsageError("A scalar has no rows, so it cannot have a lod.")
    for depth in reversed(range(len(levels))):
        level, where = levels[depth], "The lod" if len(levels) == 1 else f"Level {depth} of the lod"
        last = depth == len(levels) - 1
        end, what = (shape[0], "rows") if last else (len(levels[depth + 1]) - 1, f"sequences in level {depth + 1}")
        if not level or level[0]:
            offsets = list(itertools.accumulate(level, initial=0))
            hint = f" If these are lengths, give {offsets}." if offsets[-1] == end and len(level) < 20 else ""
            raise UsageError(f"{where} must hold offsets that start at 0.{hint}")
        for earlier, later in itertools.pairwise(level):
            if later < earlier:
                raise UsageError(f"{where} must not fall, but {later} follows {earlier}.")
        if level[-1] != end:
            raise UsageError(f"{where} must end at {end}, the number of {what}, but ends at {level[-1]}.")
    return levels
