"""The reference's constants: which of the session's they are, perhaps transposed or quantized."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TypeAlias

import numpy as np

from opstep.analysis.compare.layouts import AS_IS, Layout, layouts
from opstep.analysis.compare.reference import Constant, Item, Reference
from opstep.analysis.compare.steps import data_of, is_weight, meaning
from opstep.analysis.quantizers import spread
from opstep.recording.run import RecordedRun
from opstep.runtime.execution.state import Step
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS, INTS, limits
from opstep.runtime.values.tensor import Tensor, Value

Fingerprint: TypeAlias = tuple[int, str]

_HALF_A_STEP = 0.51
"""How far a quantized weight may be from its original, in steps: a half, and a little for the scale's rounding."""
_FLOAT_ROUNDING = 1e-6
"""And this share of its size, since a 32-bit integer has more digits than the float that it comes back as."""
_TRIED = 8
"""How many constants, the nearest in mean magnitude, are tried as the original of a weight whose name is lost."""


class Weights:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._sums: dict[Tensor, float] = {}
        self._by_size: dict[int, tuple[list[Constant], HostArray]] = {}

    def readers_of(self, weight: Value) -> list[Item]:
        """The items that the reference computes with the same weight, in any layout."""
        if not isinstance(weight, Tensor) or not is_weight(weight.shape):
            return []
        return self._readers.get(self._fingerprint(weight), [])

    def original(self, run: RecordedRun, step: Step) -> tuple[Constant, Layout] | None:
        """The constant of which a step dequantizes a rounded copy. It is found by name, or else by value."""
        restored = run.value(step.outputs[0])
        operands = meaning(step).operands(step.op, [run.value(ref) for ref in step.inputs])
        codes, scale, zero = operands.array("data"), operands.array("scale"), operands.array("zero_point")
        if not isinstance(restored, Tensor) or codes is None or scale is None or codes.dtype not in INTS:
            return None
        scale = spread(scale, operands, codes.shape)
        zero = spread(np.zeros(()) if zero is None else zero, operands, codes.shape)
        ends = limits(codes.dtype)
        low, high = (ends.min - zero) * scale, (ends.max - zero) * scale
        ours = restored.numpy()
        slack = _HALF_A_STEP * np.abs(scale) + _FLOAT_ROUNDING * np.abs(ours)
        named = [c for name in (step.outputs[0].name, data_of(step).name) for c in by_stem(self._by_name, name)]
        for constant, clips in (*((each, True) for each in named), *((each, False) for each in self._near(restored))):
            for layout in layouts(constant.tensor.shape, restored.shape):
                theirs = np.asarray(layout.apply(constant.tensor), np.float64)
                if (np.abs((np.clip(theirs, low, high) if clips else theirs) - ours) <= slack).all():
                    return constant, layout
        return None

    def _near(self, weight: Tensor) -> list[Constant]:
        if weight.size not in self._by_size:
            alike = [constant for constant in self._constants.get(weight.size, ()) if constant.tensor.dtype in FLOATS]
            samples = [np.sort(np.abs(AS_IS.sample(constant.tensor.numpy()))) for constant in alike]
            self._by_size[weight.size] = alike, np.array(samples)
        alike, table = self._by_size[weight.size]
        if not alike:
            return []
        by_sample = np.abs(table - np.sort(np.abs(AS_IS.sample(weight.numpy())))).sum(1).argsort()[:1]
        by_sum = np.abs(np.array([self._sum(c.tensor) for c in alike]) - self._sum(weight)).argsort()[:_TRIED]
        return [alike[index] for index in dict.fromkeys([*by_sample, *by_sum])]

    @cached_property
    def _by_name(self) -> dict[str, Constant]:
        return {c.name: c for item in self._reference.items for c in item.constants if c.tensor.dtype in FLOATS}

    @cached_property
    def _constants(self) -> dict[int, list[Constant]]:
        """By size."""
        found: dict[int, list[Constant]] = {}
        for constant in self._by_name.values():
            found.setdefault(constant.tensor.size, []).append(constant)
        return found

    @cached_property
    def _readers(self) -> dict[Fingerprint, list[Item]]:
        found: dict[Fingerprint, list[Item]] = {}
        for item in self._reference.items:
            for constant in item.constants:
                if is_weight(constant.tensor.shape):
                    readers = item.readers if item.stored else [item]
                    found.setdefault(self._fingerprint(constant.tensor), []).extend(readers)
        return found

    def _fingerprint(self, weight: Tensor) -> Fingerprint:
        """A sum in another order differs in its last digits, which are left out."""
        return weight.size, f"{self._sum(weight):.9e}"

    def _sum(self, weight: Tensor) -> float:
        if weight not in self._sums:
            numeric = weight.dtype.kind not in "Oc"
            self._sums[weight] = float(np.abs(weight.numpy().astype(np.float64)).sum()) if numeric else 0.0
        return self._sums[weight]


def by_stem(named: Mapping[str, Constant], name: str) -> Iterator[Constant]:
    return (named[stem] for stem in stems(name) if stem in named)


def stems(name: str) -> Iterator[str]:
    """What a name may have been before a converter added to it: "w_DequantizeLinear_Output" may have been "w"."""
    while name:
        yield name
        name = name.rpartition("_")[0]
