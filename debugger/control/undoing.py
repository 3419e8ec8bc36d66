"""Undo: taking back the last edit, and bringing back a recorded future that was dropped."""

from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.history.future import Future
from opstep.runtime.errors import UsageError


def undo(stepper: Stepper) -> Stop:
    """A future that was dropped since the last edit comes first, if it held edits or if there is no edit to undo."""
    call, edit = stepper.calls.last_edit()
    while stepper.dropped and (future := stepper.dropped[-1]).last_edit is edit and future.cause is None:
        if stop := _go_to(stepper, future.number, future.position):
            return stop
        stepper.restore_future()
        if future.edit_count or edit is None:
            return stepper.here("edit", _brought_back(future))
    if edit is None:
        raise UsageError("There is no edit to undo.")
    if stop := _go_to(stepper, call, edit.position):
        return stop
    stepper.discard_future()
    stepper.history.remove_edit()
    message = f'Undid the edit of "{edit.name}".'
    if stepper.dropped and (future := stepper.dropped[-1]).cause is edit:
        stepper.restore_future()
        if future.edit_count or future.later:
            message += " " + _brought_back(future)
    return stepper.feed_stop() or stepper.here("edit", message)


def _go_to(stepper: Stepper, call: int, position: int) -> Stop | None:
    """The stop, if the session was held up on its way."""
    if call != stepper.call:
        stepper.enter_call(call)
    stop = stepper.seek(position)
    return None if stepper.position == position else stop


def _brought_back(future: Future) -> str:
    return f"The recorded future is back{future.contents}."
