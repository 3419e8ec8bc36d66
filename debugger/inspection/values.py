"""The variables of each scope, their values, and what has been measured about those."""

from itertools import filterfalse

from opstep.control.scope import ROOT, ref_at_depth
from opstep.inspection.blocks import BlockInspector
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Block
from opstep.runtime.primitives import statistics
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor, Value, tensors_in


class ValueInspector(BlockInspector):
    def names(self, depth: int) -> list[str]:
        """A scope's own variables: the last written first, and the unwritten last. `depth` is a frame's or `ROOT`."""
        frame = self.frames[max(depth, 0)]
        written, weights = frame.refs, frame.block.weights
        if depth == ROOT:
            return list(weights)
        unwritten = filterfalse(weights.__contains__, filterfalse(written.__contains__, frame.block.variables))
        return [*filter(None, reversed(written)), *unwritten, *(weights if depth else ())]

    def ref_in(self, block: Block, name: str) -> Ref | None:
        """The value of one of a block's own variables. A block that is not open has only its weights."""
        frame, frames = self.frame_of(block), self.frames
        if frame in frames:
            return self.ref(name, frames.index(frame))
        return (frame and frame.refs.get(name)) or plan_of(block).weights.get(name)

    def can_set(self, name: str, ref: Ref) -> bool:
        """Whether `Session.set` of this name would replace this very value."""
        program = self._stepper.program
        if name in program.block.inputs and self.ref(program.feeds[program.block.inputs.index(name)].name):
            return False
        return self.ref(name) is ref

    def is_edit(self, ref: Ref) -> bool:
        return any(edit.after is ref for edit in self.edits)

    def ref(self, name: str, depth: int | None = None) -> Ref | None:
        """What a name means in a frame, by default the innermost: dtype, shape, place, bytes and writing step."""
        return ref_at_depth(self._stepper, name, depth)

    def is_kept(self, ref: Ref) -> bool:
        """Whether `value` needs no recomputing."""
        return self._stepper.recaller.is_kept(ref)

    def value(self, ref: Ref) -> Value:
        return self._stepper.recaller.value(ref)

    def statistics(self, ref: Ref) -> statistics.Statistics | None:
        """Computed once for each value. None for a value that is no tensor."""
        known: statistics.Statistics | None = ref.known("statistics")
        if known is None and ref.shape is not None and isinstance(tensor := self.value(ref), Tensor):
            return ref.remember("statistics", statistics.statistics(tensor))
        return known

    def is_finite(self, ref: Ref) -> bool | None:
        """None for a value that was evicted before anyone looked."""
        known: bool | None = ref.known("finite")
        if known is None and self.is_kept(ref):
            return ref.remember("finite", all(map(statistics.all_finite, tensors_in(self.value(ref)))))
        return known
