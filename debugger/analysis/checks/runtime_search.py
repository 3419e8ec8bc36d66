"""Finding the smallest piece of a model that another runtime still gets wrong, in a few builds for each halving."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from opstep.analysis.checks.runtime_pieces import Bench, Trial
from opstep.analysis.extract.cutting import RanOp, runs_of
from opstep.runtime.ir.program import Block
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

KEEPS = 0.25
"""A smaller piece holds the fault if it has this share of the larger one's effect. Equal halves have 0.5 or more."""
EXPLAINS = 0.1
"""If one half gives the larger piece's output to within this share of the effect, the other half is not built."""
LARGEST_GROUP = 16
"""In a piece of at most so many ops, each is left out in turn. Runtimes seldom fuse more."""

Ops: TypeAlias = Sequence[RanOp]


class Search:
    """At every moment `found` is the smallest piece that is known to be wrong, so an interrupt loses nothing."""

    def __init__(self, bench: Bench, output: Value, effect: float) -> None:
        self._bench, self._output, self._effect = bench, output, effect
        self.found: Trial | None = None
        self.others: list[Trial] = []
        """Pieces apart from that one which are wrong too."""
        self.is_smallest = False
        """Whether the runtime has run the piece without each of its ops, and was right each time."""
        self._block = bench.trace.program.block
        self._ops: Ops = []
        self._preparers: Ops = []
        """The ops that only prepare constants. They go with every piece that reads their results."""

    def run(self) -> None:
        (run,) = runs_of(self._bench.trace, self._block.ops).values()
        ops: Ops = self._bench.ops_of(self._block, run)
        if self._bench.has_symbolic_sizes():
            # Fixed shapes make the smaller pieces, and the ones that most runtimes take. But they may hide the fault.
            fixed = self._bench.try_piece(self._block, ops)
            if fixed is not None and fixed.effect < KEEPS * self._effect:
                self._bench.keep_sizes_symbolic()
        while ops:
            self._narrow_block(ops)
            ops = self._enter_block()

    def _narrow_block(self, ops: Ops) -> None:
        self._preparers = [ran for ran in ops if self._bench.prepares(ran)]
        self._ops = [ran for ran in ops if not self._bench.prepares(ran)]
        self._narrow()
        if self.found is None and not self._holds_fault(self._ops or ops, self._effect):
            return
        assert self.found is not None
        self._ops, self._preparers = self.found.ops, []
        self._narrow()
        self._leave_out_each()

    def _narrow(self) -> None:
        while len(self._ops) > 1 and (self._halve() or self._trim() or self._leave_out_bystanders()):
            pass

    def _halve(self) -> bool:
        ops = self._ops
        for cut in _cuts(0, len(ops)):
            first = self._try(ops[:cut])
            if first is not None and self._explains(first):
                return self._accept(ops[:cut], first)
            second = self._try(ops[cut:])
            halves = [(trial, part) for trial, part in ((first, ops[:cut]), (second, ops[cut:])) if trial is not None]
            halves.sort(key=lambda half: -half[0].effect)
            if halves and halves[0][0].effect >= KEEPS * self._effect:
                self.others += [trial for trial, _ in halves[1:] if not trial.agreement.ok]
                return self._accept(halves[0][1], halves[0][0])
            if len(halves) == 2:  # The fault needs ops on both sides of the cut.
                break
        return False

    def _explains(self, trial: Trial) -> bool:
        if self._effect == math.inf:
            return trial.effect == math.inf
        return self._bench.distance(trial.output, self._output) <= EXPLAINS * self._effect

    def _trim(self) -> bool:
        """Drop as many ops from the end as can go, and then from the start."""
        count, effect = len(self._ops), self._effect
        self._shorten(lambda ops, length: ops[:length], effect)
        self._shorten(lambda ops, length: ops[-length:], effect)
        return len(self._ops) < count

    def _shorten(self, take: Callable[[Ops, int], Ops], effect: float) -> None:
        ops = self._ops
        too_short, enough = 0, len(ops)
        while enough - too_short > 1:
            lengths = list(_cuts(too_short, enough))
            length = next((length for length in lengths if self._try(take(ops, length))), lengths[0])
            if self._holds_fault(take(ops, length), effect):
                enough = length
            else:
                too_short = length

    def _leave_out_bystanders(self) -> bool:
        """Ops of other branches run between those of a fused group."""
        before = _linked(self._ops[::-1], lambda ran: ran.reads, lambda ran: ran.writes)[::-1]
        after = _linked(self._ops, lambda ran: ran.writes, lambda ran: ran.reads)
        between = [ran for ran in before if ran in after] or [self._ops[0], self._ops[-1]]
        smaller = [ops for ops in (between, before) if len(ops) < len(self._ops)]
        return any(self._holds_fault(ops, self._effect) for ops in smaller)

    def _leave_out_each(self) -> None:
        if len(self._ops) > LARGEST_GROUP:
            return
        effect, refused = self._effect, False
        for left_out in list(self._ops):
            if rest := [ran for ran in self._ops if ran is not left_out]:
                refused |= self._try(rest) is None
                self._holds_fault(rest, effect)
        self.is_smallest = len(self._ops) == 1 or not refused

    def _enter_block(self) -> Ops:
        """If the piece is one branch or loop: the ops of its first or last pass, if the runtime gets those wrong."""
        if self.found is None or len(self._ops) > 1 or (outer := self._ops[0]).end is None:
            return []
        for block in outer.op.blocks.values():
            runs = runs_of(self._bench.trace, block.ops).values()
            inside = [run for run in runs if outer.start < min(run.starts.values()) < outer.end.position]
            for run in inside[:1] + inside[1:][-1:]:
                if ops := self._wrong_pass(block, self._bench.ops_of(block, run)):
                    return ops
        return []

    def _wrong_pass(self, block: Block, ops: Ops) -> Ops:
        trial = self._bench.try_piece(block, ops)
        if trial is None or trial.agreement.ok or not trial.effect:
            return []
        self._block = block
        self._accept(ops, trial)
        return ops

    def _holds_fault(self, ops: Ops, effect: float) -> bool:
        """Try a piece, and go on from it if it has enough of `effect`."""
        trial = self._try(ops)
        return trial is not None and trial.effect >= KEEPS * effect and self._accept(ops, trial)

    def _accept(self, ops: Ops, trial: Trial) -> bool:
        self._ops, self.found, self.is_smallest = ops, trial, False
        self._output, self._effect = trial.output, trial.effect
        return True

    def _try(self, ops: Ops) -> Trial | None:
        needed = {ref.key for ran in ops for ref in ran.reads}
        piece = set(ops)
        for ran in reversed(self._preparers):
            if any(ref.key in needed for ref in ran.writes):
                piece.add(ran)
                needed.update(ref.key for ref in ran.reads)
        return self._bench.try_piece(self._block, sorted(piece, key=lambda ran: ran.start))


def _cuts(low: int, high: int) -> Iterator[int]:
    """The middle, then a few other places between the two, for when the runtime refuses a piece."""
    middle, third = (low + high) // 2, (high - low) // 3
    places = (middle, middle + 1, middle - 1, low + third, high - third)
    return (place for place in dict.fromkeys(places) if low < place < high)


def _linked(ops: Ops, onward: Callable[[RanOp], Sequence[Ref]], back: Callable[[RanOp], Sequence[Ref]]) -> list[RanOp]:
    """The first op, and the later ones that it reaches through values."""
    linked, keys = [ops[0]], {ref.key for ref in onward(ops[0])}
    for ran in ops[1:]:
        if any(ref.key >= 0 and ref.key in keys for ref in back(ran)):
            linked.append(ran)
            keys.update(ref.key for ref in onward(ran))
    return linked
