"""The rows of a comparison: each op's verdict and effect, and which row, if any, explains the outputs' difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opstep.analysis.compare import effects
from opstep.analysis.compare.effects import Effects, cancelling
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.narrowing import Narrower
from opstep.analysis.compare.outputs import Target
from opstep.analysis.compare.quantized import Quantizers
from opstep.analysis.compare.result import Row
from opstep.analysis.compare.steps import meaning
from opstep.analysis.compare.verdicts import Judge, Verdict
from opstep.analysis.progress import Progress
from opstep.runtime.execution.state import Step
from opstep.runtime.ir.program import Op, ops_by_name

_SEVERITY: dict[Verdict, int] = {"same": 0, "rounding": 1, "precision": 2, "differs": 3}
_ITERATIONS = 4
"""In a long loop, so many of the worst iterations decide an op's verdict."""
_TIED = 0.99
"""Effects within this share of the largest are the same harm, passed on."""
_LEAST_SHARE = 0.01
"""The ops that differ must account for this share of the error, or its cause lies elsewhere."""
_QUANTIZING = 0.1
"""A product in 8 bits is off by a few percent. So much is no fault of the float op that it is compared with."""
_PEERS = 4
"""If more ops' rounding than this does half as much harm as the worst, it is the model that amplifies rounding."""
_SHRUNK, _SHRINK_SLACK = 1 / 64, 16
"""With this share of an op's error, its effect must shrink to the same share, give or take that factor."""


@dataclass(eq=False)
class Entry:
    """A row, with the pairs of its op, worst first."""

    row: Row
    pairs: list[Pair]
    steps: list[Step]

    @property
    def quantizes(self) -> bool:
        return any(meaning(step).family == "quantize" for step in self.steps)


class Ranking:
    """`judge` and `measure` may be interrupted at any point. The rest computes nothing."""

    def __init__(self, guided: GuidedRun, narrower: Narrower, progress: Progress) -> None:
        self._guided, self._narrower, self._progress = guided, narrower, progress
        self._judge = Judge(guided)
        self._entries: list[Entry] = []
        self._joint: float | None = None
        """The effect of all the ops that differ, where none has any alone."""
        self._loses_digits = False
        """The first row's op is sound, but its rounding alone puts the outputs out of tolerance."""
        self.reference_quantizes = bool(guided.rounded_items)
        """Some of the error is the reference's own, since it quantizes where the session does not."""
        self.complete = False
        """No op whose effect is unmeasured could have the largest."""

    def judge(self, quantizers: Quantizers) -> None:
        """Make the rows."""
        by_op: dict[tuple[str, str], list[Pair]] = {}
        for pair in sorted([*self._guided.pairs.values(), *self._guided.extras], key=lambda pair: pair.ref.key):
            by_op.setdefault((pair.step.op.name, pair.kind), []).append(pair)
        after_a_fault = False
        for pairs in by_op.values():
            self._progress.advance(f"judging {pairs[0].step.op}")
            is_quantizer = pairs[0].kind == "quantizer"
            for pair in pairs if after_a_fault and is_quantizer else ():
                quantizers.excuse(pair)
            entry = self._entry(pairs)
            after_a_fault |= entry.row.verdict == "differs" and not is_quantizer
            if entry.row.verdict == "differs" or not all(pair.minor for pair in pairs):
                self._entries.append(entry)

    def measure(self, meter: Effects, failing: Sequence[Target], tolerance: float) -> None:
        verdicts = ("differs", "precision") if meter.reruns_reference else ("differs",)
        if failing:
            self._dismiss_what_cancels()
        measured = [entry for entry in self.ranked() if entry.row.verdict in verdicts and entry.row.effect is None]
        differing = [entry for entry in measured if entry.row.verdict == "differs"]
        quantizers = sum(entry.quantizes for entry in differing)

        def found(index: int, effect: float | None) -> None:
            measured[index].row.effect = effect
            self._progress.advance(f"the effect of {measured[index].row.op}")

        singles = effects.ONE_BY_ONE + min(quantizers, effects.QUANTIZERS_ONE_BY_ONE)
        finished = meter.search([entry.pairs for entry in measured], singles, found)
        if measured and (top := self.ranked()[0]).row.verdict == "precision":
            self._loses_digits = self._is_worst_by_far(meter, top, measured, failing, tolerance)
        if len(differing) > 1 and not self.blamed(failing, tolerance):
            self._joint = meter.of([pair for entry in differing for pair in entry.pairs])
        self.complete = finished or self._loses_digits or all(entry.row.effect is not None for entry in differing)

    def ranked(self) -> list[Entry]:
        def key(entry: Entry) -> tuple[float, int, float]:
            row = entry.row
            return -(row.effect or 0), -_SEVERITY[row.verdict], -(row.introduced or 0)

        entries = sorted(self._entries, key=key)
        # Where several ops do the same harm, the later ones only repeat the first.
        if entries and (top := entries[0].row.effect):
            tied = sum((entry.row.effect or 0) >= _TIED * top for entry in entries)
            entries[:tied] = sorted(entries[:tied], key=lambda entry: entry.row.position)
        return entries

    def blamed(self, failing: Sequence[Target], tolerance: float) -> Entry | None:
        """The row that does most to make these outputs differ. With none of them, the session fails."""
        entries = self.ranked()
        if self._loses_digits:
            return entries[0]
        differing = [entry for entry in entries if entry.row.verdict == "differs"]
        total = max(sum(entry.row.effect or 0 for entry in differing), self._joint or 0)
        if differing and total > _enough(failing, tolerance):
            return differing[0]
        # An effect is unknown if the session fails, or if the reference's value does not fit the session's type.
        unknown = [e for e in differing if e.row.effect is None and (not failing or e.row.introduced == math.inf)]
        return min(unknown, key=lambda entry: entry.row.position, default=None)

    def own(self, step: Step) -> Op:
        """The op as the program has it, though it may have run with edits."""
        return ops_by_name(self._guided.run.program).get(step.op.name, step.op)

    def _entry(self, pairs: list[Pair]) -> Entry:
        pairs = sorted(pairs, key=lambda pair: (-(pair.introduced or 0), -pair.error))
        verdicts = [self._judge.verdict(pair) for pair in pairs[:_ITERATIONS]]
        verdict = max(verdicts, key=_SEVERITY.__getitem__)
        pairs.insert(0, pair := pairs.pop(verdicts.index(verdict)))
        is_slight = verdict == "differs" and (pair.introduced or 0) <= _QUANTIZING
        if is_slight and self._narrower.is_quantized_there(pair):
            verdict, self.reference_quantizes = "precision", True
        steps = self._narrower.steps_of(pair)
        named = self._narrower.principal(pair, steps) if verdict == "differs" or pair.kind != "op" else pair.step
        row = Row(
            op=self.own(named),
            ops=tuple(dict.fromkeys(map(self.own, steps))),
            variable=pair.ref.name,
            reference=pair.item.name,
            matched_by=pair.how,
            position=pair.step.position + 1,
            error=pair.error,
            introduced=pair.introduced,
            inherited=pair.inherited,
            verdict=verdict,
        )
        return Entry(row, [pair for pair in pairs if pair.introduced] or pairs, steps)

    def _dismiss_what_cancels(self) -> None:
        """Each of two differences that undo each other would do great harm alone, and together they do none."""
        differing = [entry for entry in self._entries if entry.row.verdict == "differs" and not entry.quantizes]
        by_pair = {entry.pairs[0]: entry for entry in differing if len(entry.pairs) == 1}
        for pair, entry in by_pair.items() if len(by_pair) > 1 else ():
            if entry.row.effect is None and pair.kind == "op" and (others := cancelling(self._guided, pair)):
                for each in (by_pair[other] for other in (pair, *others) if other in by_pair):
                    each.row.effect = 0.0

    def _is_worst_by_far(
        self, meter: Effects, top: Entry, measured: Sequence[Entry], failing: Sequence[Target], tolerance: float
    ) -> bool:
        """Whether one sound op's rounding is what breaks the tolerance, rather than a model that amplifies any."""
        effect = top.row.effect or 0
        if effect <= 2 * _enough(failing, tolerance):
            return False
        peers = [entry for entry in measured if (entry.row.effect or 0) > effect / 2]
        others = [pair for entry in measured if entry not in peers for pair in entry.pairs]
        if effect == math.inf:
            return True
        if len(peers) > _PEERS or (others and (meter.of(others) or 0) >= effect):
            return False
        # Any last digit may tip a quantizer or a tie over. Less of that error then does the same harm, or none.
        share = (meter.of(top.pairs, _SHRUNK) or 0) / effect
        return _SHRUNK / _SHRINK_SLACK <= share <= _SHRUNK * _SHRINK_SLACK


def _enough(failing: Sequence[Target], tolerance: float) -> float:
    """The effect from which ops account for these outputs' difference. Any does, for integers."""
    if not failing:
        return tolerance
    if any(target.difference.kind == "exact" for target in failing):
        return 0.0
    error = max(target.difference.error for target in failing)
    return max(tolerance, min(error, 1) * _LEAST_SHARE) / 2
