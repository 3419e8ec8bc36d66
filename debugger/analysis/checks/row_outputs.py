"""A row's outputs in a larger run, held against those that it has alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opstep.analysis.checks.placement import Part, place, search
from opstep.analysis.checks.rows import Pick
from opstep.analysis.compare.agreement import Difference
from opstep.analysis.elements import arrays, mapped
from opstep.recording.run import RecordedRun
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Value


@dataclass
class RowOutputs:
    parts: dict[str, Value] = field(default_factory=dict)
    """By name, the row's part of each output, or the best guess at it."""
    differences: list[Difference] = field(default_factory=list)
    """For the outputs in which the row's place is certain."""
    unplaced: set[str] = field(default_factory=set)
    """The outputs in which it is not, so that a difference proves nothing."""
    shared: set[str] = field(default_factory=set)
    """The outputs that have no rows, such as a mean loss."""

    @property
    def agree(self) -> bool:
        return not self.unplaced and all(difference.ok for difference in self.differences)

    @property
    def error(self) -> float:
        return max((difference.error for difference in self.differences), default=0.0)


def row_outputs(larger: RecordedRun, alone: RecordedRun, picks: Sequence[Pick], tolerance: float) -> RowOutputs:
    result = RowOutputs()
    has_other_rows = any(len(pick.positions) < pick.size for pick in picks if not pick.is_padding)
    for (name, whole_ref), (_, own_ref) in zip(larger.fetched, alone.fetched, strict=True):
        own = alone.value(own_ref)
        wholes, owns = arrays(larger.value(whole_ref)), arrays(own)
        if has_other_rows and wholes and [x.shape for x in wholes] == [x.shape for x in owns]:
            result.shared.add(name)
            continue
        found = (_part(name, *pair, picks, tolerance) for pair in zip(wholes, owns, strict=False))
        parts = list(filter(None, found))
        is_found = len(parts) == len(wholes) == len(owns) > 0
        if is_found:
            result.parts[name] = joined(own, parts)
        if is_found and all(part.is_certain for part in parts):
            result.differences += [part.difference for part in parts]
        else:
            result.unplaced.add(name)
    return result


def joined(like: Value, parts: Sequence[Part]) -> Value:
    """A value of the form of `like`, with one part for each of its tensors."""
    return mapped(like, lambda item, _: parts[item].array)


def _part(name: str, whole: HostArray, alone: HostArray, picks: Sequence[Pick], tolerance: float) -> Part | None:
    """An output's row must be in its own place. It is sought elsewhere only if that place is not known."""
    part = place(name, whole, alone, picks, tolerance)
    return part if part and part.is_certain else search(name, whole, alone, picks, tolerance) or part
