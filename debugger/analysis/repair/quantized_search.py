"""The search behind `repair_quantized`.

It measures each quantizer's effect, and from those orders all changes by what they gain for their price. Then it runs
the model with the first few changes of that order, to find how few will do.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from opstep.analysis.progress import Progress
from opstep.analysis.repair.effects import Bench, Effect, Experiment, Job
from opstep.analysis.repair.feed_store import IN_FLIGHT, FeedStore
from opstep.analysis.repair.goals import AIM, Goal, Mark, mean_drop, worst_error
from opstep.analysis.workers import Portable, mapped_on
from opstep.runtime.dialects.onnx.rewriting.deployed import runner
from opstep.runtime.dialects.onnx.rewriting.quantized import Choice
from opstep.runtime.dialects.onnx.rewriting.sites import Change

FIRST_FEEDS, RANKING_FEEDS = 2, 4
"""Every quantizer is measured on the few feeds that are furthest off, and those that matter on more."""
CLOSER_LOOK, FEWEST_LOOKED_AT = 0.3, 16
"""Those that matter are this share of all, and at least so many."""
SLOWDOWN = 0.5
"""Computing in floats costs time rather than bytes. Doing so at every site is priced as this share of the size."""
BOTHER = 0.1
"""Any other change is priced as this share of that, so that a model is not changed for nothing."""
HEALTHY = 0.01
"""With no goal, an error below this is not worth a change."""
WORTH_IT = 2.0
"""With no goal, a hundredth more in price must take this many hundredths off the error."""
_GROWTH = 3
"""Each model that is tried has so many times as many changes as the last, until one meets the goal."""
_SECOND_THOUGHTS = 4
"""So many of the dearest changes are taken back in turn, in case the goal is met without them."""
_CLOSE_ENOUGH = 0.05
"""No model is built and run in order to save less than this share of the changes, or of their price."""
_JOB = 32
"""A worker opens the model once for so many experiments."""


class Move(NamedTuple):
    changes: Choice
    price: float
    harm: float
    """What is expected to be left after this move and all before it."""


@dataclass
class Tried:
    """A model that was run."""

    choice: Choice
    marks: dict[int, Mark] = field(default_factory=dict)
    """By feed."""

    def on(self, indices: Sequence[int]) -> list[Mark]:
        return [self.marks[index] for index in indices if index in self.marks]


class Search:
    def __init__(
        self, bench: Bench, feeds: FeedStore, goal: Goal, executor: Executor | None, models: tuple[Portable, Portable]
    ) -> None:
        self._bench, self._feeds, self._goal, self._executor, self._models = bench, feeds, goal, executor, models
        self.effects: dict[Experiment, Effect] = {}
        self.tried: dict[frozenset[tuple[int, Change]], Tried] = {}
        self.start = self.best = Tried({})
        self.unseen: list[Mark] = []
        """Of the held-out feeds, with the model that was chosen without them."""
        self.used_held_out = False
        self.floor: float | None = None
        """The error with every site in float, where that accounts for most of what the best model has left."""
        self._moves: list[Move] = []
        self._worst: list[int] = []
        self._hardness: dict[int, float] = {}
        """Each feed's latest error, so that a model that will fail does so early."""
        self._size = bench.model.wiring.draft.nbytes

    def run(self, progress: Progress) -> None:
        self._progress, feeds, goal = progress, self._feeds, self._goal
        everything = range(len(feeds))
        self.start = self.best = self._try({}, everything)
        self._rank()
        if goal.is_set:
            self._reach(feeds.searched)
        else:
            self._mend()
        self.unseen = self._try(self.best.choice, everything).on(feeds.held_out)
        if goal.is_set and goal.is_met(self.best.on(feeds.searched)) and not goal.is_met(self.best.on(everything)):
            self.used_held_out = True
            self._reach(everything)
        if not (goal.is_set and goal.is_met(self.best.on(everything))):
            self._find_floor()

    def _find_floor(self) -> None:
        feeds, marks = self._feeds, self.best.marks
        index = max(marks, key=lambda index: marks[index].error)
        if marks[index].error > (HEALTHY if self._goal.tolerance is None else self._goal.tolerance):
            outputs = runner(self._bench.model.draft(self._bench.all_float))(feeds.inputs[index])
            error = self._goal.mark(outputs, feeds.expected[index], feeds.labels[index]).error
            self.floor = error if error >= marks[index].error / 2 else None

    def _rank(self) -> None:
        feeds, sites = self._feeds, self._bench.model.sites
        worst = self._worst = sorted(feeds.searched, key=lambda index: -self.start.marks[index].error)[:RANKING_FEEDS]
        numbers = list(range(len(sites)))
        first, rest = (worst[:FIRST_FEEDS], worst[FIRST_FEEDS:]) if len(numbers) > FEWEST_LOOKED_AT else (worst, [])
        self._measure([(number, None) for number in numbers], first)
        numbers.sort(key=lambda number: -self.effects[number, None].harm)
        numbers = sorted(numbers[: max(FEWEST_LOOKED_AT, round(CLOSER_LOOK * len(numbers)))])
        if rest:
            self._measure([(number, None) for number in numbers], rest, len(first))
        # A range must hold for every feed, so it is taken from all of them.
        samples = self._bench.samples(numbers, (feeds.inputs[index] for index in feeds.searched))
        self._measure([(n, change) for n in numbers for change in sites[n].changes(samples.get(n))], worst)
        self._moves = self._order()

    def _measure(self, experiments: Sequence[Experiment], indices: Sequence[int], earlier: int = 0) -> None:
        """`earlier` is the number of other feeds on which these experiments have been made already."""
        feeds = self._feeds.inputs.first(indices)
        if self._executor is None:
            effects = self._bench.effects(experiments, feeds)
        else:
            jobs = ((start, experiments[start : start + _JOB]) for start in range(0, len(experiments), _JOB))
            results = mapped_on(self._executor, Job(self._models, feeds), jobs, IN_FLIGHT)
            effects = (effect for _, _, found in results for effect in found)
        for count, (experiment, effect) in enumerate(zip(experiments, effects, strict=True), 1):
            share = earlier / (earlier + len(indices))
            self.effects[experiment] = effect.pooled(self.effects[experiment], share) if earlier else effect
            self._progress.advance(f"measuring effect {count:,} of {len(experiments):,}", len(feeds))

    def _price(self, change: Change | None) -> float:
        """As a share of the model's size."""
        if change is None:
            return 0.0
        slowdown = SLOWDOWN / len(self._bench.model.sites)
        return max(change.nbytes, 0) / self._size + slowdown * (1 if change.leaves_integers else BOTHER)

    def _order(self) -> list[Move]:
        """Each move is the one that takes most off the harm for its price. A later one may outdo an earlier."""
        model, floats = self._bench.model, self._bench.all_float
        harms: dict[int, dict[Change | None, float]] = {number: {change: 0.0} for number, change in floats.items()}
        for (number, change), effect in self.effects.items():
            harms[number][change] = effect.harm
        present: dict[int, Change | None] = dict.fromkeys(floats)

        def best_move(number: int) -> tuple[float, int, Change | None, dict[int, Change]] | None:
            options = []
            for change, harm in harms[number].items():
                is_float = change == floats[number]
                if (
                    change is None
                    or change == present[number]
                    or not (is_float or harm < harms[number][present[number]])
                ):
                    continue
                changes = {number: change, **{other: floats[other] for other in model.companions(number) if is_float}}
                gain = sum(harms[n][present[n]] - harms[n][new] for n, new in changes.items())
                price = sum(self._price(new) - self._price(present[n]) for n, new in changes.items())
                options.append((-gain / max(price, 1e-9), number, present[number], changes))
            return min(options, key=lambda option: option[0], default=None)

        queue = sorted(filter(None, map(best_move, floats)), key=lambda option: option[:2])
        moves = [Move({}, 0.0, sum(harms[number][None] for number in floats))]
        while queue:
            _, number, before, changes = heapq.heappop(queue)
            if present[number] == before:
                present.update(changes)
                harm = sum(harms[n][change] for n, change in present.items())
                moves.append(Move(changes, sum(map(self._price, present.values())), harm))
            if following := best_move(number):
                heapq.heappush(queue, following)
        return moves

    def _first(self, count: int) -> Choice:
        return {number: change for move in self._moves[: count + 1] for number, change in move.changes.items()}

    def _mend(self) -> None:
        """Go as far along the order as pays, and keep that if a run bears it out."""
        searched = self._feeds.searched

        def merit(error: float, count: int) -> float:
            return math.log(max(error, HEALTHY)) + WORTH_IT * math.log1p(self._moves[count].price)

        paying = min(range(len(self._moves)), key=lambda count: merit(math.sqrt(self._moves[count].harm), count))
        counts = sorted({0, paying // 4, paying // 2, 3 * paying // 4, paying})
        errors = self._bench.errors(map(self._first, counts), self._feeds.inputs.first(self._worst))
        merits = {count: merit(math.sqrt(error.harm), count) for count, error in zip(counts, errors, strict=True)}
        allowed = max(worst_error(self.start.on(searched)), HEALTHY)
        sound = [
            count for count in counts if worst_error(self._try(self._first(count), searched).on(searched)) <= allowed
        ]
        self.best = self._try(self._first(min(sound, key=merits.__getitem__)), searched)

    def _reach(self, indices: Sequence[int]) -> None:
        """Find the cheapest model that meets the goal on these feeds, or else the one that comes nearest."""
        goal = self._goal
        if goal.is_met(self.start.on(range(len(self._feeds)))):
            return
        first = self._first_count(indices)
        for share in (AIM, 1.0):

            def meets(choice: Choice, share: float = share) -> bool:
                is_last = choice == self._first(len(self._moves))
                tried = self._try(choice, indices, None if is_last else share)
                if len(tried.on(indices)) < len(indices):
                    return False
                is_met = goal.is_met(tried.on(indices), share)
                if is_met or self._is_nearer(tried, indices):
                    self.best = tried
                return is_met

            if (count := _least(lambda count: meets(self._first(count)), first, len(self._moves) - 1)) is not None:
                self.best = self._try(self._first(count), indices)
                dearest = sorted(self.best.choice, key=lambda number: -self._price(self.best.choice[number]))
                for number in dearest[:_SECOND_THOUGHTS]:
                    if self._price(self.best.choice[number]) > _CLOSE_ENOUGH * self._moves[count].price:
                        meets(self._without(self.best.choice, number))
                return

    def _first_count(self, indices: Sequence[int]) -> int:
        """The count of moves to try first. It passes over those that the effects show to be far too few."""
        tolerance, error, count = self._goal.tolerance, worst_error(self.start.on(indices)), 1
        if tolerance is not None and error:
            allowed = self._moves[0].harm * (AIM * tolerance / error) ** 2
            expected = sum(move.harm > allowed for move in self._moves)
            while count * _GROWTH**2 <= expected:
                count *= _GROWTH
        return count

    def _without(self, choice: Choice, number: int) -> Choice:
        """With that site's change taken back to its previous one, unless another site's change needs it."""
        model = self._bench.model
        if any(number in model.companions(other) for other, change in choice.items() if change.kind == "float"):
            return choice
        made = [move.changes[number] for move in self._moves if number in move.changes]
        earlier = made[: made.index(choice[number])]
        rest = {other: change for other, change in choice.items() if other != number}
        return {**rest, number: earlier[-1]} if earlier else rest

    def _is_nearer(self, tried: Tried, indices: Sequence[int]) -> bool:
        """Whether this is the best to offer so far, while none meets the goal."""
        new, old = tried.on(indices), self.best.on(indices)
        if self._goal.is_met(old):
            return False
        return (mean_drop(new), worst_error(new)) < (mean_drop(old), worst_error(old))

    def _try(self, choice: Choice, indices: Sequence[int], share: float | None = None) -> Tried:
        """With `share`, it gives up at the first feed that is beyond that share of the tolerance."""
        feeds, tried = self._feeds, self.tried.setdefault(frozenset(choice.items()), Tried(choice))
        if new := [index for index in indices if index not in tried.marks]:
            # Fused integer kernels round, and on some processors saturate, otherwise than the ops that they replace.
            run = runner(self._bench.model.draft(choice))
            for index in sorted(new, key=lambda index: -self._hardness.get(index, 0)):
                outputs = run(feeds.inputs[index])
                tried.marks[index] = self._goal.mark(outputs, feeds.expected[index], feeds.labels[index])
                self._progress.advance(f"trying {len(choice):,} changes")
                self._hardness[index] = tried.marks[index].error
                if share is not None and not self._goal.is_near(tried.marks[index], share):
                    break
        return tried


def _least(holds: Callable[[int], bool], first: int, most: int) -> int | None:
    """A small count from 1 to `most` for which something holds, and for one that is a little less does not."""
    low, high = 0, min(first, most)
    while not holds(high):
        if high == most:
            return None
        low, high = high, min(high * _GROWTH, most)
    while high - low > max(_CLOSE_ENOUGH * high, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
