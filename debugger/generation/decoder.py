"""The inputs and outputs of a decoder, in the layouts of Optimum and of ONNX Runtime's generation builder."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opstep.control.carry import guess_carry
from opstep.runtime.errors import FeedError, UsageError, listed
from opstep.runtime.ir.plan import plan_of
from opstep.runtime.ir.program import Program, Variable
from opstep.runtime.ops.semantics import semantics_of
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.tensor import Tensor

IDS, MASK, POSITIONS = "input_ids", "attention_mask", ("position_ids", "cache_position")

STEERING: dict[str, Callable[[int, int], Any]] = {
    MASK: lambda past, count: np.ones(past + count),
    **dict.fromkeys(POSITIONS, lambda past, count: np.arange(past, past + count)),
    "use_cache_branch": lambda past, count: np.array([past > 0]),
}
"""The inputs that follow from how many tokens the cache holds, and how many a call adds."""

_LENGTH = re.compile("seq|past|len|time", re.IGNORECASE)


class Decoder:
    """What a program's names and shapes say about how to call it for one sequence."""

    def __init__(self, program: Program) -> None:
        self._block = program.block
        self._feeds = {variable.name: variable for variable in program.feeds}
        if IDS not in self._feeds:
            raise UsageError(f'A decoder has an input "input_ids", but this model has only {listed(self._feeds)}.')
        self.carry = guess_carry(program)
        """For each output that is a cache, its input."""
        results = [
            v.name for v in program.fetches if v.name not in self.carry and (v.dtype is None or v.dtype in FLOATS)
        ]
        if not results:
            raise UsageError("The model has no output of floats beside its caches, so there are no logits to decode.")
        self.logits = "logits" if "logits" in results else results[0]

    def inputs(self, ids: Sequence[int], past: int) -> dict[str, HostArray]:
        """Those for a call on `ids`, when the caches hold `past` tokens. The caches themselves are not among them."""
        values = {name: make(past, len(ids)) for name, make in STEERING.items() if name in self._feeds}
        return {name: _shaped(value, self._feeds[name]) for name, value in {IDS: ids, **values}.items()}

    def first_inputs(self, ids: Sequence[int], given: Collection[str]) -> dict[str, HostArray]:
        """With empty caches. Raises if an input is neither known nor among those `given` by the user."""
        caches = {
            name: _empty(self._with_head_size(self._feeds[name])) for name in self.carry.values() if name not in given
        }
        inputs = {**self.inputs(ids, 0), **caches}
        needed = [name for name, variable in self._feeds.items() if not variable.optional]
        if missing := [name for name in needed if name not in inputs and name not in given]:
            raise FeedError(
                f"generate cannot work out the input {listed(missing)}. Give it in feed=, which is a mapping, or a "
                "function from the call's number to one."
            )
        return inputs

    def _with_head_size(self, cache: Variable) -> Variable:
        """ONNX Runtime's builder leaves the last size of a cache open. It is that of a head of the op that reads it."""
        if not cache.shape or len(cache.shape) != 4 or isinstance(cache.shape[-1], int):
            return cache
        for index in plan_of(self._block).readers.get(cache.name, ()):
            op = self._block.ops[index]
            heads, result = semantics_of(op).operands(op).number("heads"), self._block.variables.get(op.outputs[0])
            if heads and result and result.shape and isinstance(width := result.shape[-1], int):
                return replace(cache, shape=(*cache.shape[:-1], width // heads))
        return cache


def likeliest(logits: object) -> int:
    """The token after the last position."""
    if not isinstance(logits, Tensor) or not logits.shape or not logits.size:
        raise UsageError("The model's logits are not a tensor with a last axis to choose a token from.")
    return int(np.argmax(logits[(*[-1] * (len(logits.shape) - 1), slice(None))]))


def _shaped(values: Any, variable: Variable) -> HostArray:
    """One row, with the dtype and the rank that the model declares."""
    array = np.asarray(values).astype(variable.dtype or np.int64)
    rank = 2 if variable.shape is None else len(variable.shape)
    return array.reshape((*[1] * (rank - 1), -1) if rank else ())


def _empty(cache: Variable) -> HostArray:
    """Zeros for a batch of one, and of no length. A state of a fixed size is all zeros."""
    declared = cache.shape or ()
    open_axes = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    batch = [axis for axis in open_axes if "batch" in str(declared[axis]).lower()] or [0]
    others = [axis for axis in open_axes if axis not in batch]
    lengths = others if len(others) == 1 else [axis for axis in others if _LENGTH.search(str(declared[axis]))]
    if cache.shape is None or lengths != others:
        raise FeedError(
            f'generate cannot tell the shape of an empty "{cache.name}" from {cache}. Give the empty caches in feed=.'
        )
    shape = [size if isinstance(size, int) else int(axis in batch) for axis, size in enumerate(declared)]
    return np.zeros(shape, cache.dtype or np.float32)
