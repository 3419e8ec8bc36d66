"""Seeing through the quantizers of a reference whose session has none.

Their errors are not the session's. So in the guided run its ops get the reference's rounded weights and dequantized
values, on which they equal their counterparts exactly.
"""

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.quantized import Quantizers
from opstep.analysis.compare.reference import Item, Reference, items_of
from opstep.analysis.compare.steps import data_of, meaning
from opstep.analysis.compare.weights import Weights
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value


class TheirQuantizers:
    def __init__(self, guided: GuidedRun, reference: Reference, other: RecordedRun) -> None:
        self._guided = guided
        our_weights = Weights(Reference(list(items_of(guided.run).values()), True))
        self._quantizers = Quantizers(GuidedRun(other), our_weights, pass_over=False)
        by_ref = {item.ref: item for item in reference.items}
        for item in reference.items:
            step = item.step
            if step in self._quantizers.trips and (source := by_ref.get(data_of(self._quantizers.trips[step]))):
                guided.rounded_items[source] = item
            elif step and item.stored and meaning(step).dequantizes and (found := our_weights.original(other, step)):
                (_, tensor), layout = found
                guided.rounded_weights[id(tensor)] = layout.undo(item.load(), tensor)

    def bridge(self, pair: Pair) -> None:
        """Give the readers of a paired value what the reference's quantizer made of its counterpart."""
        if (rounded := self._guided.rounded_items.get(pair.item)) is None:
            return
        gap = Pair(pair.step, pair.ref, rounded, "structure", pair.layout, "gap")
        for reader in self._guided.run.readers.get(pair.ref.key, ()):
            if not self._may_be_replaced(reader, rounded):
                self._guided.gaps[reader.position, pair.ref.key] = gap

    def replaced(self, step: Step, ref: Ref, value: Value) -> Pair | None:
        """The pair for a ReLU or a clip whose work the reference leaves to a quantizer."""
        source = self._guided.pairs.get(data_of(step).key) if step.inputs else None
        rounded = self._guided.rounded_items.get(source.item) if source else None
        if source is None or rounded is None or rounded.step is None or not self._may_be_replaced(step, rounded):
            return None
        theirs = rounded.load()
        if distance(self._quantizers.round_trip(rounded.step, source.layout.undo(value, theirs)), theirs):
            return None
        pair = Pair(step, ref, rounded, "structure", source.layout)
        self._guided.measure(pair, [pair.theirs()])
        return pair

    def _may_be_replaced(self, step: Step, rounded: Item) -> bool:
        """Whether a step is an activation for which the reference has no op."""
        computed = [ref for ref in step.inputs if ref.name and not self._guided.is_constant(ref)]
        is_activation = meaning(step).elementwise and len(computed) == 1
        return is_activation and all(reader.kind != step.op.type for reader in rounded.readers)
