"""Looking at the health of every step of a run once, while its values are at hand."""

from collections.abc import Callable, Sequence

from opstep.analysis.diagnose.health import Health, health
from opstep.analysis.progress import Progress
from opstep.recording.record import Record
from opstep.recording.recorder import Visit
from opstep.runtime.values.dtypes import FLOATS

Visitor = Callable[[Record, Sequence[Health | None]], None]


def scanning(visitors: Sequence[Visitor], progress: Progress) -> Visit:
    """What to give to `record_run`, so that each visitor sees every step with the health of its outputs."""

    def visit(record: Record) -> None:
        healths = [
            health(value) if ref.name and (ref.dtype is None or ref.dtype in FLOATS) else None
            for ref, value in zip(record.step.outputs, record.outputs, strict=True)
        ]
        for visitor in visitors:
            visitor(record, healths)
        progress.advance()

    return visit
