"""Seeing through the quantizers of a session whose reference has none.

A quantize op and the dequantize op after it stand for nothing in the reference, so both their ends have the same
counterpart. A weight's dequantize op has the original weight as its counterpart. The ops between them then run on the
reference's own numbers and equal their counterparts exactly, and each quantizer gets a pair with its own error.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from opstep.analysis.compare.distance import distance
from opstep.analysis.compare.guided import GuidedRun, Pair, in_place_of
from opstep.analysis.compare.layouts import AS_IS, Layout
from opstep.analysis.compare.reference import Item, recorded
from opstep.analysis.compare.steps import data_of, meaning
from opstep.analysis.compare.weights import Weights, stems
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError
from opstep.runtime.execution.executor import repeat
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import INTS, limits
from opstep.runtime.values.tensor import Tensor, Value, wrap

_MISLED = 2
"""A quantizer that is so many times as far off on the reference's input as on its own was calibrated on its own."""


def round_trips(run: RecordedRun) -> dict[Step, Step]:
    """By each dequantize step that undoes a quantize step, that one. Nothing else may read the integers between."""
    found = {}
    for step in run.steps:
        if len(step.outputs) == 1 and meaning(step).quantizes:
            readers = run.readers.get(step.outputs[0].key, [])
            if all(meaning(reader).dequantizes and data_of(reader) is step.outputs[0] for reader in readers):
                found.update(dict.fromkeys(readers, step))
    return found


class Quantizers:
    def __init__(self, guided: GuidedRun, weights: Weights, *, pass_over: bool) -> None:
        """With `pass_over`, a round trip does nothing in the guided run even if its input has no counterpart."""
        self._guided, self._run, self._weights = guided, guided.run, weights
        self.trips = round_trips(guided.run)
        if pass_over:
            guided.transparent.update(dict.fromkeys(self.trips, False))
            guided.transparent.update({step: self._starts_at_zero(step) for step in self.trips.values()})

    def pair(self, step: Step) -> Pair | None:
        """The pair for a dequantize step, if it restores a weight of the reference or a value with a counterpart."""
        ref = step.outputs[0]
        if step in self.trips:
            if (source := self._guided.pairs.get(data_of(self.trips[step]).key)) is None:
                return None
            item = self._after_activation(step, source)
            pair = Pair(step, ref, item, "name" if item.name in stems(ref.name) else "structure", source.layout)
            pair.result = lambda: self.round_trip(step, source.theirs())
            # The quantizer gave the activation's name to its input. A row with that name would mislead.
            source.minor |= source.ref.name == item.name != source.item.name
        elif ref.key in self._guided.stored and (found := self._weights.original(self._run, step)):
            (name, tensor), layout = found
            pair = Pair(step, ref, recorded(name, tensor, -1), "name" if name in stems(ref.name) else "value", layout)
            pair.result = partial(self._run.value, ref)
        else:
            return None
        return self._measured(pair)

    def pair_the_rest(self) -> None:
        """A round trip inside a fused stretch is measured against its own input, as the guided run has that."""
        for step, quantize in self.trips.items():
            ref, pair = step.outputs[0], self._guided.pairs.get(step.outputs[0].key)
            if step in self._guided.transparent and not (pair and pair.kind == "quantizer"):
                source = data_of(quantize)
                item = Item(source.name, ref.dtype, ref.shape, -1, partial(self._passed_on, step))
                extra = Pair(step, ref, item, "structure", AS_IS)
                extra.result = partial(self._quantized_input, step)
                self._guided.extras.append(self._measured(extra))

    def excuse(self, pair: Pair) -> None:
        """For a quantizer that was calibrated on the values after a fault, count only what it does to those."""
        if pair.step not in self.trips or not pair.introduced:
            return
        source = data_of(self.trips[pair.step])
        given, theirs = self._run.value(source), pair.theirs()
        if not (isinstance(given, Tensor) and isinstance(theirs, Tensor) and given.shape == theirs.shape):
            pair.introduced = None
            return
        meant, right = given.numpy(), theirs.numpy()
        if distance(self._guided.value(source), theirs):
            meant = np.clip(meant, right.min(), right.max())
        own = distance(self._run.value(pair.ref), wrap(meant))
        if own * _MISLED < pair.introduced:
            noise = np.asarray(self._run.value(pair.ref)) - meant
            scaled = noise * (own * np.linalg.norm(right) / (np.linalg.norm(noise) or 1))
            pair.introduced, pair.result = own, partial(wrap, right + scaled.astype(right.dtype))

    def round_trip(self, step: Step, value: Value) -> Value:
        """What a dequantize step and its quantize step make of a value. None if they cannot take it."""
        try:
            value = in_place_of(self._run.value(data_of(self.trips[step])), value)
            for each in (self.trips[step], step):
                value = repeat(each, [value if r is data_of(each) else self._run.value(r) for r in each.inputs])[0]
        except (OpError, OverflowError):
            return None
        return value

    def _passed_on(self, step: Step) -> Value:
        return (self._guided.outputs(step) or [None])[0]

    def _quantized_input(self, step: Step) -> Value:
        return self.round_trip(step, self._passed_on(step))

    def _measured(self, pair: Pair) -> Pair:
        pair.kind = "quantizer"
        result = self._guided.result(pair)
        self._guided.measure(pair, None if result is None else [result])
        return pair

    def _after_activation(self, step: Step, source: Pair) -> Item:
        """A quantizer takes the place of a ReLU or a clip after its input, if its range does the same."""
        item, layout = source.item, source.layout
        for reader in item.readers:
            if reader.shape == item.shape and _is_clamped(reader.load(), item.load()):
                named = reader.name in stems(step.outputs[0].name)
                if (named or distance(reader.load(), item.load())) and self._alike(step, layout, reader, item):
                    return reader
        return item

    def _alike(self, step: Step, layout: Layout, a: Item, b: Item) -> bool:
        return not distance(*(self.round_trip(step, layout.apply(item.load())) for item in (a, b)))

    def _starts_at_zero(self, step: Step) -> bool:
        dtype = step.outputs[0].dtype
        zero = meaning(step).operands(step.op, [self._run.value(ref) for ref in step.inputs]).array("zero_point")
        return dtype in INTS and bool(np.all((0 if zero is None else zero) == limits(dtype).min))


def _is_clamped(value: Value, source: Value) -> bool:
    if not (isinstance(value, Tensor) and isinstance(source, Tensor) and value.size and value.dtype == source.dtype):
        return False
    array = value.numpy()
    return np.array_equal(np.clip(source.numpy(), array.min(), array.max()), array)
