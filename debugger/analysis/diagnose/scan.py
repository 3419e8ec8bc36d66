"""Looking at every step of a run once, while its values are at hand."""

from collections.abc import Callable, Sequence

from opstep.analysis.diagnose.health import Health, health
from opstep.analysis.progress import Progress
from opstep.control.stepper import Stepper
from opstep.control.stop import Stop
from opstep.recording.record import Record, Records
from opstep.runtime.execution.state import Step
from opstep.runtime.values.dtypes import FLOATS
from opstep.runtime.values.ref import Ref
from opstep.runtime.values.tensor import Value

Visitor = Callable[[Record, Sequence[Health | None]], None]


def scan(stepper: Stepper, visitors: Sequence[Visitor], progress: Progress) -> Stop:
    """Visit the steps that were taken, then run to the end, past every breakpoint. An interrupt is raised."""

    def visit(record: Record) -> None:
        healths = [
            health(value) if ref.name and (ref.dtype is None or ref.dtype in FLOATS) else None
            for ref, value in zip(record.step.outputs, record.outputs, strict=True)
        ]
        for visitor in visitors:
            visitor(record, healths)
        progress.advance()

    with stepper.reading():
        for record in Records(stepper):
            visit(record)
    stepper.command(lambda: stepper.seek(stepper.history.horizon))
    if stepper.state.position < stepper.history.horizon:
        raise KeyboardInterrupt
    before = stepper.state.live.copy()

    def read_new(ref: Ref) -> Value:
        """A step frees the inputs that it was the last to need, and a small history may not have kept them."""
        return before[ref.key] if ref.key in before else stepper.recaller.value(ref)

    def after(step: Step) -> bool:
        nonlocal before
        visit(Record(step, read_new))
        before = stepper.state.live.copy()
        return False

    stop = stepper.command(lambda: stepper.run(after, travel=True))
    if stop.reason == "paused":
        raise KeyboardInterrupt
    return stop
