"""The mixed-precision file for any set of ops, and how it does in ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec

from opstep.analysis.compare.agreement import Difference, agree
from opstep.analysis.repair.feed_store import FeedStore
from opstep.analysis.repair.rounded_weights import read_by
from opstep.runtime.dialects.onnx.rewriting.deployed import Run, runner
from opstep.runtime.dialects.onnx.rewriting.draft import Draft
from opstep.runtime.dialects.onnx.rewriting.narrowing import narrowed
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.precision import stored_as
from opstep.runtime.ir.program import Program
from opstep.runtime.values.dtypes import DType


@dataclass(eq=False)
class Converter:
    program: Program
    dtype: DType
    feeds: FeedStore
    tolerance: float
    provider: str | None
    """That of the search's backend, if it is one of ONNX Runtime's."""
    rounded: frozenset[str]
    """The weights that ops in float32 get rounded too."""
    seen: dict[str, DType] = field(default_factory=dict)
    """The dtypes that values had in a run."""

    def rounded_for(self, kept: Collection[str]) -> frozenset[str]:
        return read_by(self.program, kept, self.rounded)

    def draft(self, kept: Collection[str]) -> Draft:
        clamp, fed = functools.partial(stored_as, dtype=self.dtype), self.feeds.inputs[0].keys()
        rounded = self.rounded_for(kept)
        return narrowed(self.program, self.dtype, set(kept), clamp=clamp, seen=self.seen, fed=fed, rounded=rounded)

    def differences(self, run: Run, indices: Iterable[int]) -> dict[int, Difference]:
        """By feed, the worst of the file's outputs. A search that fetches only inner values has none to check."""
        found = {}
        for index in indices:
            outputs, expected = run(self.feeds.inputs[index]), self.feeds.expected[index]
            if shared := {name: value for name, value in expected.items() if name in outputs}:
                found[index] = agree(outputs, shared, self.tolerance).worst
        return found

    def misses(self, kept: Collection[str], indices: Iterable[int]) -> dict[int, Difference]:
        """The feeds on which the file is wrong. There are none if it cannot be made or run, which saving it reports."""
        if find_spec("onnxruntime") is None:
            return {}
        try:
            differences = self.differences(runner(self.draft(kept), self.provider), indices)
        except UsageError:
            return {}
        return {index: difference for index, difference in differences.items() if not difference.ok}
