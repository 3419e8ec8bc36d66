"""Moves that may take long run on a thread, so that the kernel is free to hear Pause."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

from IPython.core.getipython import get_ipython

from opstep.session import Session, stepper_of

_PATIENCE = 0.1
_moving: dict[threading.Thread, Callable[[], None]] = {}
"""The threads of every session, each with the way to pause it."""


class Runner:
    def __init__(self) -> None:
        self._pausing: set[threading.Thread] = set()
        self._threads: set[threading.Thread] = set()

    @property
    def busy(self) -> bool:
        return bool(self._threads)

    def start(self, session: Session, move: Callable[[], None]) -> None:
        """Start a move, and wait a moment: a short one is then drawn once, when it is over."""

        def run() -> None:
            try:
                move()
            finally:
                del _moving[thread]
                self._threads.discard(thread)
                self._pausing.discard(thread)
                when_idle(_update_interrupt_handler)

        thread = threading.Thread(target=run, name="opstep-run", daemon=True)
        self._threads.add(thread)
        _moving[thread] = lambda: self.pause(session)
        thread.start()
        when_idle(_update_interrupt_handler)
        thread.join(_PATIENCE)

    def pause(self, session: Session) -> None:
        self._pausing = self._threads.copy()
        session.pause()

    def keep_pausing(self, session: Session) -> None:
        """A move forgets a pause that came before it began, so the pause is repeated for as long as it runs."""
        if threading.current_thread() in self._pausing:
            session.pause()


def release(session: Session) -> None:
    """Stop the session's run and drop its cached values. It stays usable, and computes again what is asked for."""
    stepper_of(session).release()


def _interrupted(number: int, frame: FrameType | None) -> None:
    for pause in list(_moving.values()):
        pause()


def _update_interrupt_handler() -> None:
    """An idle kernel ignores interrupts. While a move is under way, they pause it.

    This must run between messages: ipykernel swaps the handler for the time of each one.
    """
    handler = signal.getsignal(signal.SIGINT)
    if _moving and handler == signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupted)
    elif not _moving and handler is _interrupted:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def when_idle(action: Callable[[], None]) -> bool:
    """Have the kernel's main thread call `action` between two messages. False where there is no kernel."""
    shell = get_ipython()
    if loop := getattr(getattr(shell, "kernel", None), "io_loop", None):
        loop.add_callback(action)
    return loop is not None
