"""The lock that puts clicks, cell calls and a running Continue in order, and the handling of interrupts."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from opstep.runtime.execution.executor import call_op


class Gate:
    """A re-entrant lock that a long run can hand to whoever is waiting, between two ops."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._condition = threading.Condition(self._lock)
        self.queue: set[object] = set()

    def __enter__(self) -> None:
        """An interrupt may land after any call here, and must leave the lock as it was."""
        ticket, taken = object(), list[bool]()
        try:
            self.queue.add(ticket)
            taken.extend(map(self._lock.acquire, [True]))  # This is one call, so `taken` is never behind the lock.
            self.queue.discard(ticket)
            self._condition.notify_all()
        except BaseException:
            self.queue.discard(ticket)
            if taken:
                self._lock.release()
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        """The lock's own, which is written in C. An interrupt could stop a method of ours before its first line."""
        return self._lock.__exit__

    def let_others_in(self) -> None:
        self._condition.wait(0.05)


def call_predicate(predicate: Callable[..., Any], *arguments: Any) -> bool:
    return bool(predicate(*arguments))


_INTERRUPTIBLE = {call_op.__code__, call_predicate.__code__}


@contextmanager
def interrupts_call(pause: Callable[[], None]) -> Iterator[None]:
    """Turn an interrupt into a call of `pause`, so that it cannot land in the middle of a change of state.

    Inside an op or a predicate, which change nothing and may never end, it is raised as usual.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        pause()
        while frame is not None:
            if frame.f_code in _INTERRUPTIBLE:
                raise KeyboardInterrupt
            frame = frame.f_back

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
