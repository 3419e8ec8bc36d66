"""Which ops the breakpoints are on."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opstep.control.breakpoints import Breakpoint, BreakRule
from opstep.control.stepper import Stepper
from opstep.inspection.links import Indices
from opstep.runtime.ir.program import Block, Op


class Coverage(NamedTuple):
    breakpoint: Breakpoint
    ops: Indices
    """The indices in a block of the ops that it selects."""


class Breakpoints:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def enabled(self) -> list[Breakpoint]:
        return [rule.handle for rule in self._stepper.breakpoints if rule.enabled]

    def unconditional(self) -> list[Breakpoint]:
        """The enabled ones that have neither a predicate nor a hit count, and so stop at every op that they select."""
        rules = self._stepper.breakpoints
        return [rule.handle for rule in rules if rule.enabled and rule.when is None and rule.hit is None]

    def on(self, op: Op) -> list[Breakpoint]:
        return [rule.handle for rule in self._stepper.breakpoints if rule.selects(op)]

    def in_block(self, block: Block) -> list[Coverage]:
        """Each breakpoint passes over the block's ops once."""
        known: WeakKeyDictionary[BreakRule, Indices] = vars(block).setdefault("selected", WeakKeyDictionary())
        for rule in self._stepper.breakpoints:
            if rule not in known:
                known[rule] = np.array([index for index, op in enumerate(block.ops) if rule.selects(op)], np.intp)
        return [Coverage(rule.handle, known[rule]) for rule in self._stepper.breakpoints]
