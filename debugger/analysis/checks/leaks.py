"""The first op at which a row depends on what lies beside it in a larger run.

Each step of the row's own run is repeated on the row's part of what that step read in the larger run. A sound op then
gives the row's part of what it wrote there, with no rounding carried over from earlier ops. Where an op does not, its
result is put into the row's own run, to see whether the outputs follow.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from opstep.analysis.checks.placement import Part, place, search
from opstep.analysis.checks.row_outputs import joined
from opstep.analysis.checks.rows import Pick
from opstep.analysis.compare.agreement import Agreement, Difference, agree
from opstep.analysis.diagnose.meaning import is_feed, meaning, operands_of
from opstep.analysis.elements import arrays, spelled
from opstep.analysis.progress import Progress
from opstep.recording.record import Record, is_port
from opstep.recording.rerun import Site, site
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

_EXPERIMENTS = 32
"""Each takes up to one run of the row. A model seldom has more than a few ops that mix rows and do no harm."""
_NEARER = 0.9
"""Where the row's place is a guess, the experiment must also bring the outputs this near to the larger run's."""


@dataclass(frozen=True)
class Leak:
    """An op whose result for the row is not what the row's own operands give."""

    step: Step
    """Of the larger run."""
    difference: Difference
    results: dict[Ref, Value]
    """By the value of the row's own run, the row's part of the larger run's."""
    is_certain: bool
    """Whether the row's place in the result is known, so that the difference is the op's doing."""
    sizes: list[str]
    """A sentence for each operand that is one number, which the op has from a shape, and which differs."""


@dataclass(frozen=True)
class Cause:
    """`suspects` are steps of the larger run. There are none if no op could be told."""

    suspects: Sequence[Step]
    leak: Leak | None = None
    """Set if an experiment has shown the only suspect to be the culprit."""
    effect: Difference | None = None


@dataclass
class _Held:
    """What the row has in the larger run, for one value of its own run."""

    value: Value
    picks: list[Pick] = field(default_factory=list)
    doubts: tuple[Step, ...] = ()
    """The ops since which the row could not be found in the larger run. `value` then takes them to be sound."""


class LeakSearch:
    """`targets` are the row's parts of the larger run's outputs, and `fed` names the feeds that hold rows."""

    def __init__(
        self,
        larger: RecordedRun,
        alone: RecordedRun,
        picks: Sequence[Pick],
        fed: Collection[str],
        targets: Mapping[str, Value],
        tolerance: float,
    ) -> None:
        self._larger, self._alone, self._picks, self._fed = larger, alone, picks, fed
        self._targets, self._tolerance = targets, tolerance
        self._own_outputs = {name: alone.value(ref) for name, ref in alone.fetched if name in targets}
        self._held: dict[int, _Held] = {}
        """By key, for the values that come from the rows. The others come from constants and shapes alone."""
        self._harmless: list[Leak] = []
        self._moved: list[Leak] = []
        """Ops after which the row was found again, but not in its own place."""
        self._experiments = 0

    def cause(self, progress: Progress) -> Cause | None:
        """None if every op treats the row as it does alone, so that the outputs differ by rounding."""
        twins = twin_steps(self._larger, self._alone)
        for record in self._alone:
            progress.advance(f"following {record.op}", 0)
            if cause := self._follow(record, twins.get(record.step.position)):
                return cause
            self._release(record.step)
        return self._remaining_cause()

    def _follow(self, record: Record, twin: Step | None) -> Cause | None:
        step = record.step
        if is_feed(step):
            if step.outputs[0].name in self._fed:
                self._held[step.outputs[0].key] = _Held(record.outputs[0])
            return None
        read = self._row_inputs(step)
        if is_port(step.op) or not (read or _is_random(step)):
            return None
        inputs = [read[position].value if position in read else value for position, value in enumerate(record.inputs)]
        expected = record.again(inputs) or record.outputs
        inherited = list({id(pick): pick for held in read.values() for pick in held.picks}.values())
        doubts = tuple(dict.fromkeys(doubt for held in read.values() for doubt in held.doubts))
        outputs = [(slot, ref) for slot, ref in enumerate(step.outputs) if ref.name]
        for slot, ref in outputs:
            self._held[ref.key] = _Held(expected[slot], inherited, doubts)
        if twin is None:
            return None
        actual = self._larger.at(twin.position).outputs
        located = {ref: self._locate(twin, ref, actual[slot], [*inherited, *self._picks]) for slot, ref in outputs}
        differing = {ref: parts for ref, parts in located.items() if parts is not None}
        return self._weigh(twin, differing, doubts) if differing else None

    def _row_inputs(self, step: Step) -> dict[int, _Held]:
        """By position, the inputs whose numbers come from the rows. Shapes and sizes stay the row's own."""
        if meaning(step).measures:
            return {}
        operands = operands_of(step)
        own = operands.steering().union(operands.positions("like"))
        keys = {position: ref.key for position, ref in enumerate(step.inputs) if position not in own}
        return {position: self._held[key] for position, key in keys.items() if key in self._held}

    def _locate(self, twin: Step, ref: Ref, actual: Value, picks: Sequence[Pick]) -> list[Part] | None:
        """None if the larger run's value holds what is expected. Otherwise the row's parts of it, if they are found."""
        expected = self._held[ref.key].value
        if len(arrays(actual)) != len(arrays(expected)):
            return []
        pairs = list(zip(arrays(actual), arrays(expected), strict=True))
        placed = [place(ref.name, *pair, picks, self._tolerance) for pair in pairs]
        parts = list(filter(None, placed)) if all(placed) else []
        if parts and _is_random(twin):  # It draws other numbers for another shape, which is no dependence.
            self._hold(ref, parts)
            return None
        found = [
            part if part and part.difference.ok else search(ref.name, *pair, picks, self._tolerance)
            for part, pair in zip(placed, pairs, strict=True)
        ]
        if not all(found):
            return parts
        self._hold(ref, list(filter(None, found)))
        if parts and not all(part.difference.ok for part in parts):
            self._moved.append(self._leak(twin, {ref: parts}, is_certain=False))
        return None

    def _hold(self, ref: Ref, parts: Sequence[Part]) -> None:
        self._held[ref.key] = _Held(self._joined(ref, parts), [pick for part in parts for pick in part.picks])

    def _joined(self, ref: Ref, parts: Sequence[Part]) -> Value:
        return joined(self._held[ref.key].value, parts)

    def _leak(self, twin: Step, differing: Mapping[Ref, Sequence[Part]], is_certain: bool) -> Leak:
        worst = Agreement.of((part.difference for parts in differing.values() for part in parts), self._tolerance).worst
        results = {ref: self._joined(ref, parts) for ref, parts in differing.items()}
        return Leak(twin, worst, results, is_certain, list(self._sizes(twin, self._alone.writer(next(iter(results))))))

    def _sizes(self, twin: Step, own: Step) -> Iterator[str]:
        for theirs, ours in zip(twin.inputs, own.inputs, strict=False):
            if ours.key not in self._held and theirs.shape == ours.shape in ((), (1,)):
                there, here = arrays(self._larger.value(theirs))[0].item(), arrays(self._alone.value(ours))[0].item()
                if there != here:
                    yield f'Its operand "{ours.name}" comes from a shape: {spelled(there)} here, {spelled(here)} alone.'

    def _weigh(self, twin: Step, differing: Mapping[Ref, list[Part]], doubts: tuple[Step, ...]) -> Cause | None:
        """The cause, if the outputs follow this step's differing results. Otherwise prepare to go on past them."""
        parts = [part for each in differing.values() for part in each]
        # Integers may be indices into the larger run, which differ for good reason. So may a mere change of layout.
        is_certain = (
            all(differing.values())
            and all(part.is_certain for part in parts)
            and any(part.array.dtype in FLOATS or part.array.dtype == bool for part in parts)
            and not meaning(twin).rearranges
        )
        if all(differing.values()) and (is_certain or not doubts) and self._experiments < _EXPERIMENTS:
            leak = self._leak(twin, differing, is_certain)
            if effect := self._effect([leak]):
                return Cause([*doubts, twin]) if doubts else Cause([twin], leak, effect)
            if is_certain:
                self._harmless.append(leak)
                for ref, each in differing.items():
                    self._hold(ref, each)
                return None
        for ref in differing:
            self._held[ref.key].doubts = doubts or (twin,)
        return None

    def _effect(self, leaks: Sequence[Leak]) -> Difference | None:
        """How the outputs of the row's own run change with these results put into it, if that shows anything."""
        self._experiments += 1
        changes = {ref: partial(_instead, value) for leak in leaks for ref, value in leak.results.items()}
        try:
            values = self._alone.what_if(changes)
        except OpError:
            return None
        outputs = {name: value for (name, _), value in zip(self._alone.fetched, values, strict=True)}
        moved = agree(outputs, self._own_outputs, self._tolerance)
        if moved.ok:
            return None
        if not all(leak.is_certain for leak in leaks):
            before, after = (agree(each, self._targets, self._tolerance) for each in (self._own_outputs, outputs))
            if not (after.ok or after.error < _NEARER * before.error):
                return None
        return moved.worst

    def _remaining_cause(self) -> Cause | None:
        """No op was shown to be the culprit on the way."""
        held = {name: self._held[ref.key] for name, ref in self._alone.outputs.items() if ref.key in self._held}
        outputs = self._own_outputs | {name: each.value for name, each in held.items()}
        if not agree(outputs, self._targets, self._tolerance).ok:
            if doubts := [doubt for name in held if name in self._targets for doubt in held[name].doubts]:
                return Cause(list(dict.fromkeys(doubts)))
            for leak in self._moved[:_EXPERIMENTS]:
                if effect := self._effect([leak]):
                    return Cause([leak.step], leak, effect)
            return Cause([leak.step for leak in self._moved])
        if len(self._harmless) > 1 and self._effect(self._harmless):
            return Cause([leak.step for leak in self._harmless])
        return None

    def _release(self, step: Step) -> None:
        """Free what the step was the last to read, except the outputs."""
        for ref in step.inputs:
            readers = self._alone.readers.get(ref.key, ())
            if readers and readers[-1].position == step.position and not any(is_port(each.op) for each in readers):
                self._held.pop(ref.key, None)


def twin_steps(larger: RecordedRun, alone: RecordedRun) -> dict[int, Step]:
    """By position in the row's own run, the same step of the larger one.

    Where a loop runs more often in one, its iterations are not the same ones, and only its end has a twin.
    """

    def kind(step: Step) -> tuple[str, bool]:
        return step.op.name, step.entered is None

    theirs, ours = (Counter(map(kind, run.steps)) for run in (larger, alone))
    by_site: dict[Site, Step] = {site(step): step for step in larger.steps}
    twins = ((step, by_site.get(site(step))) for step in alone.steps if theirs[kind(step)] == ours[kind(step)])
    return {step.position: twin for step, twin in twins if twin and len(twin.outputs) == len(step.outputs)}


def _instead(new: Value, old: Value) -> Value:
    return new


def _is_random(step: Step) -> bool:
    return step.kernel is not None and "rng" in (step.kernel.keywords or ())
