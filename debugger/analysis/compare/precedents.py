"""The ops that are known to be right, since they help to compute a value that equals its counterpart.

Models repeat their layers, so a wrong op often has a right one to be held against.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property

from opstep.analysis.compare.guided import GuidedRun, Pair
from opstep.analysis.compare.matching import allowance
from opstep.analysis.compare.steps import SETTING, is_data, is_weight, meaning
from opstep.runtime.execution.state import Step
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Tensor

_OFFERED = 12
"""How many different right ops are offered for one place."""


class Precedents:
    def __init__(self, guided: GuidedRun) -> None:
        self._guided, self._run = guided, guided.run

    def clears(self, step: Step) -> bool:
        """Whether an op with the same type, settings and kinds of input is right somewhere."""
        return self._signature(step) in self._right

    def in_place_of(self, step: Step) -> list[Step]:
        """Right ops that differ from a step, but have its type or stand between ops of the same types."""

        def likeness(other: Step) -> int:
            return sum(describe(other) == describe(step) for describe in (_type, self._before, self._after))

        alike = (other for other in self._right.values() if self._pattern(other) == self._pattern(step))
        different = {self._settings(other): other for other in sorted(alike, key=likeness) if likeness(other)}
        different.pop(self._settings(step), None)
        return sorted(different.values(), key=likeness, reverse=True)[:_OFFERED]

    def after(self, ref: Ref) -> list[Step]:
        """Right ops of one operand that elsewhere follow an op of the type that wrote this value."""
        kind = self.producer(ref).op.type
        lone = (other for other in self._right.values() if "weight" not in self._pattern(other))
        following = (other for other in lone if self._before(other) == (kind,))
        return list({self._settings(other): other for other in following}.values())[:_OFFERED]

    def producer(self, ref: Ref) -> Step:
        """The step that wrote a value, or that wrote it before it was quantized and dequantized."""
        step = self._run.writer(ref)
        while step in self._guided.transparent and step.inputs[0].key >= 0:
            step = self._run.writer(step.inputs[0])
        return step

    def consumers(self, ref: Ref) -> Iterator[Step]:
        for reader in self._run.readers.get(ref.key, ()):
            if reader in self._guided.transparent:
                yield from self.consumers(reader.outputs[0])
            elif not meaning(reader).measures:
                yield reader

    @cached_property
    def right_pairs(self) -> list[Pair]:
        return [pair for pair in self._guided.pairs.values() if _is_right(pair) and not is_loose(pair)]

    @cached_property
    def _right(self) -> dict[Hashable, Step]:
        """By signature."""
        pairs = self._guided.pairs
        steps = self._behind([pair.step for pair in self.right_pairs], lambda ref: ref.key not in pairs)
        # The ops that move data are right if the reference's own layout comes of it in the end.
        plain = [pair.step for pair in self.right_pairs if pair.layout.plain]
        steps += self._behind(plain, lambda ref: ref.key not in pairs or not pairs[ref.key].layout.plain)
        computing = (step for step in steps if step not in self._guided.transparent and step.opener is None)
        return {self._signature(step): step for step in computing}

    def _behind(self, steps: list[Step], follow: Callable[[Ref], bool]) -> list[Step]:
        """It stops at an op that reads only a shape, which says nothing of the numbers behind it."""

        def is_shape(ref: Ref) -> bool:
            return ref.key >= 0 and bool(meaning(self._run.writer(ref)).measures)

        found = self._run.behind(steps, lambda ref: follow(ref) and not is_shape(ref))
        return found + [self._run.writer(ref) for step in found for ref in step.inputs if is_shape(ref)]

    def _signature(self, step: Step) -> Hashable:
        return self._settings(step), self._before(step)

    def _settings(self, step: Step) -> Hashable:
        constants = (self._guided.value(ref) for ref in step.inputs if self._guided.is_constant(ref))
        small = [c.numpy().tobytes() for c in constants if isinstance(c, Tensor) and c.size <= SETTING]
        return step.op.type, repr(step.op.attrs), step.kernel, self._pattern(step), *small

    def _pattern(self, step: Step) -> tuple[str, ...]:
        def role(ref: Ref) -> str:
            if not ref.name or self._guided.is_constant(ref):
                return "weight" if is_weight(ref.shape) else "setting"
            return "computed"

        return tuple(map(role, step.inputs))

    def _before(self, step: Step) -> tuple[str, ...]:
        computed = (ref for ref in step.inputs if ref.name and not self._guided.is_constant(ref))
        return tuple(self.producer(ref).op.type for ref in computed)

    def _after(self, step: Step) -> set[str]:
        return {reader.op.type for ref in step.outputs for reader in self.consumers(ref)}


def is_loose(pair: Pair) -> bool:
    """Whether a step that moves data equals its counterpart only in another layout, which a wrong move does too."""
    return not pair.layout.plain and meaning(pair.step).rearranges


def _is_right(pair: Pair) -> bool:
    equal = pair.introduced is not None and pair.introduced <= allowance(pair.step, pair.item.dtype)
    return equal and pair.kind == "op" and is_data(pair.ref.dtype, pair.ref.shape)


def _type(step: Step) -> str:
    return step.op.type
