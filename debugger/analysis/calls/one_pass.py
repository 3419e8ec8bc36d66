"""A decoder's tokens in one pass with no cache to carry, and what each value of a cached call is in that pass."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from opstep.analysis.calls.sequence import TokenSequence
from opstep.analysis.compare.agreement import judge
from opstep.analysis.compare.steps import written
from opstep.control.stepper import Stepper
from opstep.generation.decoder import IDS, STEERING
from opstep.history.calls import Calls
from opstep.recording.calls import RecordedCalls
from opstep.recording.record import Record
from opstep.recording.rerun import site
from opstep.recording.run import MIN_BUDGET, RecordedRun
from opstep.runtime.errors import UsageError
from opstep.runtime.execution.launch import prepare
from opstep.runtime.values.tensor import Tensor, Value, wrap
from opstep.session import Session, options_of, record_run, recorded_calls


class OnePass:
    """It starts from what the first call was given, so caches that were filled beforehand are kept."""

    def __init__(self, session: Session, calls: RecordedCalls, sequence: TokenSequence) -> None:
        self._options, self._calls, self._sequence = options_of(session), calls, sequence
        self._longest: dict[int, Mapping[str, Value]] = {}
        """The outputs of the longest pass so far, by its last call."""

    def outputs(self, call: int) -> Mapping[str, Value] | None:
        """Of the pass that ends with a call's tokens. None if it fails."""
        outputs = self._longest.get(call) or next(recorded_calls(self._session(call)).outcomes()).outputs
        if outputs and call > max(self._longest, default=0):
            self._longest = {call: outputs}
        return outputs

    def failure(self, call: int) -> str:
        with closing(record_run(self._session(call), in_place=True)) as run:
            return run.failure.message if run.failure else ""

    def counterparts(self, run: RecordedRun) -> dict[int, Tensor]:
        """By key, for each value of a cached call that has one: what the pass has there, at that call's tokens."""
        span, found = self._sequence.span(run.call), {}
        places = {(site(step), ref.name): ref for step, ref in written(run)}

        def visit(record: Record) -> None:
            for theirs, value in zip(record.step.outputs, record.outputs, strict=True):
                ref = places.get((site(record.step), theirs.name))
                if ref and isinstance(value, Tensor) and (part := _at_tokens(value, ref.shape, span)) is not None:
                    found[ref.key] = part

        record_run(self._session(run.call), visit, in_place=True).close()
        return found

    def caches(self, call: int, like: Mapping[str, Value], up_to: int) -> dict[str, Value]:
        """What a call should be given from the one before, by the pass that ends with the call `up_to`.

        A cache that grows is the start of that pass's. Any other takes a pass of its own.
        """
        carry, ended = self._calls.carry(call), self.outputs(up_to) or {}
        added = self._sequence.span(up_to).stop - self._sequence.span(call).start
        caches: dict[str, Value] = {name: _start(ended.get(out), like[name], added) for name, out in carry.items()}
        if any(cache is None for cache in caches.values()):
            before = self.outputs(call - 1) or {}
            caches = {name: before.get(output) for name, output in carry.items()}
        return {name: cache for name, cache in caches.items() if cache is not None}

    def _session(self, call: int) -> Session:
        options, feed = self._options, self._other_inputs(call) | self._sequence.up_to(call)
        program, checked = prepare(options.program, feed, options.fetch, options.seed)
        if checked.problems:
            raise UsageError(f"The model does not take all the tokens in one pass. {checked.problems}")
        return Session(Stepper(Calls(replace(options, budget=MIN_BUDGET), program, checked), self._calls.setup))

    def _other_inputs(self, call: int) -> dict[str, Any]:
        """Each is the same in every call, or has one entry for each token."""
        inputs: dict[str, Any] = dict(self._sequence.prompt)
        names = inputs.keys() - {IDS, *STEERING, *self._sequence.decoder.carry.values()}
        each = [self._calls.given(number) for number in range(self._sequence.first, call + 1)] if names else []
        for name in names:
            if all(np.asarray(given.get(name)).shape == np.asarray(given[IDS]).shape for given in each):
                inputs[name] = np.concatenate([np.asarray(given[name]) for given in each], -1)
            elif not all(judge(name, given.get(name), inputs[name], 0).ok for given in each):
                raise UsageError(f'The input "{name}" changes from call to call, so its value in one pass is unknown.')
        return inputs


def _at_tokens(value: Tensor, shape: tuple[int, ...] | None, span: slice) -> Tensor | None:
    """An axis runs over the tokens if it has all of them in the pass, and only the call's own in the call."""
    if shape is None or len(shape) != len(value.shape):
        return None
    index = []
    for own, other in zip(shape, value.shape, strict=True):
        if own != other and (own, other) != (span.stop - span.start, span.stop):
            return None
        index.append(slice(None) if own == other else span)
    return value if shape == value.shape else wrap(value.numpy()[tuple(index)].copy())


def _start(longer: Value, like: Value, added: int) -> Tensor | None:
    """The start of a cache that has `added` entries more than `like`, on one axis."""
    if not (isinstance(longer, Tensor) and isinstance(like, Tensor) and len(longer.shape) == len(like.shape)):
        return None
    if [a - b for a, b in zip(longer.shape, like.shape, strict=True) if a != b] != [added]:
        return None
    return wrap(longer.numpy()[tuple(map(slice, like.shape))].copy())
