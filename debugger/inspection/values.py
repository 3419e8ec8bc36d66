"""The variables of each scope, and what they hold."""

from collections.abc import Iterable
from itertools import filterfalse

from opstep.control.scope import ROOT, ref_at_depth
from opstep.control.stepper import Stepper
from opstep.inspection.binding import Binding
from opstep.inspection.frames import Frames
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block
from opstep.runtime.values.ref import Ref

WEIGHTS = ROOT
"""The depth of the scope that holds the main block's weights. The open blocks follow, from 0."""


class Values:
    def __init__(self, stepper: Stepper, frames: Frames) -> None:
        self._stepper, self._frames = stepper, frames

    def names(self, depth: int) -> list[str]:
        """A scope's own variables: the last written first, and the unwritten last."""
        frame = self._stepper.frames[max(depth, 0)]
        written, weights = frame.refs, frame.block.weights
        if depth == WEIGHTS:
            return list(weights)
        unwritten = filterfalse(weights.__contains__, filterfalse(written.__contains__, frame.block.variables))
        return [*filter(None, reversed(written)), *unwritten, *(weights if depth else ())]

    def in_scope(self, name: str, depth: int | None = None) -> Binding | None:
        """What a name means in a scope, by default the innermost."""
        return self._bound(ref_at_depth(self._stepper, name, depth))

    def in_block(self, block: Block, name: str) -> Binding | None:
        """The value of one of a block's own variables. A block of which no run is seen has only its weights."""
        frame, around = self._frames.of_block(block), self._stepper.frames
        if frame in around:
            return self.in_scope(name, around.index(frame))
        if frame is not None and name in frame.refs:
            return self._bound(frame.refs[name])
        weight = plan_of(block).weights.get(name)
        return self._bound(weight and self._stepper.state.weights.get(weight, weight))

    def written_in(self, block: Block, names: Iterable[str]) -> list[Binding | None]:
        """Quicker than `in_block` for many names, but it knows only what this run of the block has written."""
        frame = self._frames.of_block(block)
        return list(map(self._bound, map((frame.refs if frame else {}).get, names)))

    def can_set(self, name: str, binding: Binding) -> bool:
        """Whether `Session.set` of this name would replace this very value."""
        program = self._stepper.program
        if name in program.block.inputs and self.in_scope(program.feeds[program.block.inputs.index(name)].name):
            return False
        return self.in_scope(name) == binding

    def _bound(self, ref: Ref | None) -> Binding | None:
        return None if ref is None else Binding(self._stepper, ref)
