"""The calls of a decoder as one sequence of tokens, and the inputs that should steer each part of it."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from opstep.analysis.compare.agreement import judge
from opstep.analysis.compare.reference import feeds_of
from opstep.generation.decoder import IDS, MASK, POSITIONS, Decoder
from opstep.recording.calls import RecordedCalls
from opstep.recording.rerun import Change
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import OpError, UsageError
from opstep.runtime.values.device import HostArray
from opstep.runtime.values.tensor import Tensor, Value, wrap


class TokenSequence:
    """The prompt's mask and positions are taken as they were given, padding included. Those after it follow on."""

    def __init__(self, calls: RecordedCalls) -> None:
        self.decoder, self.first = Decoder(calls.program), calls.numbers.start
        self.prompt = calls.given(self.first)
        ids = [np.asarray(calls.given(number)[IDS]) for number in calls.numbers]
        if any(not each.ndim or each.shape[:-1] != ids[0].shape[:-1] for each in ids):
            raise UsageError(f'The calls are no one sequence, because "{IDS}" changes in more than its last axis.')
        self._ids = np.concatenate(ids, -1)
        self._ends = [0, *accumulate(each.shape[-1] for each in ids)]

    def span(self, call: int) -> slice:
        """The call's tokens, among all."""
        return slice(self._ends[call - self.first], self._ends[call - self.first + 1])

    def steering(self, call: int) -> dict[str, HostArray]:
        """The ids, the mask and the positions that a call should be given."""
        return self._inputs(self.span(call))

    def up_to(self, call: int) -> dict[str, HostArray]:
        """The same for one pass over all the tokens up to the end of a call."""
        return self._inputs(slice(0, self.span(call).stop))

    def rows(self, logits: HostArray, call: int, like: Value) -> HostArray:
        """A call's part of the logits of a longer pass. A model may give only those of its last token."""
        rows = logits[..., self.span(call), :]
        if isinstance(like, Tensor) and len(like.shape) < rows.ndim:
            return rows[..., -1, :]
        return rows[..., -like.shape[-2] :, :] if isinstance(like, Tensor) else rows

    def wrong_feeds(self, call: int, given: Mapping[str, Value]) -> Iterator[tuple[str, HostArray]]:
        """Those of a call's steering inputs that are not as they should be, each with its right value."""
        for name, right in self.steering(call).items():
            if name in given and not judge(name, given[name], right, 0).ok:
                yield name, right

    def _inputs(self, span: slice) -> dict[str, HostArray]:
        inputs, added = {IDS: self._ids[..., span]}, span.stop - self._ends[1]
        for name in self.prompt.keys() & {MASK, *POSITIONS}:
            given = np.asarray(self.prompt[name])
            if name == MASK:
                inputs[name] = np.concatenate([given, np.ones((*given.shape[:-1], added), given.dtype)], -1)
            else:
                later = given[..., -1:] + np.arange(1, added + 1, dtype=given.dtype)
                inputs[name] = np.concatenate([given, later], -1)[..., span]
        return inputs


def outputs_with(run: RecordedRun, feeds: Mapping[str, HostArray]) -> dict[str, Value] | None:
    """What a call would have given with some other inputs. None if it would fail."""
    refs = feeds_of(run)
    changes = {refs[name]: constant(wrap(value)) for name, value in feeds.items() if name in refs}
    try:
        return dict(zip((variable.name for variable in run.program.fetches), run.what_if(changes), strict=True))
    except OpError:
        return None


def constant(value: Value) -> Change:
    return lambda _: value
