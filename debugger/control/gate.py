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
        self._condition = threading.Condition(threading.RLock())
        self.queue: list[None] = []

    def __enter__(self) -> None:
        self.queue.append(None)
        try:
            self._condition.acquire()
        finally:
            self.queue.pop()

    def __exit__(self, *exception: object) -> None:
        self._condition.notify_all()
        self._condition.release()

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
