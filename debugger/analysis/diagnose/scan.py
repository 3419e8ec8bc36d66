"""Looking at the health of every step of a run once, while its values are at hand."""

from collections.abc import Callable, Sequence

from opstep.analysis.diagnose.health import Health, health_of
from opstep.analysis.progress import Progress
from opstep.recording.record import Record
from opstep.recording.recorder import Visit

Visitor = Callable[[Record, Sequence[Health | None]], None]


def scanning(visitors: Sequence[Visitor], progress: Progress) -> Visit:
    """What to give to `record_run`, so that each visitor sees every step with the health of its outputs."""

    def visit(record: Record) -> None:
        healths = list(map(health_of, record.step.outputs, record.outputs))
        for visitor in visitors:
            visitor(record, healths)
        progress.advance()

    return visit
