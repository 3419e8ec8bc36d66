"""Where, within one cached call, its values part from those of one pass over all the tokens.

A float that is computed from the tokens or the caches must be the same in both. Those values are the data. The rest,
such as lengths, positions and masks, steers them, and may rightly be another in the pass. So each step is repeated on
the pass's data until one gives another result, and only then is its steering looked at.
"""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from opstep.analysis.calls.sequence import constant
from opstep.analysis.compare.agreement import Difference, judge
from opstep.analysis.compare.guided import GuidedRun
from opstep.analysis.compare.reference import Hint, feeds_of, recorded
from opstep.analysis.compare.steps import meaning
from opstep.generation.decoder import IDS
from opstep.recording.record import is_port
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value


class Parting(NamedTuple):
    step: Step
    ref: Ref
    """The first value that is wrong."""
    difference: Difference
    stretch: list[Step]
    """The steps that lead to it from values that are known to be right, ending with its own."""


def find_parting(run: RecordedRun, theirs: Mapping[int, Value], tolerance: float) -> Parting | None:
    """`theirs` has the counterparts by key. None if every step gives the pass's result from the pass's operands."""
    search = _Search(run, theirs, tolerance)
    with closing(GuidedRun(run)) as guided:
        for step in run.steps:
            values = guided.advance(step)
            for slot, ref in enumerate(step.outputs):
                if ref.key not in theirs or ref.key not in search.data or ref.dtype not in FLOATS:
                    continue
                if values is not None and not is_port(step.op):
                    difference = judge(ref.name, values[slot], theirs[ref.key], tolerance)
                    if not difference.ok and search.matters(ref):
                        return search.narrowed(step, ref, difference)
                guided.pair(step, ref, Hint(recorded(ref.name, theirs[ref.key], step.position), "name"), None)
    return None


class _Search:
    def __init__(self, run: RecordedRun, theirs: Mapping[int, Value], tolerance: float) -> None:
        self._run, self._theirs, self._tolerance = run, theirs, tolerance
        feeds = {name: run.writer(ref) for name, ref in feeds_of(run).items()}
        sources = [step for name, step in feeds.items() if name == IDS or name in run.carry]
        self.data = _keys(run.ahead(sources, lambda step: not meaning(step).measures))
        self._fed = _keys(run.ahead(feeds.values(), lambda step: True))

    def matters(self, ref: Ref) -> bool:
        """Whether the pass's value in this place changes an output. In a call that fails, any value may matter."""
        if self._run.failure:
            return True
        try:
            outputs = self._run.what_if({ref: constant(self._theirs[ref.key])})
        except OpError:
            return True
        pairs = zip(outputs, self._run.fetched, strict=True)
        return not all(judge(name, new, self._run.value(old), self._tolerance).ok for new, (name, old) in pairs)

    def narrowed(self, step: Step, ref: Ref, difference: Difference) -> Parting:
        """From the first wrong data, back to the earliest steering value whose counterpart puts that right."""
        for earlier in self._stretch(step)[:-1]:
            for each in earlier.outputs:
                if each.key in self._theirs and not self._is_right(each) and self._cures(each, ref):
                    return Parting(earlier, each, self._judged(each), self._stretch(earlier))
        stretch = self._stretch(step)
        return Parting(step, ref, difference, [*self._keepers(stretch), *stretch])

    def _keepers(self, stretch: list[Step]) -> list[Step]:
        """The steps that make a cache which the stretch reads, and nothing else.

        The pass has them too, but never reads what they make. So its cache may be as wrong as the call's.
        """
        run = self._run
        read = {run.carry.get(ref.name, "") for step in stretch for ref in step.inputs} & run.outputs.keys()
        results = [ref for name, ref in run.outputs.items() if name not in run.carry.values()]
        used = set(run.behind(map(run.writer, results), lambda ref: True))
        keepers = run.behind([run.writer(run.outputs[name]) for name in read], lambda ref: run.writer(ref) not in used)
        passive = {step for step in keepers if meaning(step).reshapes or meaning(step).casts or meaning(step).fills}
        return [step for step in keepers if step not in used and step not in passive and not is_port(step.op)]

    def _stretch(self, step: Step) -> list[Step]:
        """Feeds have been checked already, and an op that only gives a constant or reads a shape is taken on trust."""
        behind = self._run.behind([step], lambda ref: not self._is_trusted(ref))
        return [each for each in behind if each is step or not (is_port(each.op) or meaning(each).fills)]

    def _is_trusted(self, ref: Ref) -> bool:
        if ref.key >= 0 and meaning(self._run.writer(ref)).measures:
            return True
        if ref.key not in self._theirs:
            return False
        if ref.key in self.data and ref.dtype in FLOATS:
            return True
        # A length or a slot can be wrong in the pass too, and do harm only where there is a cache.
        is_count = ref.key in self._fed and ref.dtype is not None and ref.dtype.kind in "iu"
        return not is_count and self._is_right(ref)

    def _is_right(self, ref: Ref) -> bool:
        return self._judged(ref).ok

    def _judged(self, ref: Ref) -> Difference:
        return judge(ref.name, self._run.value(ref), self._theirs[ref.key], self._tolerance)

    def _cures(self, changed: Ref, wrong: Ref) -> bool:
        last = self._run.writer(wrong)
        try:
            for step, values in self._run.rerun({changed: constant(self._theirs[changed.key])}):
                if step.position == last.position:
                    value = values[last.outputs.index(wrong)]
                    return judge(wrong.name, value, self._theirs[wrong.key], self._tolerance).ok
        except OpError:
            pass
        return False


def _keys(steps: list[Step]) -> set[int]:
    return {ref.key for step in steps for ref in step.outputs}
