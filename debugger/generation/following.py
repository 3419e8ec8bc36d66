"""Making one generation go on with the tokens of another."""

from collections.abc import Mapping
from typing import Any

from opstep.control.restarting import call_again
from opstep.generation.decoder import Decoder
from opstep.session import Session, stepper_of


class Follower:
    """A fork of a session, which gets new calls after the end of one of its own."""

    def __init__(self, session: Session, call: int) -> None:
        self.session, self.decoder = session.fork(), Decoder(session.program)
        self._stepper = stepper_of(self.session)
        self._stepper.breakpoints, self._stepper.watches = [], []
        self.session.seek_call(call)
        self._finish()

    def call(self, inputs: Mapping[str, Any]) -> None:
        """Run the next call, on the caches and these inputs."""
        self._stepper.command(lambda: call_again(self._stepper, inputs, self.decoder.carry))
        self._finish()

    def _finish(self) -> None:
        if self.session.cont().reason == "paused":
            raise KeyboardInterrupt
