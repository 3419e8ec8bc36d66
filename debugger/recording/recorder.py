"""Running a stepper to its end in order to record it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from opstep.control.stepper import Goal, Stepper
from opstep.control.stop import call_lead
from opstep.recording.record import Record
from opstep.recording.run import RecordedRun
from opstep.runtime.errors import FeedError
from opstep.runtime.execution.state import Step
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

Visit: TypeAlias = Callable[[Record], None]


def record_to_end(stepper: Stepper, visit: Visit | None) -> RecordedRun:
    """Run to the end or to a failure, past every breakpoint. `visit` sees each step while its values are at hand.

    An interrupt or a pause is raised as KeyboardInterrupt, and a feed that does not fit as FeedError.
    """
    if visit is not None:
        for record in RecordedRun(stepper):
            visit(record)
    horizon = stepper.history.horizon
    stepper.command(lambda: stepper.seek(horizon))
    if stepper.state.position < horizon:
        raise KeyboardInterrupt
    goal = (lambda step: False) if visit is None else _visiting(stepper, visit)
    stop = stepper.command(lambda: stepper.run(goal, travel=True, spare=visit is not None))
    if stop.reason == "paused":
        raise KeyboardInterrupt
    if isinstance(stop.error, FeedError):
        raise stop.error
    stop = replace(stop, message=stop.message.removeprefix(f"{call_lead(stop.call)} "))
    with stepper.gate:
        return RecordedRun(stepper, None if stop.reason == "done" else stop, stepper.recaller.poll)


def _visiting(stepper: Stepper, visit: Visit) -> Goal:
    """A goal that is never reached, and that shows each step to `visit`."""
    before = stepper.state.live.copy()

    def read(ref: Ref) -> Value:
        """A step frees the inputs that it was the last to need, and a small history may not have kept them."""
        return before[ref.key] if ref.key in before else stepper.recaller.value(ref)

    def after(step: Step) -> bool:
        nonlocal before
        visit(Record(step, read))
        live = stepper.state.live
        if step.opener or step.effect or step.overwritten:
            before = live.copy()
            return False
        # Any other step frees only what it touches. Copying each time would be slow for a model with many outputs.
        for ref in (*step.inputs, *step.outputs):
            if ref.key in live:
                before[ref.key] = live[ref.key]
            else:
                before.pop(ref.key, None)
        return False

    return after
