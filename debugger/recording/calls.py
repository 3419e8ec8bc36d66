"""The calls of a session as a whole: what each was given and what it gave, without a record of its steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opstep.control.stepper import Stepper
from opstep.history.calls import Look
from opstep.history.edits import VariableEdit
from opstep.runtime.errors import OpError
from opstep.runtime.execution.state import Deadlock
from opstep.runtime.feeds.checking import Feed, Given
from opstep.runtime.values.tensor import Value


@dataclass(frozen=True)
class Outcome:
    call: int
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value] | None
    """None if the call fails."""


class RecordedCalls:
    """It has a copy of the session's calls, so it stays as it is whatever the session does next.

    With `pausable`, pausing the session raises KeyboardInterrupt here.
    """

    def __init__(self, stepper: Stepper, *, pausable: bool = False) -> None:
        with stepper.gate:
            self._calls = stepper.calls.copy()
            self.program, self.setup = stepper.program, stepper.setup
        self._poll = stepper.poll if pausable else lambda: None
        self.numbers = range(self._calls.first, self._calls.last + 1)
        self.present = self._calls.present

    def carry(self, number: int) -> Mapping[str, str]:
        """For each input of a call that is carried, the output of the call before that it is."""
        return self._calls[number].carry

    def token(self, number: int) -> int | None:
        return self._calls[number].token

    def given(self, number: int) -> dict[str, Value]:
        """The inputs of a call that are not carried. This runs nothing."""
        call = self._calls[number]
        names = (variable.name for variable in call.program.feeds)
        values = {name: call.value(col) for col, name in enumerate(names) if name not in call.carry}
        return values | {given.variable.name: given.value for _, given in self._corrections(number)}

    def inputs(self, number: int) -> dict[str, Value]:
        """All of them. Where history has dropped a carried value, this runs the calls before."""
        return _by_name(self._corrected(number, self._calls.feed_of(number, self._poll)))

    def outcomes(self, look: Look | None = None, *, whole: bool = True, start: int | None = None) -> Iterator[Outcome]:
        """Run each call in turn, until one fails. With `whole`, a call runs in one piece if it can.

        `look` sees each step of the calls that are stepped.
        """
        calls, outputs = self._calls, None
        for number in range(start or self.numbers.start, self.numbers.stop):
            if outputs is None:
                feed = calls.feed_of(number, self._poll)
            else:
                feed = calls[number].without_carried(prefixes_too=True).feed(outputs)
            corrected = self._corrected(number, feed)
            outputs = None if corrected.problems else self._outputs(number, feed, look, whole)
            yield Outcome(number, _by_name(corrected), outputs)
            if outputs is None:
                return

    def _outputs(self, number: int, feed: Feed, look: Look | None, whole: bool) -> dict[str, Value] | None:
        try:
            return self._calls.outputs_of(number, feed, self._poll, self.setup, look, whole=whole)
        except (OpError, Deadlock):
            return None

    def _corrected(self, number: int, feed: Feed) -> Feed:
        for correction in self._corrections(number):
            feed = feed.replacing(*correction)
        return feed

    def _corrections(self, number: int) -> list[tuple[int, Given]]:
        edits = (edit for edits in self._calls[number].script.edits.values() for edit in edits)
        return [edit.feed for edit in edits if isinstance(edit, VariableEdit) and edit.feed]


def _by_name(feed: Feed) -> dict[str, Value]:
    return {given.variable.name: given.value for given in feed.columns}
