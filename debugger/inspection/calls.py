"""The calls of a stateful model: their tokens, and how a variable changes from one to the next."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from opstep.control.stepper import Stepper
from opstep.recording.calls import RecordedCalls
from opstep.runtime.execution.state import Step
from opstep.runtime.values.tensor import Value

T = TypeVar("T")


class Calls:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    @property
    def numbers(self) -> range:
        return range(self._stepper.calls.first, self._stepper.calls.last + 1)

    def token(self, number: int) -> int | None:
        return self._stepper.calls[number].token

    def series(self, name: str, summary: Callable[[Value], T], progressed: Callable[[], None]) -> "Series[T]":
        return Series(RecordedCalls(self._stepper), name, summary, progressed)


class Series(Generic[T]):
    """A summary of a variable's last value in each call. A thread runs the calls again, and adds one after another."""

    def __init__(
        self, calls: RecordedCalls, name: str, summary: Callable[[Value], T], progressed: Callable[[], None]
    ) -> None:
        self.numbers = calls.numbers
        self.summaries: list[T] = []
        """Of None for a call that does not write the variable."""
        self.failure = ""
        self.busy = True
        self._calls, self._name, self._summary, self._progressed = calls, name, summary, progressed
        self._last: Value = None
        threading.Thread(target=self._gather, name="opstep-series", daemon=True).start()

    def cancel(self) -> None:
        self.busy = False

    def _gather(self) -> None:
        program = self._calls.program
        ends = [variable.name for variable in (*program.feeds, *program.fetches)]
        columns = dict(zip((*program.block.inputs, *program.block.outputs), ends, strict=False))
        name = columns.get(self._name, self._name)
        try:
            for outcome in self._calls.outcomes(self._look, whole=name in ends):
                if not self.busy:
                    return
                ports = {**outcome.inputs, **(outcome.outputs or {})}
                self.summaries.append(self._summary(ports.get(name, self._last)))
                self._last = None
                self._progressed()
        except Exception as error:  # Nobody could see what a thread raises.
            self.failure = f"That failed: {error!r}"
        self.busy = False
        self._progressed()

    def _look(self, step: Step, values: Sequence[Value]) -> None:
        for ref, value in zip(step.outputs, values, strict=False):
            if ref.name == self._name:
                self._last = value
